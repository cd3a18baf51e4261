"""Finds, in the fused graph, the channels whose scale can move from one tensor to the next."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.fx import Graph, Node

from qcompile.compiler.graph.nodes import STORED_NAME, stored_name
from qcompile.compiler.ops import definitions as ops

_NORMS = (ops.rms_norm, ops.layer_norm)
_KEEPS_CHANNELS = (ops.select_rows, ops.round_to_fp8)


@dataclass(frozen=True)
class Link:
    """Dividing a channel of the sources by a number, and multiplying the sinks' columns by it, changes no result."""

    kind: Literal["norm", "gate", "value"]
    sources: tuple[str, ...]
    """A weight, and perhaps its bias. Their first axis is the channels."""
    sinks: tuple[str, ...]
    """Every matrix that reads those channels."""
    channels: Tensor
    """The channel of each of the sinks' columns. Heads that share values share channels."""

    def per_channel(self, per_column: Tensor, how: Literal["mean", "amax"]) -> Tensor:
        channels = torch.empty(int(self.channels.max()) + 1)
        return channels.scatter_reduce(0, self.channels, per_column, how, include_self=False)


def find_links(graph: Graph, shared: Collection[str]) -> list[Link]:
    """In the order of the model. The tensors named in `shared` have another use, and are left alone."""
    links, uses = (
        [],
        Counter(node.meta.get(STORED_NAME) for node in graph.find_nodes(op="placeholder") for _ in node.users),
    )
    for node in graph.nodes:
        if node.target not in (*_NORMS, ops.gated_activation, ops.paged_attention):
            continue
        readers = list(_readers(node))
        if not readers or any(reader.target not in ops.MATMULS for reader in readers):
            continue
        link = _link(node, tuple(stored_name(reader.args[1]) for reader in readers))
        if link.sources and all(uses[name] == 1 and name not in shared for name in link.sources + link.sinks):
            links.append(link)
    return links


def _readers(node: Node) -> Iterator[Node]:
    for user in node.users:
        yield from _readers(user) if user.target in _KEEPS_CHANNELS else [user]


def _link(node: Any, sinks: tuple[str, ...]) -> Link:
    columns = torch.arange(node.meta["val"].shape[-1])
    if node.target in _NORMS:
        weights = node.args[1:-1]
        are_stored = all(each.op == "placeholder" for each in weights)
        return Link("norm", tuple(map(stored_name, weights)) if are_stored else (), sinks, columns)
    if node.target == ops.gated_activation:
        return Link("gate", _projection(node.args[1]), sinks, columns)
    kv_heads, size = node.args[5:7]
    channels = columns // (len(columns) // kv_heads) * size + columns % size
    return Link("value", _projection(node.args[1].args[2]), sinks, channels)


def _projection(node: Any) -> tuple[str, ...]:
    """The weight and bias that make `node`, if nothing else uses their result."""
    if len(node.users) == 1 and node.target in ops.MATMULS:
        return (stored_name(node.args[1]),)
    if (
        len(node.users) == 1
        and node.target == ops.bias_add
        and node.args[1].op == "placeholder"
        and (weight := _projection(node.args[0]))
    ):
        return (*weight, stored_name(node.args[1]))
    return ()
