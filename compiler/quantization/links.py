"""Finds, in the fused graph, the channels whose scale can move from one tensor to the next."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.fx import Graph, Node

from qcompile.compiler.graph.nodes import STORED_NAME, as_op, find_ops, is_op, stored_name
from qcompile.compiler.ops.attention import CacheWrite, PagedAttention
from qcompile.compiler.ops.matrices import ExpertMatmul, Matmul
from qcompile.compiler.ops.rows import BiasAdd, GatedActivation, LayerNorm, RmsNorm, RoundToFp8, SelectRows


@dataclass(frozen=True)
class Link:
    """Tensors between which a scale for each channel can move.

    Dividing a channel of the sources by a number, and multiplying the sinks' columns by it, changes no result.
    """

    kind: Literal["norm", "gate", "value"]
    """What the sources are: a norm's weights, a gated MLP's up projection, or attention's value projection."""
    sources: tuple[str, ...]
    """The stored names of a weight, and perhaps its bias. Their first axis is the channels."""
    sinks: tuple[str, ...]
    """The stored name of every matrix that reads those channels."""
    channels: Tensor
    """The channel of each of the sinks' columns. Heads that share values share channels."""
    has_experts: bool = False
    """Whether any of its tensors is a stack of experts. Within a gate, each expert then has scales of its own."""

    def per_channel(self, per_column: Tensor, how: Literal["mean", "amax"]) -> Tensor:
        """Reduce a value for each of the sinks' columns to one for each channel."""
        reduced = torch.empty(int(self.channels.max()) + 1)
        return reduced.scatter_reduce(0, self.channels, per_column, how, include_self=False)


def find_links(graph: Graph, shared: Collection[str]) -> list[Link]:
    """Return the links in the model's order. The tensors named in `shared` have another use, and are left alone."""
    use_counts: Counter[str | None] = Counter()
    for placeholder in graph.find_nodes(op="placeholder"):
        use_counts[placeholder.meta.get(STORED_NAME)] += len(placeholder.users)

    stacks = {stored_name(matmul.rhs) for matmul in find_ops(graph, ExpertMatmul).values()}
    links = []
    for node in graph.nodes:
        link = _link_through(node)
        if link is None or not link.sources:
            continue
        if all(use_counts[name] == 1 and name not in shared for name in link.sources + link.sinks):
            links.append(replace(link, has_experts=not stacks.isdisjoint(link.sources + link.sinks)))
    return links


def _link_through(node: Node) -> Link | None:
    """Return the link across this node's result, if it has one. Its sources are empty if they cannot be scaled."""
    if not is_op(node, RmsNorm, LayerNorm, GatedActivation, PagedAttention):
        return None
    sinks = _sinks(node)
    if not sinks:
        return None
    columns = torch.arange(node.meta["val"].shape[-1])
    if gated := as_op(node, GatedActivation):
        return Link(kind="gate", sources=_projection(gated.up), sinks=sinks, channels=columns)
    if attention := as_op(node, PagedAttention):
        cache_write = as_op(attention.cache, CacheWrite)
        assert cache_write
        kv_head = columns // (len(columns) // attention.heads)
        channels = kv_head * attention.head_size + columns % attention.head_size
        return Link(kind="value", sources=_projection(cache_write.value), sinks=sinks, channels=channels)
    return Link(kind="norm", sources=_norm_weights(node), sinks=sinks, channels=columns)


def _sinks(node: Node) -> tuple[str, ...]:
    """Name the matrices that multiply the node's result, or none if anything else reads it too."""
    names = []
    for reader in _readers(node):
        matmul = as_op(reader, Matmul) or as_op(reader, ExpertMatmul)
        if matmul is None:
            return ()
        names.append(stored_name(matmul.rhs))
    return tuple(names)


def _readers(node: Node) -> Iterator[Node]:
    """Yield the node's users, looking through the ops that keep each channel where it is."""
    for user in node.users:
        if is_op(user, SelectRows, RoundToFp8):
            yield from _readers(user)
        else:
            yield user


def _norm_weights(node: Node) -> tuple[str, ...]:
    """Name a norm's weight and any bias, or none if the graph computes them."""
    weights = []
    if rms_norm := as_op(node, RmsNorm):
        weights = [rms_norm.weight]
    elif layer_norm := as_op(node, LayerNorm):
        weights = [layer_norm.weight, layer_norm.bias]
    if any(weight.op != "placeholder" for weight in weights):
        return ()
    return tuple(stored_name(weight) for weight in weights)


def _projection(node: Node) -> tuple[str, ...]:
    """Name the weight and any bias of the linear layer that gives `node`, or none if its result has another use."""
    if len(node.users) != 1:
        return ()
    if matmul := as_op(node, Matmul) or as_op(node, ExpertMatmul):
        return (stored_name(matmul.rhs),)
    bias_add = as_op(node, BiasAdd)
    if bias_add is None or bias_add.bias.op != "placeholder":
        return ()
    weights = _projection(bias_add.rows)
    return (*weights, stored_name(bias_add.bias)) if weights else ()
