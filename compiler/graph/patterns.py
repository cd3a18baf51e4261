"""Small patterns over FX nodes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch.fx import Graph, Node

from qcompile.compiler.graph.nodes import NodeArgument, aten

_COMMUTATIVE = (aten.add.Tensor, aten.mul.Tensor)


@dataclass(frozen=True)
class Name:
    """A pattern that matches anything, but the same thing wherever it appears."""

    name: str


Pattern = tuple[object, ...] | Name | object
"""`(op, *argument patterns)`, a `Name`, or a literal."""
Bindings = dict[str, NodeArgument]
"""What each `Name` of a pattern matched."""


def match(pattern: Pattern, subject: object) -> Bindings | None:
    """Return the first way in which `subject` matches, or None if it does not."""
    return next(_bindings(pattern, subject, {}), None)


def matches(graph: Graph, pattern: Pattern) -> Iterator[tuple[Node, Bindings]]:
    """Yield each node that matches. The caller may change the graph meanwhile."""
    for node in list(graph.nodes):
        bound = match(pattern, node)
        if bound is not None:
            yield node, bound


def _bindings(pattern: Pattern, subject: object, bound: Bindings) -> Iterator[Bindings]:
    """Yield each way to extend `bound` so that `subject` matches. A node with keyword arguments matches no op."""
    if isinstance(pattern, Name):
        if bound.get(pattern.name, subject) == subject:
            yield bound | {pattern.name: subject}
    elif not isinstance(pattern, tuple):
        if pattern == subject:
            yield bound
    elif isinstance(subject, Node) and not subject.kwargs:
        target, *argument_patterns = pattern
        if subject.target != target:
            return
        yield from _all_bindings(argument_patterns, subject.args, bound)
        if target in _COMMUTATIVE:
            yield from _all_bindings(argument_patterns, subject.args[::-1], bound)


def _all_bindings(patterns: Sequence[Pattern], subjects: Sequence[object], bound: Bindings) -> Iterator[Bindings]:
    """Yield each way to extend `bound` so that every subject matches its pattern."""
    if not patterns and not subjects:
        yield bound
    elif len(patterns) == len(subjects):
        for extended in _bindings(patterns[0], subjects[0], bound):
            yield from _all_bindings(patterns[1:], subjects[1:], extended)
