"""Reads an exported module's signature, and leaves its graph with tensors alone as arguments and results."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from qcompile.compiler.graph.nodes import aten, tensor_of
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
    value: Any


def describe(skeleton: Skeleton, program: ExportedProgram, positional: list[str]) -> Signature:
    graph, inputs = skeleton.graph, skeleton.inputs
    tensors = [node for node in inputs if tensor_of(node) is not None]
    ranges: dict[str, tuple[int, int]] = {}

    def argument(name: str, node: Node) -> Tree:
        value = node.meta["val"]
        if node not in tensors:
            if node.users or isinstance(value, torch.SymInt):
                raise InputError(f"the argument {name} is a number that varies. Give it as a tensor")
            graph.erase_node(node)
            return Constant(value)
        shape = [_size(name, each, ranges) for each in value.shape]
        return Array(tensors.index(node), _dtype(f"the argument {name}", value), shape, _choices(node))

    args, kwargs = program.call_spec.in_spec.unflatten(map(_Leaf, inputs))
    named = {**dict(zip(positional, args, strict=False)), **kwargs}
    arguments = {name: _tree(name, each, argument) for name, each in named.items()}

    output: Any = graph.output_node()
    results, returned, updates = list[Node](), [], {}

    def result(name: str, node: Any) -> Tree:
        if not isinstance(node, Node) or node._erased:
            return Constant(node.meta["val"] if isinstance(node, Node) else node)
        if is_number := tensor_of(node) is None:
            with graph.inserting_before(output):
                node = graph.call_function(aten.full.default, ([], node), {"dtype": torch.int64})
            node.meta["val"] = tensors[0].meta["val"].new_empty([], dtype=torch.int64)
        results.append(node)
        return Array(len(results) - 1, _dtype(name, node.meta["val"]), is_number=is_number)

    for node, spec in zip(output.args[0], program.graph_signature.output_specs, strict=True):
        if spec.kind == OutputKind.USER_OUTPUT:
            returned.append(_Leaf(node))
        elif spec.kind == OutputKind.USER_INPUT_MUTATION:
            updates[[each.name for each in tensors].index(spec.target)] = len(results)
            result("an argument", node)
        else:
            raise CompileError(
                f"the module changes its own {spec.target}, and an artifact keeps no state. Make it an argument"
            )
    tree = _tree("the result", program.call_spec.out_spec.unflatten(returned), result)
    if not results:
        raise CompileError("the module returns no tensor, so there is nothing to compile")
    output.args = (tuple(results),)
    dtypes = [_dtype("a result", node.meta["val"]) for node in results]
    return Signature(arguments, positional, ranges, tree, dtypes, updates)


def _tree(name: str, value: Any, leaf: Callable[[str, Any], Tree]) -> Tree:
    if isinstance(value, _Leaf):
        return leaf(name, value.value)
    if is_dataclass(value) and not isinstance(value, Mapping):
        value = {each.name: getattr(value, each.name) for each in fields(value)}
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return Fields({key: _tree(f"{name}[{key!r}]", each, leaf) for key, each in value.items()})
    if isinstance(value, tuple | list):
        return Items([_tree(f"{name}[{at}]", each, leaf) for at, each in enumerate(value)], isinstance(value, tuple))
    if value is None:
        return Constant(None)
    raise InputError(
        f"{name} is a {type(value).__name__}. Use tensors in tuples, lists, and dicts with strings as keys"
    )


def _dtype(name: str, tensor: torch.Tensor) -> str:
    if (dtype := str(tensor.dtype).removeprefix("torch.")) not in ELEMENTS:
        raise InputError(f"{name} has dtype {dtype}. Use one of {', '.join(ELEMENTS)}")
    return dtype


def _size(name: str, size: Any, ranges: dict[str, tuple[int, int]]) -> int | Size:
    if isinstance(size, int) or size.node.expr.is_number:
        return int(size)
    terms = size.node.expr.as_coefficients_dict()
    offset = int(terms.pop(sympy.S.One, 0))
    if not all(symbol.is_Symbol and factor.is_Integer and factor > 0 for symbol, factor in terms.items()):
        raise InputError(f"a dimension of the argument {name} is {size}, which is no sum of others. Make it static")
    for symbol in terms:
        bounds = size.node.shape_env.var_to_range[symbol]
        # torch traces as if no size were 0 or 1, and then runs its own exports with a size of 1 too.
        ranges[str(symbol)] = int(bounds.lower) if bounds.lower > 2 else 1, int(min(bounds.upper, _LARGEST_SIZE))
    return Size({str(symbol): int(factor) for symbol, factor in terms.items()}, offset)


def _choices(node: Node) -> int:
    """The rows of the smallest embedding that this argument indexes, or 0."""
    found = [_choices(user) for user in node.users if user.target in _KEEPS_VALUES]
    tables: list[Any] = [
        user.args[0] for user in node.users if user.target == aten.embedding.default and user.args[1] is node
    ]
    found += [rows for table in tables if isinstance(rows := table.meta["val"].shape[0], int)]
    return min(filter(None, found), default=0)
