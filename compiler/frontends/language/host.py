"""Runs a rewritten graph in torch, on the unquantized weights."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor
from torch.fx import Graph, Node

from qcompile.compiler.frontends.language.float_model import Unread
from qcompile.compiler.graph.nodes import is_op, map_inputs
from qcompile.compiler.graph.skeleton import Skeleton
from qcompile.compiler.ops.in_torch import run_target
from qcompile.compiler.ops.matrices import ExpertMatmul
from qcompile.compiler.sources.parameters import Parameter


def run_graph(skeleton: Skeleton, inputs: Mapping[str, Tensor], shortcuts: Mapping[Node, Node]) -> Tensor:
    """Run one step from no state, on `inputs` by their names, and return its logits.

    A node in `shortcuts` is not computed, and takes the value of another.
    """
    logits, *_ = skeleton.graph.output_node().all_input_nodes
    needed = _needed_for(logits, skeleton.graph, shortcuts)
    values: dict[Node, object] = {node: inputs.get(node.name) for node in skeleton.inputs}
    for node in skeleton.graph.nodes:
        if node in shortcuts:
            values[node] = values[shortcuts[node]]
        elif node in needed and (parameter := skeleton.parameter(node)):
            values[node] = Unread.of(_in_stored_order(parameter))
        elif node in needed and node.op == "call_function":
            positional, keywords = map_inputs(node, values.get)
            if is_op(node, ExpertMatmul):  # It takes many slices of its stack, and each would read all of it.
                positional = [each.parameter.read() if isinstance(each, Unread) else each for each in positional]
            values[node] = run_target(node.target, positional, keywords)
    result = values[logits]
    assert isinstance(result, Tensor)
    return result[0]


def _needed_for(result: Node, graph: Graph, shortcuts: Mapping[Node, Node]) -> set[Node]:
    needed = {result}
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update([shortcuts[node]] if node in shortcuts else node.all_input_nodes)
    return needed


def _in_stored_order(parameter: Parameter) -> Parameter:
    """Reorder the columns of a matrix from a checkpoint with act-order, as the graph reorders its inputs."""
    order = parameter.imported.order if parameter.imported else None
    if order is None:
        return parameter
    return replace(parameter, source=lambda: parameter.source()[:, order])
