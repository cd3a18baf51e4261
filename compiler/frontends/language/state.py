"""Makes the KV caches and the recurrent state of an exported step its arguments and its results."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from torch.fx import Graph, Node

from qcompile.compiler.graph.nodes import UPDATED_BY, find_ops, insert, operand, set_argument
from qcompile.compiler.ops.attention import CacheWrite, PagedAttention
from qcompile.compiler.ops.recurrent import RecurrentOp
from qcompile.errors import unsupported
from qcompile.runtime.artifact.paging import CacheShape


class Caches(NamedTuple):
    """A step's KV caches, in the order of its arguments."""

    shapes: list[CacheShape]
    windows: list[int]
    """The most positions that any reader of each sees, or 0 for all."""


def expose_state(graph: Graph, counts: Sequence[Node]) -> Caches:
    """Give the graph an argument and a result for each state, in place of the arguments that gave their `counts`.

    Layers that share their keys and values share a cache. Each writes it again, with the same numbers, so that a
    target schedules them like any other layer.
    """
    graph.eliminate_dead_code()
    output = graph.output_node()
    results = list(output.all_input_nodes)

    def expose(user: Node, name: str, result: Node) -> None:
        with graph.inserting_before(counts[0]):
            argument = graph.placeholder(f"{name}{len(results)}")
        argument.meta = {"val": operand(user, name).meta["val"], UPDATED_BY: len(results)}
        set_argument(user, name, argument)
        results.append(result)

    writes = find_ops(graph, CacheWrite)
    sharers: dict[tuple[Node, ...], list[Node]] = defaultdict(list)
    for node, write in writes.items():
        sharers[write.key, write.value, write.page_table].append(node)
    window_of = {attention.cache: attention.window for attention in find_ops(graph, PagedAttention).values()}
    caches = Caches(shapes=[], windows=[])
    for nodes in sharers.values():
        for earlier, later in itertools.pairwise(nodes):
            set_argument(later, "cache", earlier)
        expose(nodes[0], "cache", result=nodes[-1])
        caches.shapes.append(writes[nodes[0]].cache_shape)
        caches.windows.append(max(window_of[node] for node in nodes))

    for node in find_ops(graph, RecurrentOp):
        expose(node, "state", result=insert(node.next, operator.getitem, node, 1))
    if len(results) == 1:
        raise unsupported("none of its layers goes through transformers' interfaces for attention or recurrence")

    output.args = (tuple(results),)
    graph.eliminate_dead_code()
    for count in counts:
        graph.erase_node(count)
    return caches
