"""Runs a rewritten graph in torch, on the unquantized weights."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from qcompile.compiler.frontends.language.float_model import Unread, linear
from qcompile.compiler.graph.skeleton import Skeleton
from qcompile.compiler.ops import definitions as ops
from qcompile.compiler.ops.in_torch import ROW_OPS


def _matmul(rows: Tensor, weight: Unread, *_: Any) -> Tensor:
    order = weight.parameter.imported.order if weight.parameter.imported else None
    return linear(rows, weight.parameter.read() if order is None else weight.parameter.read()[:, order])


def _attention(query: Tensor, cache: list[Tensor], positions: Tensor, sequences: Tensor, *settings: Any) -> Tensor:
    _, _, size, _, scale, window, softcap, _ = settings
    queries, keys, values = (torch.unflatten(each[0], 1, (-1, size)).transpose(0, 1) for each in (query, *cache))
    keys, values = (each.repeat_interleave(len(queries) // len(each), 0) for each in (keys, values))
    scores, distance = queries @ keys.mT * scale, positions[:, None] - positions
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    is_seen = (sequences[:, None] == sequences) & (distance >= 0) & (distance < (window or len(positions)))
    mixed: Tensor = scores.masked_fill(~is_seen, -torch.inf).softmax(-1) @ values
    return mixed.transpose(0, 1).flatten(1)[None]


def _sort_slots(choices: Tensor) -> Tensor:
    experts, order = choices.flatten().sort(stable=True)
    return torch.stack([order.argsort(), order // choices.shape[1], experts])


def _expert_matmul(rows: Tensor, weights: Unread, experts: Tensor) -> Tensor:
    stack, (used, counts) = weights.parameter.read(), experts.unique_consecutive(return_counts=True)  # type: ignore[no-untyped-call]
    parts = torch.split(rows, counts.tolist(), 1)
    return torch.cat([linear(part, stack[expert]) for expert, part in zip(used, parts, strict=True)], 1)


_OPS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(ops.MATMULS, _matmul),
    **ROW_OPS,
    ops.permute_columns: lambda rows, order: rows[..., order.long()],
    ops.round_to_fp8: lambda rows, scale: rows,
    ops.select_rows: lambda rows, chosen: rows[:, chosen],
    ops.cache_write: lambda cache, key, value, *_: [key, value],
    ops.paged_attention: _attention,
    ops.sort_slots: _sort_slots,
    ops.expert_matmul: _expert_matmul,
    ops.mix_slots: lambda rows, places, shares: (rows[:, places.view(shares.shape)] * shares[..., None]).sum(2),
}


def run_graph(skeleton: Skeleton, inputs: list[Tensor], shortcuts: Mapping[Node, Node]) -> Tensor:
    """One step from an empty cache. A node in `shortcuts` is not computed, and takes the value of another."""
    (logits, *_), needed = skeleton.graph.output_node().all_input_nodes, set[Node]()
    for node in reversed(skeleton.graph.nodes):
        if node is logits or node in needed:
            needed |= {node, *([shortcuts[node]] if node in shortcuts else node.all_input_nodes)}
    values: dict[Node, Any] = dict(zip(skeleton.inputs, inputs, strict=False))
    for node in skeleton.graph.nodes:
        if node in shortcuts:
            values[node] = values[shortcuts[node]]
        elif node in needed and (parameter := skeleton.parameter(node)):
            values[node] = Unread.of(parameter)
        elif node in needed and node.op == "call_function":
            given: Any = map_arg((node.args, node.kwargs), values.get)
            values[node] = _OPS.get(node.target, node.target)(*given[0], **given[1])
    found: Tensor = values[logits][0]
    return found
