"""The arguments and results of a compiled module, and the check of a call against them."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import msgspec

from qcompile.errors import InputError

ArrayOrTensor: TypeAlias = Any
"""A NumPy array or a torch tensor, whose class the runtime may not import."""


class Size(msgspec.Struct, frozen=True):
    """A dynamic dimension: the sum of each symbol times its factor, and the offset."""

    factors: dict[str, int]
    offset: int = 0


class Array(msgspec.Struct, frozen=True, tag="array"):
    """An argument or a result that is an array."""

    index: int
    """The array's place among the entry point's arguments, or its results."""
    dtype: str
    shape: list[int | Size] = []
    """The shape of an argument. A result has none."""
    choices: int = 0
    """The number of rows in the table, if the argument indexes one."""
    is_number: bool = False
    """Whether it is a result that the module gave as a Python number."""


class Constant(msgspec.Struct, frozen=True, tag="constant"):
    """A Python value that the example fixed."""

    value: bool | int | float | str | None


class Items(msgspec.Struct, frozen=True, tag="items"):
    """A tuple or a list."""

    items: "list[Tree]"
    is_tuple: bool


class Fields(msgspec.Struct, frozen=True, tag="fields"):
    """A dict."""

    fields: "dict[str, Tree]"


Tree = Array | Constant | Items | Fields


class Signature(msgspec.Struct, frozen=True):
    """How a module's arguments and result map to the flat lists of arrays that its entry point takes and gives."""

    arguments: dict[str, Tree]
    positional: list[str]
    """The names of `forward`'s parameters, in order."""
    ranges: dict[str, tuple[int, int]]
    """The least and the most of each symbol."""
    result: Tree
    result_dtypes: list[str]
    updates: dict[int, int]
    """The result that holds the new values of each argument that the module changes in place."""


def is_tensor(value: object) -> bool:
    """Whether `value` is a torch tensor. This never imports torch: a caller with tensors has done that."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


class _GivenSize(NamedTuple):
    """The size that a call has for a dynamic dimension."""

    name: str
    value: int
    declared: Size


class Call:
    """Checks one call against a signature, and collects its arrays and tensors in `given`, by their indices."""

    def __init__(self, signature: Signature, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        if len(args) > len(signature.positional):
            names = ", ".join(signature.arguments)
            raise InputError(f"{len(args)} arguments were given, and the module was compiled for {names}")
        named = dict(zip(signature.positional, args, strict=False))
        if twice := named.keys() & kwargs.keys():
            raise InputError(f"the argument {min(twice)} was given twice. Drop one")
        self.given: dict[int, ArrayOrTensor] = {}
        self._sizes: list[_GivenSize] = []
        self._take_fields("the argument {}", signature.arguments, {**named, **kwargs})
        self._check_sizes(signature.ranges)

    def _take_fields(self, label: str, trees: Mapping[str, Tree], values: Mapping[str, object]) -> None:
        """Take each value of a dict. In messages, its name is `label` with its key in place of `{}`."""
        for key in dict.fromkeys([*trees, *values]):
            name = label.replace("{}", str(key))
            if key not in trees:
                raise InputError(f"{name} was not in the example that the module was compiled for. Drop it")
            if key in values:
                self._take(name, trees[key], values[key])
            elif not isinstance(trees[key], Constant):
                raise InputError(f"{name} is missing. Give all that the example had: {', '.join(trees)}")

    def _take(self, name: str, tree: Tree, value: object) -> None:
        if isinstance(tree, Constant):
            if hasattr(value, "shape") or value != tree.value:
                raise InputError(f"{name} was fixed at {tree.value!r} by the example. Compile again for another value")
        elif isinstance(tree, Fields):
            if not isinstance(value, Mapping):
                raise InputError(f"{name} must be a dict with {', '.join(tree.fields)}, not {type(value).__name__}")
            self._take_fields(name + "['{}']", tree.fields, value)
        elif isinstance(tree, Items):
            if not isinstance(value, tuple | list) or len(value) != len(tree.items):
                raise InputError(f"{name} must be a tuple or a list of {len(tree.items)} items")
            for index, item_tree in enumerate(tree.items):
                self._take(f"{name}[{index}]", item_tree, value[index])
        else:
            if not is_tensor(value) and not hasattr(value, "__array_interface__"):
                raise InputError(f"{name} must be a NumPy array or a tensor, not {type(value).__name__}")
            self._take_array(name, tree, value)

    def _take_array(self, name: str, array: Array, value: ArrayOrTensor) -> None:
        dtype = str(value.dtype).removeprefix("torch.")
        if dtype != array.dtype:
            raise InputError(f"{name} has dtype {dtype}, and the module was compiled for {array.dtype}. Convert it")
        if not _has_static_sizes(value.shape, array.shape):
            expected = ", ".join(str(size) if isinstance(size, int) else "any" for size in array.shape)
            raise InputError(
                f"{name} has shape {list(value.shape)}, and the module was compiled for [{expected}]. "
                "Reshape it, or compile with dynamic_shapes"
            )
        for axis, declared in enumerate(array.shape):
            if isinstance(declared, Size):
                self._sizes.append(_GivenSize(f"dimension {axis} of {name}", value.shape[axis], declared))
        if array.choices and 0 not in value.shape and not 0 <= value.min() <= value.max() < array.choices:
            raise InputError(
                f"{name} has a value outside 0 to {array.choices - 1}, the rows of its embedding. Correct it"
            )
        self.given[array.index] = value

    def _check_sizes(self, ranges: Mapping[str, tuple[int, int]]) -> None:
        """Solve for each symbol where it first appears, simplest sizes first, and hold the other sizes to that."""
        symbols: dict[str, int] = {}
        origins: dict[str, str] = {}
        for size in sorted(self._sizes, key=lambda size: len(size.declared.factors)):
            factors = size.declared.factors
            known = size.declared.offset + sum(factor * symbols.get(symbol, 0) for symbol, factor in factors.items())
            unknown = next((symbol for symbol in factors if symbol not in symbols), None)
            if unknown:
                symbols[unknown] = _solve(size, known=known, factor=factors[unknown], limits=ranges[unknown])
                origins[unknown] = size.name
            elif size.value != known:
                others = " and ".join(origins[symbol] for symbol in factors)
                raise InputError(f"{size.name} is {size.value}, and must be {known} to go with {others}")


def _has_static_sizes(shape: Sequence[int], declared: Sequence[int | Size]) -> bool:
    """Whether `shape` has the declared rank, and the declared size wherever that is a number."""
    if len(shape) != len(declared):
        return False
    return all(isinstance(wanted, Size) or size == wanted for size, wanted in zip(shape, declared, strict=True))


def _solve(size: _GivenSize, *, known: int, factor: int, limits: tuple[int, int]) -> int:
    """Return the symbol's value, within its `limits`, for which `known + factor * value` is the given size."""
    least, most = limits
    value, remainder = divmod(size.value - known, factor)
    if remainder or not least <= value <= most:
        steps = f", in steps of {factor}" if factor > 1 else ""
        raise InputError(
            f"{size.name} is {size.value}, and the module was compiled for {known + factor * least} to "
            f"{known + factor * most}{steps}. Change it, or dynamic_shapes"
        )
    return value
