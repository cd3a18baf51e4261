"""Finds activation functions by their values, since each has many spellings."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.nn import functional

from qcompile.compiler import ops
from qcompile.compiler.nodes import aten, is_pointwise, replace, shape

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


def fuse_activation(graph: Graph) -> None:
    """0.5 * x * (1 + tanh(...)), or any other chain of pointwise ops on x alone  ->  activation(x, "gelu_tanh")"""
    far = torch.logspace(1, 9, 33)
    samples = torch.cat([torch.linspace(-10, 10, 401), far, -far])
    known = {name: function(samples) for name, function in ACTIVATIONS.items()}
    chains: dict[Node, tuple[Node, Tensor]] = {}
    for node in list(graph.nodes):
        inputs = {each: chains.get(each, (each, samples)) for each in node.all_input_nodes}
        starts = {start for start, _ in inputs.values()}
        if not is_pointwise(node) or len(starts) != 1 or not shape(node) or shape(node) != shape(*starts):
            continue
        given: Any = map_arg((node.args, node.kwargs), lambda each: inputs[each][1])  # noqa: B023
        start, values = starts.pop(), node.target(*given[0], **given[1])
        chains[node] = start, values
        for name, expected in known.items():
            if torch.allclose(values, expected, rtol=1e-6, atol=2e-6):
                replace(node, ops.activation, start, name)


def fuse_gated_activation(graph: Graph) -> None:
    """activation(gate, "silu") * up  ->  gated_activation(gate, up, "silu")"""
    for node in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        if not shape(node) or any(shape(factor) != shape(node) for factor in node.args):
            continue
        for activated, up in (node.args, node.args[::-1]):
            if activated.target == ops.activation:
                replace(node, ops.gated_activation, activated.args[0], up, activated.args[1])
                break
