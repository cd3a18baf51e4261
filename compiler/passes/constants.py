"""Computes at compile time what depends on no argument and no weight."""

import torch
from torch import Tensor
from torch.fx import Node

from qcompile.compiler.graph.nodes import arguments, aten, map_inputs, set_argument
from qcompile.compiler.graph.skeleton import Skeleton
from qcompile.compiler.ops.in_torch import run_target
from qcompile.compiler.sources.parameters import Parameter


def fold_constants(skeleton: Skeleton) -> None:
    """Store each such tensor that the rest of the graph reads, and drop an attention mask that hides nothing.

    The graph's sizes must be static.
    """
    values = _constant_values(skeleton)
    for node in skeleton.graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default):
        mask = values.get(arguments(node)["attn_mask"])
        if isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.all():
            set_argument(node, "attn_mask", None)
    first_input, *_ = skeleton.inputs
    for node, value in values.items():
        if node.op != "placeholder" and isinstance(value, Tensor) and any(user not in values for user in node.users):
            constant = Parameter.of(f"constant.{node.name}", value.contiguous(), is_constant=True)
            node.replace_all_uses_with(skeleton.store(constant, first_input))
    for node in reversed(values):
        if node.op != "placeholder" and not node.users:
            skeleton.graph.erase_node(node)


def _constant_values(skeleton: Skeleton) -> dict[Node, object]:
    values: dict[Node, object] = {}
    for node in skeleton.graph.nodes:
        if (parameter := skeleton.parameter(node)) and parameter.is_constant:
            values[node] = parameter.values()
        elif node.op == "call_function" and all(source in values for source in node.all_input_nodes):
            values[node] = run_target(node.target, *map_inputs(node, values.__getitem__))
    return values
