"""Reads an exported module's signature, and leaves its graph with tensors alone as arguments and results."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import cast

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Graph, Node

from qcompile.compiler.graph.nodes import aten, operand, tensor_of
from qcompile.compiler.graph.skeleton import Skeleton
from qcompile.errors import CompileError, InputError
from qcompile.runtime.artifact.signature import Array, Constant, Fields, Items, Signature, Size, Tree
from qcompile.runtime.devices.program import ELEMENTS

_LARGEST_SIZE = 2**31 - 1
_KEEPS_VALUES = (
    aten.view.default,
    aten.reshape.default,
    aten.to.dtype,
    aten.unsqueeze.default,
    aten.flatten.using_ints,
)


@dataclass(frozen=True)
class _Leaf:
    """A node or a constant of the graph, at its place in the nest of arguments or results."""

    value: object


def describe(skeleton: Skeleton, program: ExportedProgram, positional: list[str]) -> Signature:
    """Return the module's signature, and remove from the graph the arguments and results that are constants.

    `positional` has the names of `forward`'s positional parameters.
    """
    inputs = skeleton.inputs
    tensor_inputs = [node for node in inputs if tensor_of(node) is not None]

    arguments = _ArgumentReader(skeleton.graph, tensor_inputs)
    args, kwargs = program.call_spec.in_spec.unflatten(map(_Leaf, inputs))
    named_arguments = dict(zip(positional, args, strict=False)) | kwargs
    argument_trees = {name: _tree(name, value, arguments.describe) for name, value in named_arguments.items()}

    results = _ResultCollector(skeleton.graph, tensor_inputs)
    output = skeleton.graph.output_node()
    (graph_results,) = output.args
    assert isinstance(graph_results, tuple | list)
    input_names = [node.name for node in tensor_inputs]
    returned: list[_Leaf] = []
    updates: dict[int, int] = {}
    for node, spec in zip(graph_results, program.graph_signature.output_specs, strict=True):
        if spec.kind == OutputKind.USER_OUTPUT:
            returned.append(_Leaf(node))
        elif spec.kind == OutputKind.USER_INPUT_MUTATION:
            updates[input_names.index(spec.target)] = len(results.nodes)
            results.add("an argument", node)
        else:
            raise CompileError(
                f"the module changes its own {spec.target}, and an artifact keeps no state. Make it an argument"
            )
    result_tree = _tree("the result", program.call_spec.out_spec.unflatten(returned), results.add)
    if not results.nodes:
        raise CompileError("the module returns no tensor, so there is nothing to compile")
    output.args = (tuple(results.nodes),)

    return Signature(
        arguments=argument_trees,
        positional=positional,
        ranges=arguments.ranges,
        result=result_tree,
        result_dtypes=[_dtype("a result", node.meta["val"]) for node in results.nodes],
        updates=updates,
    )


class _ArgumentReader:
    """Describes the graph's arguments one by one, and collects the ranges of their dynamic sizes."""

    def __init__(self, graph: Graph, tensor_inputs: list[Node]) -> None:
        self._graph = graph
        self._tensor_inputs = tensor_inputs
        self.ranges: dict[str, tuple[int, int]] = {}
        """The least and the greatest value of each symbol."""

    def describe(self, name: str, node: object) -> Tree:
        """Describe one argument. One that is no tensor becomes a constant, and leaves the graph."""
        assert isinstance(node, Node)
        value = node.meta["val"]
        if node not in self._tensor_inputs:
            if node.users or isinstance(value, torch.SymInt):
                raise InputError(f"the argument {name} is a number that varies. Give it as a tensor")
            self._graph.erase_node(node)
            return Constant(value)
        shape = [self._size(name, size) for size in value.shape]
        return Array(
            index=self._tensor_inputs.index(node),
            dtype=_dtype(f"the argument {name}", value),
            shape=shape,
            choices=_embedding_rows(node),
        )

    def _size(self, name: str, size: int | torch.SymInt) -> int | Size:
        if isinstance(size, int) or size.node.expr.is_number:
            return int(size)
        terms = size.node.expr.as_coefficients_dict()
        offset = int(terms.pop(sympy.S.One, 0))
        if not all(symbol.is_Symbol and factor.is_Integer and factor > 0 for symbol, factor in terms.items()):
            raise InputError(f"a dimension of the argument {name} is {size}, which is no sum of others. Make it static")
        for symbol in terms:
            bounds = size.node.shape_env.var_to_range[symbol]
            # torch traces as if no size were 0 or 1, and then runs its own exports with a size of 1 too.
            least = int(bounds.lower) if bounds.lower > 2 else 1
            greatest = int(min(bounds.upper, _LARGEST_SIZE))
            self.ranges[str(symbol)] = (least, greatest)
        factors = {str(symbol): int(factor) for symbol, factor in terms.items()}
        return Size(factors, offset)


