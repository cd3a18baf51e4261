"""Holds the rewritten graph against transformers, so that no model compiles and then gives wrong logits.

Two short sequences go through the graph as one step with shuffled rows. That shows a wrong rewrite, and any layer
that mixes tokens outside attention. Both sides skip the blocks that repeat an earlier one's ops.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from qcompile.compiler.frontends.language.float_model import FloatModel
from qcompile.compiler.frontends.language.host import run_graph
from qcompile.compiler.graph.nodes import MODULE_PATH, sizes
from qcompile.compiler.graph.skeleton import Skeleton
from qcompile.compiler.ops import definitions as ops
from qcompile.errors import ModelError, QcompileError, first_line, unsupported

_LENGTH = 8
_TOLERANCE = 2e-3


@torch.no_grad()
def check_graph(skeleton: Skeleton, model: FloatModel, vocabulary: int) -> None:
    random, repeats = torch.Generator().manual_seed(0), _repeated_blocks(skeleton.graph, model.blocks)
    tokens, order = (
        torch.randint(vocabulary, (2, _LENGTH), generator=random),
        torch.randperm(2 * _LENGTH, generator=random),
    )
    places = order % _LENGTH, order // _LENGTH, torch.tensor([[0], [1]]), order.argsort(), torch.tensor([_LENGTH])

    def unless_repeated(index: int, run: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        return hidden if index in repeats else run(hidden)

    try:
        with model.watched(None, unless_repeated):
            expected = model.logits(tokens, _LENGTH).flatten(0, 1)
        found = run_graph(skeleton, [each.int() for each in (tokens.flatten()[order], *places)], dict(repeats.values()))
    except QcompileError:
        raise
    except Exception as error:  # The model's code raises errors of all kinds.
        raise unsupported(f"it cannot be checked against transformers ({first_line(error)})") from error
    if not expected.isfinite().all():
        raise ModelError("this model gives NaN or infinity in fp32. The checkpoint is damaged: use another")
    errors = (found.double() - expected).norm(dim=1) / expected.double().norm(dim=1).clamp_min(1e-30)
    if not (worst := errors.max()) < _TOLERANCE:
        raise unsupported(
            f"its logits would differ from transformers' by {worst:.1%}, most likely because a layer other than "
            "attention mixes its tokens, or because it counts positions in its own way"
        )


def _repeated_blocks(graph: Graph, blocks: Sequence[str]) -> dict[int, tuple[Node, Node]]:
    """The output and the input of each block that nothing but its weights sets apart from an earlier one."""
    members = [
        [node for node in graph.nodes if f"{node.meta.get(MODULE_PATH)}.".startswith(f"{block}.")] for block in blocks
    ]
    kinds, repeats = set(), {}
    for index, nodes in enumerate(members):
        own, earlier = set(nodes), set(members[index - 1] if index else [])
        outputs = [node for node in nodes if node.target != ops.cache_write and not own.issuperset(node.users)]
        sources = dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in own)
        inputs = [node for node in sources if node in earlier and sizes(node)]
        kind = _kind(nodes)
        is_chained = len(inputs) == len(outputs) == 1 and own.issuperset(inputs[0].users)
        if kind in kinds and is_chained and sizes(inputs[0]) == sizes(outputs[0]):
            repeats[index] = outputs[0], inputs[0]
        kinds.add(kind)
    return repeats


def _kind(nodes: Sequence[Node]) -> str:
    """Floats are left out: some models have a scale that differs in each block."""
    numbers = {node: at for at, node in enumerate(nodes)}

    def settings(node: Node) -> Any:
        arguments: Any = map_arg(node.args, numbers.get)
        return [each for each in arguments if not isinstance(each, float)]

    return repr([(node.target, sizes(node), settings(node)) for node in nodes])
