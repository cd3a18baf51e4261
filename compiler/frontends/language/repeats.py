"""Spares export from tracing a block that is sure to give the ops of an earlier one: they are copied instead.

Two blocks are *alike* if their modules have the same types and attributes, and they are called with the same arguments.
Only their weights, their hidden state and their `layer_idx` may differ, and they must not use that index. The first two
of a kind are traced, which shows whether one hands anything but its result to a later one.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NoReturn

from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import Graph, Node
from torch.utils._pytree import tree_flatten

from qcompile.compiler.graph.nodes import aten, operand, tensor_of

_TRACED_OF_A_KIND = 2
_INDEX = "layer_idx"
_MODULE_STACK = "nn_module_stack"


class NotRepeatable(Exception):
    """Says that a model's blocks must all be traced."""


class _UnusableIndex:
    """Stands in for a block's index, and fails on any use."""

    def _refuse(self, *_: object) -> NoReturn:
        raise NotRepeatable

    __eq__ = __ne__ = __hash__ = __bool__ = __str__ = __repr__ = __format__ = _refuse


def _identity(value: object) -> Hashable:
    """Return what two values must have in common to be used alike."""
    leaves, structure = tree_flatten(sorted(value) if isinstance(value, set) else value)
    return str(structure), *map(_leaf_identity, leaves)


def _leaf_identity(leaf: object) -> Hashable:
    if leaf is None or isinstance(leaf, int | float | str):
        return repr(leaf)
    if isinstance(leaf, nn.Module) and not list(leaf.parameters()):
        return _make_of(leaf)
    if isinstance(leaf, partial):
        return id(leaf.func), _identity((leaf.args, leaf.keywords))
    return id(leaf)


def _make_of(block: nn.Module) -> Hashable:
    """Return all that could set a block's code apart from another's, but for its index and its weights' values."""
    parts: list[Hashable] = [(name, weight.shape, weight.dtype) for name, weight in block.named_parameters()]
    for path, module in block.named_modules():
        parts.append((path, id(type(module))))
        for name, value in vars(module).items():
            if name not in ("_parameters", "_modules", _INDEX):
                parts.append((name, _identity(value)))
    return tuple(parts)


class RepeatedBlocks:
    """Export inside `skipping`, and then call `fill_in`. `blocks` has each block by its path in the export."""

    def __init__(self, blocks: Mapping[str, nn.Module]) -> None:
        by_make: dict[Hashable, dict[str, nn.Module]] = defaultdict(dict)
        for path, block in blocks.items():
            by_make[_make_of(block)][path] = block
        self._makes = [alike for alike in by_make.values() if len(alike) > _TRACED_OF_A_KIND]
        self._kinds: dict[Hashable, list[str]] = defaultdict(list)
        """The paths of the blocks that are alike, in the order of their calls."""
        self._arguments: list[object] = []
        """Keeps the objects alive whose ids are in the keys of `_kinds`."""

    def __bool__(self) -> bool:
        return bool(self._makes)

    @contextmanager
    def skipping(self) -> Iterator[None]:
        """Have each block that repeats earlier ones return a mere copy of its hidden state."""
        with ExitStack() as stack:
            for make, blocks in enumerate(self._makes):
                for path, block in blocks.items():
                    stack.enter_context(_attribute(block, "forward", partial(self._forward, make, path, block.forward)))
                    for module in block.modules():
                        if vars(module).get(_INDEX) is not None:
                            stack.enter_context(_attribute(module, _INDEX, _UnusableIndex()))
            yield

    def _forward(
        self, make: int, path: str, forward: Callable[..., object], hidden: Tensor, *others: object, **named: object
    ) -> Tensor:
        self._arguments.append((others, named))
        form = (str(hidden.shape), str(hidden.stride()), hidden.dtype)
        alike = self._kinds[make, form, _identity((others, named))]
        alike.append(path)
        marked = hidden.clone()  # This op shows where the block starts in the graph.
        if len(alike) > _TRACED_OF_A_KIND:
            return marked
        result = forward(marked, *others, **named)
        if not isinstance(result, Tensor) or (str(result.shape), str(result.stride()), result.dtype) != form:
            raise NotRepeatable
        return result

    def fill_in(self, program: ExportedProgram) -> None:
        """Put a traced block's ops in the place of each skipped one, and take out the ops that marked their starts."""
        graph = program.graph
        specs = program.graph_signature.input_specs
        tensors = {spec.target: node for spec, node in zip(specs, graph.nodes, strict=False) if spec.target}
        nodes_of = _nodes_by_module(graph)
        for paths in self._kinds.values():
            traced = [_TracedBlock(path, nodes_of[path]) for path in paths[:_TRACED_OF_A_KIND]]
            for path in paths[_TRACED_OF_A_KIND:]:
                traced[-1].copy(path, _start_of(nodes_of[path]), tensors)
        for paths in self._kinds.values():
            for path in paths:
                start = _start_of(nodes_of[path])
                start.replace_all_uses_with(operand(start))
                graph.erase_node(start)


class _TracedBlock:
    """The ops of one block."""

    def __init__(self, path: str, nodes: Sequence[Node]) -> None:
        self._path = path
        self._start = _start_of(nodes)
        self._nodes = [node for node in nodes if node is not self._start]
        inside = set(nodes)
        results = [node for node in nodes if tensor_of(node) is not None and not inside.issuperset(node.users)]
        has_own_sizes = any(node.meta.get("unbacked_bindings") for node in nodes)
        if len(results) != 1 or results[0] is self._start or has_own_sizes:
            raise NotRepeatable
        (self._result,) = results

    def copy(self, path: str, start: Node, tensors: Mapping[str, Node]) -> None:
        """Add these ops after another block's `start`, with that block's weights. `tensors` has all by their names."""
        copies = {self._start: start}
        for name, node in tensors.items():
            if name.startswith(f"{self._path}."):
                copies[node] = tensors[path + name.removeprefix(self._path)]
        later_users = set(start.users)
        with start.graph.inserting_before(start.next):
            for node in self._nodes:
                copies[node] = start.graph.node_copy(node, lambda source: copies.get(source, source))
                copies[node].meta[_MODULE_STACK] = {
                    key: (module.replace(self._path, path, 1), kind)
                    for key, (module, kind) in node.meta[_MODULE_STACK].items()
                }
        start.replace_all_uses_with(copies[self._result], delete_user_cb=later_users.__contains__)


def _start_of(nodes: Sequence[Node]) -> Node:
    return next(node for node in nodes if node.target == aten.clone.default)


def _nodes_by_module(graph: Graph) -> dict[str, list[Node]]:
    """Return the nodes that each module made, itself or through its children, by its path."""
    nodes: dict[str, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for path, _kind in (node.meta.get(_MODULE_STACK) or {}).values():
            nodes[path].append(node)
    return nodes


@contextmanager
def _attribute(module: nn.Module, name: str, value: object) -> Iterator[None]:
    """Set an attribute of a module for a while."""
    attributes = vars(module)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)