class _ResultCollector:
    """Describes the module's results one by one, and collects the tensors that the graph is to return."""

    def __init__(self, graph: Graph, tensor_inputs: list[Node]) -> None:
        self._graph = graph
        self._tensor_inputs = tensor_inputs
        self.nodes: list[Node] = []

    def add(self, name: str, result: object) -> Tree:
        """Describe one result, and add it to `nodes` unless it is a constant."""
        if not isinstance(result, Node):
            return Constant(cast(bool | int | float | str | None, result))
        if result._erased:  # A constant argument, which the module passes through.
            return Constant(result.meta["val"])
        is_number = tensor_of(result) is None
        node = self._number_as_tensor(result) if is_number else result
        self.nodes.append(node)
        return Array(index=len(self.nodes) - 1, dtype=_dtype(name, node.meta["val"]), is_number=is_number)

    def _number_as_tensor(self, number: Node) -> Node:
        with self._graph.inserting_before(self._graph.output_node()):
            node = self._graph.call_function(aten.full.default, ([], number), {"dtype": torch.int64})
        any_fake_tensor = self._tensor_inputs[0].meta["val"]
        node.meta["val"] = any_fake_tensor.new_empty([], dtype=torch.int64)
        return node


def _tree(name: str, value: object, describe_leaf: Callable[[str, object], Tree]) -> Tree:
    """Describe a nest of `_Leaf`s. `name` is what messages call it."""
    if isinstance(value, _Leaf):
        return describe_leaf(name, value.value)
    if is_dataclass(value) and not isinstance(value, Mapping):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return Fields({key: _tree(f"{name}[{key!r}]", item, describe_leaf) for key, item in value.items()})
    if isinstance(value, tuple | list):
        items = [_tree(f"{name}[{index}]", item, describe_leaf) for index, item in enumerate(value)]
        return Items(items, is_tuple=isinstance(value, tuple))
    if value is None:
        return Constant(None)
    raise InputError(
        f"{name} is a {type(value).__name__}. Use tensors in tuples, lists, and dicts with strings as keys"
    )


def _dtype(name: str, tensor: torch.Tensor) -> str:
    """Return the name of the tensor's dtype, and refuse one that the runtime cannot pass."""
    dtype = str(tensor.dtype).removeprefix("torch.")
    if dtype not in ELEMENTS:
        raise InputError(f"{name} has dtype {dtype}. Use one of {', '.join(ELEMENTS)}")
    return dtype


def _embedding_rows(node: Node) -> int:
    """Return the number of rows of the smallest embedding that this argument indexes, or 0 if there is none."""
    row_counts = []
    for user in node.users:
        if user.target in _KEEPS_VALUES:
            row_counts.append(_embedding_rows(user))
        elif user.target == aten.embedding.default and operand(user, "indices") is node:
            rows = operand(user, "weight").meta["val"].shape[0]
            if isinstance(rows, int):
                row_counts.append(rows)
    return min((rows for rows in row_counts if rows), default=0)
