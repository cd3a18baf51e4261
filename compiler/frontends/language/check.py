"""Checks the rewritten graph against transformers, so that no model compiles and then gives wrong logits.

Two short sequences go through the graph as one step with shuffled rows. That shows a wrong rewrite, and any layer
that mixes tokens outside our ops. Recurrent ops need the rows in order, and the second sequence then shows that.
Both sides skip the blocks that repeat an earlier one's ops.
"""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from qcompile.compiler.frontends.language.float_model import FloatModel
from qcompile.compiler.frontends.language.host import run_graph
from qcompile.compiler.graph.nodes import MODULE_PATH, find_ops, is_op, sizes
from qcompile.compiler.graph.skeleton import Skeleton
from qcompile.compiler.ops.attention import CacheWrite
from qcompile.compiler.ops.recurrent import RecurrentOp
from qcompile.errors import ModelError, QcompileError, first_line, unsupported
from qcompile.runtime.artifact.step import END_ROW, FIRST_ROW, IMAGE_ROWS, NO_IMAGE, NO_SLOT, SLOT_COLUMNS

_SEQUENCE_LENGTH = 8
_TOLERANCE = 2e-3
"""The largest relative error of one token's logits."""


class _BlockEnds(NamedTuple):
    """The hidden state as it leaves a block, and as it enters."""

    output: Node
    input: Node


@torch.no_grad()
def check_graph(skeleton: Skeleton, model: FloatModel, vocabulary: int) -> None:
    """Raise a `ModelError` unless the graph gives transformers' logits on random tokens."""
    repeated = _repeated_blocks(skeleton.graph, model.blocks)
    shortcuts = {ends.output: ends.input for ends in repeated.values()}
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(vocabulary, (2, _SEQUENCE_LENGTH), generator=generator)
    row_order = torch.randperm(2 * _SEQUENCE_LENGTH, generator=generator)
    if find_ops(skeleton.graph, RecurrentOp):
        row_order = row_order.sort().values

    def run_unless_repeated(index: int, run: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        return hidden if index in repeated else run(hidden)

    try:
        with model.watched(observe=None, around=run_unless_repeated):
            expected = model.logits(tokens, _SEQUENCE_LENGTH).flatten(0, 1)
        actual = run_graph(skeleton, _step_inputs(tokens, row_order), shortcuts)
    except QcompileError:
        raise
    except Exception as error:  # The model's code raises errors of all kinds.
        raise unsupported(f"it cannot be checked against transformers ({first_line(error)})") from error
    if not expected.isfinite().all():
        raise ModelError("this model gives NaN or infinity in fp32. The checkpoint is damaged: use another")

    distances = (actual.double() - expected).norm(dim=1)
    magnitudes = expected.double().norm(dim=1).clamp_min(1e-30)
    worst_error = (distances / magnitudes).max()
    if not worst_error < _TOLERANCE:  # NaN fails too.
        raise unsupported(
            f"its logits would differ from transformers' by {worst_error:.1%}, most likely because a layer other than "
            "attention or a known recurrence mixes its tokens, or because it counts positions in its own way"
        )


def _step_inputs(tokens: Tensor, row_order: Tensor) -> dict[str, Tensor]:
    """Return the inputs of one step that takes both sequences' tokens in `row_order`, and gives logits in theirs."""
    sequences = row_order // _SEQUENCE_LENGTH
    page_table = torch.tensor([[0], [1]])
    slots = torch.full((len(row_order), len(SLOT_COLUMNS)), NO_SLOT)
    slots[:, FIRST_ROW] = sequences * _SEQUENCE_LENGTH
    slots[:, END_ROW] = (sequences + 1) * _SEQUENCE_LENGTH
    inputs = {
        "tokens": tokens.flatten()[row_order],
        "positions": row_order % _SEQUENCE_LENGTH,
        "last_positions": row_order % _SEQUENCE_LENGTH,
        "sequences": sequences,
        "page_table": page_table,
        "logit_rows": row_order.argsort(),
        "context": torch.tensor([_SEQUENCE_LENGTH]),
        "window_table": page_table,
        "slots": slots,
    }
    no_images = torch.full((len(row_order), 1), NO_IMAGE)
    return {name: tensor.int() for name, tensor in inputs.items()} | {IMAGE_ROWS: no_images}


def _repeated_blocks(graph: Graph, blocks: Sequence[str]) -> dict[int, _BlockEnds]:
    """Find the blocks that nothing but their weights sets apart from an earlier one, by their indices."""
    repeated: dict[int, _BlockEnds] = {}
    seen_structures: set[str] = set()
    previous_nodes: list[Node] = []
    for index, block in enumerate(blocks):
        nodes = [node for node in graph.nodes if _is_in_module(node, block)]
        structure = _structure(nodes)
        if structure in seen_structures and (ends := _block_ends(nodes, previous_nodes)):
            repeated[index] = ends
        seen_structures.add(structure)
        previous_nodes = nodes
    return repeated


def _is_in_module(node: Node, path: str) -> bool:
    return f"{node.meta.get(MODULE_PATH)}.".startswith(f"{path}.")


def _block_ends(nodes: Sequence[Node], previous_nodes: Sequence[Node]) -> _BlockEnds | None:
    """Return a block's ends if it can be skipped: it alone reads one tensor of the last block, and gives one alike."""
    inside = set(nodes)
    previous = set(previous_nodes)
    outputs = [node for node in nodes if not _is_state(node) and not inside.issuperset(node.users)]
    operands = {operand for node in nodes for operand in node.all_input_nodes}
    inputs = [node for node in operands - inside if node in previous and sizes(node)]
    if len(inputs) != 1 or len(outputs) != 1:
        return None
    ends = _BlockEnds(output=outputs[0], input=inputs[0])
    if inside.issuperset(ends.input.users) and sizes(ends.input) == sizes(ends.output):
        return ends
    return None


def _is_state(node: Node) -> bool:
    is_second_result = node.target is operator.getitem and node.args[1:] == (1,)
    return is_op(node, CacheWrite) or (is_second_result and is_op(node.all_input_nodes[0], RecurrentOp))


def _structure(nodes: Sequence[Node]) -> str:
    """Describe a block's ops, shapes and wiring, so that blocks which differ only in their weights get the same text.

    Float arguments are left out: some models have a scale that differs in each block.
    """
    numbers = {node: number for number, node in enumerate(nodes)}
    lines = []
    for node in nodes:
        arguments = map_arg(node.args, numbers.get)
        kept_arguments = [argument for argument in arguments if not isinstance(argument, float)]
        lines.append((node.target, sizes(node), kept_arguments))
    return repr(lines)
