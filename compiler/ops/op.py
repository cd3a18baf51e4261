"""The base class of the custom ops. An op's subclass is its whole definition.

This module and the definitions import torch only inside `compute`, since `rebuild` runs without it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, Self, TypeVar, get_args, get_origin, get_type_hints

from qcompile.compiler.mlir.tensors import Tensor
from qcompile.compiler.weights.layout import PackedMatrix

if TYPE_CHECKING:
    import torch

T = TypeVar("T")
"""What stands for a tensor: an FX node, a torch tensor, a value of the linalg IR, or that value's type."""

Setting = str | int | float
"""An argument that is known at compile time."""


@dataclass(frozen=True)
class Argument:
    """One field of an op's definition."""

    name: str
    setting_type: type | None
    """The type of a setting, or None for an operand."""
    is_optional: bool = False

    @property
    def is_operand(self) -> bool:
        return self.setting_type is None


@dataclass(frozen=True)
class Op(Generic[T]):
    """A custom op with its arguments.

    A subclass is a frozen dataclass, whose fields are the op's arguments in order. Those of type `T` or `T | None`
    are *operands*, and those of type int, float or str are *settings*. The one class gives names to the arguments at
    every stage, with `T` as whatever stands for a tensor there.
    """

    name: ClassVar[str]
    """The op's name in its namespace, and the `kind` in its attribute in the linalg IR."""
    namespace: ClassVar[str | None]
    """The op's namespace in `torch.ops`, or None for an op that only the linalg IR has."""
    row_operands: ClassVar[tuple[str, ...]] = ()
    """The operands that are rows, if each row of the result follows from the same row of theirs alone.

    Passes may then move the op past a reshape, or have it compute only some rows.
    """
    updated_operand: ClassVar[str | None] = None
    """The operand whose memory the last result takes over."""
    result_count: ClassVar[int] = 1
    """With 2, the updated operand is the second result."""
    result_dtype: ClassVar[str | None] = None
    """The name in torch of the result's dtype, or None for that of the first operand."""
    has_shape_functions: ClassVar[bool] = False
    """Whether torch-mlir infers the result's type from `shape_libs/`. Otherwise it keeps the type from the export."""

    def __init_subclass__(cls, name: str | None = None, namespace: str | None = "qcompile") -> None:
        """Register an op. A subclass without a name only holds what several ops share."""
        super().__init_subclass__()
        if name is None:
            return
        cls.name = name
        cls.namespace = namespace
        if namespace:
            _register(TORCH_OPS, f"{namespace}.{name}", cls)
        if cls.reference_body is not Op.reference_body:
            _register(LINALG_OPS, name, cls)

    # What a definition overrides.

    def result_shape(self: Op[torch.Tensor]) -> Sequence[int]:
        """Return the result's shape, from the operands' shapes. By default it is that of the first operand."""
        return self.first_operand.shape

    def compute(self: Op[torch.Tensor]) -> torch.Tensor | tuple[torch.Tensor, ...]:
        """Compute the result in torch, with nothing quantized. The checks of a rewritten graph run this."""
        raise NotImplementedError(f"{self.name} cannot run in torch")

    def reference_body(self: Op[Tensor]) -> Tensor | tuple[Tensor, ...]:
        """Emit the op in plain linalg. That compiles for any target, and defines what a tuned kernel must compute."""
        raise NotImplementedError(f"{self.name} has no body in linalg")

    def lowered(self, pack: Callable[[T], PackedMatrix]) -> Op[T]:
        """Return the op that stands for this one in the linalg IR. `pack` packs an operand that holds weights."""
        return self

    # What follows from the fields.

    @classmethod
    def arguments(cls) -> tuple[Argument, ...]:
        """Return the op's operands and settings, in the order of its fields."""
        if cls not in _ARGUMENTS:
            hints = get_type_hints(cls)
            _ARGUMENTS[cls] = tuple(_argument(field.name, hints[field.name]) for field in fields(cls))
        return _ARGUMENTS[cls]

    @classmethod
    def operand_names(cls) -> list[str]:
        return [argument.name for argument in cls.arguments() if argument.is_operand]

    @property
    def operands(self) -> list[T]:
        """The operands that are present, in order."""
        operands = (getattr(self, name) for name in self.operand_names())
        return [operand for operand in operands if operand is not None]

    @property
    def first_operand(self) -> T:
        return self.operands[0]

    @property
    def settings(self) -> dict[str, Setting]:
        """The settings, as the op's attribute in the linalg IR holds them."""
        names = (argument.name for argument in self.arguments() if not argument.is_operand)
        return {name: getattr(self, name) for name in names}

    @classmethod
    def from_call(cls, operands: Sequence[T], settings: Mapping[str, Setting]) -> Self:
        """Build the op from a call's operands, in order, and its settings, by name."""
        return cls(**cls._named_operands(operands), **cls._read_settings(settings))

    def with_operands(self, operands: Sequence[object]) -> Self:
        """Return the same op on other operands, which may stand for tensors in another way."""
        names = [name for name in self.operand_names() if getattr(self, name) is not None]
        return replace(self, **dict(zip(names, operands, strict=True)))

    @classmethod
    def _named_operands(cls, operands: Sequence[object]) -> dict[str, object]:
        """Name the operands of a call. Optional ones are last, so those that a call leaves out keep their default."""
        names = cls.operand_names()[: len(operands)]
        return dict(zip(names, operands, strict=True))

    @classmethod
    def _read_settings(cls, settings: Mapping[str, Setting]) -> dict[str, object]:
        """Return the fields that a call's settings give, each in its declared type."""
        return {
            argument.name: argument.setting_type(settings[argument.name])
            for argument in cls.arguments()
            if argument.setting_type
        }


AnyOp = Op[Any]
"""An op at whichever stage."""
OpType = TypeVar("OpType", bound=AnyOp)

TORCH_OPS: dict[str, type[AnyOp]] = {}
"""The ops of the exported graph and of the torch IR, by names such as "qcompile.rms_norm"."""
LINALG_OPS: dict[str, type[AnyOp]] = {}
"""The ops of the linalg IR, by names such as "rms_norm"."""
_ARGUMENTS: dict[type[AnyOp], tuple[Argument, ...]] = {}


def _register(registry: dict[str, type[AnyOp]], name: str, definition: type[AnyOp]) -> None:
    if registry.setdefault(name, definition) is not definition:
        raise TypeError(f"two ops are named {name}")


def _argument(name: str, hint: type) -> Argument:
    """Describe a field by its type hint: `T` or `T | None` is an operand, and a `Literal` is a string."""
    if isinstance(hint, TypeVar):
        return Argument(name, setting_type=None)
    if any(isinstance(member, TypeVar) for member in get_args(hint)):
        return Argument(name, setting_type=None, is_optional=True)
    return Argument(name, setting_type=str if get_origin(hint) is Literal else hint)
