"""The arguments and results of a compiled module, and the check of a call against them."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from qcompile.errors import InputError


class Size(msgspec.Struct, frozen=True):
    """A dynamic dimension: the sum of each symbol times its factor, and the offset."""

    factors: dict[str, int]
    offset: int = 0


class Array(msgspec.Struct, frozen=True, tag="array"):
    index: int
    """Its place among the entry point's arguments, or its results."""
    dtype: str
    shape: list[int | Size] = []
    """Of an argument."""
    choices: int = 0
    """If an argument picks rows of a table: how many there are."""
    is_number: bool = False
    """A result that the module gave as a Python number."""


class Constant(msgspec.Struct, frozen=True, tag="constant"):
    value: bool | int | float | str | None


class Items(msgspec.Struct, frozen=True, tag="items"):
    items: "list[Tree]"
    is_tuple: bool


class Fields(msgspec.Struct, frozen=True, tag="fields"):
    fields: "dict[str, Tree]"


Tree = Array | Constant | Items | Fields


class Signature(msgspec.Struct, frozen=True):
    arguments: dict[str, Tree]
    positional: list[str]
    """The names of `forward`'s parameters, in order."""
    ranges: dict[str, tuple[int, int]]
    """The least and the most of each symbol."""
    result: Tree
    result_dtypes: list[str]
    updates: dict[int, int]
    """For each argument that the module changes in place, the result with its new values."""


def is_tensor(value: object) -> bool:
    """torch is never imported for this: a caller with tensors has done that."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


class Call:
    """The arrays or tensors of one call, in `given` by their places, if they fit."""

    def __init__(self, signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        names = ", ".join(signature.arguments)
        if len(args) > len(signature.positional):
            raise InputError(f"{len(args)} arguments were given, and the module was compiled for {names}")
        named = dict(zip(signature.positional, args, strict=False))
        if twice := named.keys() & kwargs.keys():
            raise InputError(f"the argument {min(twice)} was given twice. Drop one")
        self.given: dict[int, Any] = {}
        self._sizes: list[tuple[str, int, Size]] = []
        self._fields("the argument {}", signature.arguments, {**named, **kwargs})
        self._check_sizes(signature.ranges)

    def _fields(self, label: str, trees: Mapping[str, Tree], values: Mapping[str, Any]) -> None:
        for key in dict.fromkeys([*trees, *values]):
            name = label.replace("{}", str(key))
            if key not in trees:
                raise InputError(f"{name} was not in the example that the module was compiled for. Drop it")
            if key not in values and not isinstance(trees[key], Constant):
                raise InputError(f"{name} is missing. Give all that the example had: {', '.join(trees)}")
            if key in values:
                self._take(name, trees[key], values[key])

    def _take(self, name: str, tree: Tree, value: Any) -> None:
        if isinstance(tree, Constant):
            if hasattr(value, "shape") or value != tree.value:
                raise InputError(f"{name} was fixed at {tree.value!r} by the example. Compile again for another value")
        elif isinstance(tree, Fields):
            if not isinstance(value, Mapping):
                raise InputError(f"{name} must be a dict with {', '.join(tree.fields)}, not {type(value).__name__}")
            self._fields(name + "['{}']", tree.fields, value)
        elif isinstance(tree, Items):
            if not isinstance(value, tuple | list) or len(value) != len(tree.items):
                raise InputError(f"{name} must be a tuple or a list of {len(tree.items)} items")
            for at, (own, item) in enumerate(zip(tree.items, value, strict=True)):
                self._take(f"{name}[{at}]", own, item)
        else:
            self._array(name, tree, value)

    def _array(self, name: str, array: Array, value: Any) -> None:
        if not is_tensor(value) and not hasattr(value, "__array_interface__"):
            raise InputError(f"{name} must be a NumPy array or a tensor, not {type(value).__name__}")
        if (dtype := str(value.dtype).removeprefix("torch.")) != array.dtype:
            raise InputError(f"{name} has dtype {dtype}, and the module was compiled for {array.dtype}. Convert it")
        pairs = list(zip(value.shape, array.shape, strict=False))
        if len(value.shape) != len(array.shape) or any(isinstance(own, int) and size != own for size, own in pairs):
            expected = ", ".join(str(each) if isinstance(each, int) else "any" for each in array.shape)
            raise InputError(
                f"{name} has shape {list(value.shape)}, and the module was compiled for [{expected}]. "
                "Reshape it, or compile with dynamic_shapes"
            )
        for at, (size, own) in enumerate(pairs):
            if isinstance(own, Size):
                self._sizes.append((f"dimension {at} of {name}", size, own))
        if array.choices and 0 not in value.shape and not 0 <= value.min() <= value.max() < array.choices:
            raise InputError(
                f"{name} has a value outside 0 to {array.choices - 1}, the rows of its embedding. Correct it"
            )
        self.given[array.index] = value

    def _check_sizes(self, ranges: Mapping[str, tuple[int, int]]) -> None:
        values, origins = dict[str, int](), dict[str, str]()
        for name, found, size in sorted(self._sizes, key=lambda each: len(each[2].factors)):
            known = size.offset + sum(factor * values.get(symbol, 0) for symbol, factor in size.factors.items())
            unknown = next((symbol for symbol in size.factors if symbol not in values), None)
            if not unknown and found != known:
                others = " and ".join(origins[symbol] for symbol in size.factors)
                raise InputError(f"{name} is {found}, and must be {known} to go with {others}")
            if unknown:
                step, (least, most) = size.factors[unknown], ranges[unknown]
                values[unknown], origins[unknown] = (found - known) // step, name
                if (found - known) % step or not least <= values[unknown] <= most:
                    steps = f", in steps of {step}" if step > 1 else ""
                    raise InputError(
                        f"{name} is {found}, and the module was compiled for {known + step * least} to "
                        f"{known + step * most}{steps}. Change it, or dynamic_shapes"
                    )
