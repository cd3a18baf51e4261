"""Typed values with operators, and loops as context managers, that print as MLIR.

A generator written with these reads like the loop that it emits::

    total = [code.constant(0.0, F32 * 16)]
    with code.loop(0, width, 16, carry=total) as column:
        total[0] += source.load([row, column], 16)
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

_FLOAT_ELEMENTS = ("f16", "bf16", "f32")


@dataclass(frozen=True)
class Type:
    """A scalar, or a vector of `lanes` scalars: `F32 * 16` is `vector<16xf32>`."""

    element: str
    lanes: int = 0

    def __str__(self) -> str:
        return f"vector<{self.lanes}x{self.element}>" if self.lanes else self.element

    def __mul__(self, lanes: int) -> Type:
        return Type(self.element, lanes)

    @property
    def is_float(self) -> bool:
        return self.element in _FLOAT_ELEMENTS

    @property
    def bits(self) -> int:
        """The width of one element."""
        return int(self.element.lstrip("bfi"))


INDEX = Type("index")
I1 = Type("i1")
I8 = Type("i8")
I16 = Type("i16")
I32 = Type("i32")
I64 = Type("i64")
F16 = Type("f16")
BF16 = Type("bf16")
F32 = Type("f32")

Operand: TypeAlias = "Value | int | float"
"""A value, or a Python number that becomes a constant."""
Index: TypeAlias = "Value | int"
"""An index or a size, known either at run time or at compile time."""


@dataclass(frozen=True, eq=False)
class Value:
    """An SSA value. Python numbers and scalars are broadcast to the other operand's type.

    On integers, `//`, `%` and `>>` are unsigned, and comparisons are signed.
    """

    code: Code
    name: str
    type: Type

    def __str__(self) -> str:
        return self.name

    def like(self, other: Operand) -> Value:
        """Return `other` with this value's type: a number becomes a constant, and a scalar is broadcast."""
        if not isinstance(other, Value):
            return self.code.constant(other, self.type)
        if other.type == self.type:
            return other
        return other.broadcast(self.type.lanes)

    def apply(self, op: str, *others: Operand) -> Value:
        """Emit an elementwise op whose operands and result all have this value's type."""
        operands = ", ".join(str(self.like(operand)) for operand in (self, *others))
        return self.code.value(f"{op} {operands} : {self.type}", self.type)

    def _arith(self, integer_op: str, float_op: str, other: Operand) -> Value:
        op = float_op if self.type.is_float else integer_op
        return self.apply(f"arith.{op}", other)

    def __add__(self, other: Operand) -> Value:
        return self._arith("addi", "addf", other)

    def __sub__(self, other: Operand) -> Value:
        return self._arith("subi", "subf", other)

    def __mul__(self, other: Operand) -> Value:
        return self._arith("muli", "mulf", other)

    def __truediv__(self, other: Operand) -> Value:
        return self.apply("arith.divf", other)

    def __floordiv__(self, other: Index) -> Value:
        return self.apply("arith.divui", other)

    def __mod__(self, other: Index) -> Value:
        return self.apply("arith.remui", other)

    def __and__(self, other: Index) -> Value:
        return self.apply("arith.andi", other)

    def __or__(self, other: Index) -> Value:
        return self.apply("arith.ori", other)

    def __xor__(self, other: Index) -> Value:
        return self.apply("arith.xori", other)

    def __rshift__(self, other: Index) -> Value:
        return self.apply("arith.shrui", other)

    def __lshift__(self, other: Index) -> Value:
        return self.apply("arith.shli", other)

    def __neg__(self) -> Value:
        return self.apply("arith.negf")

    def _compare(self, integer_predicate: str, float_predicate: str, other: Operand) -> Value:
        op = f"arith.cmpf {float_predicate}" if self.type.is_float else f"arith.cmpi {integer_predicate}"
        return self.code.value(f"{op}, {self}, {self.like(other)} : {self.type}", I1 * self.type.lanes)

    def __lt__(self, other: Operand) -> Value:
        return self._compare("slt", "olt", other)

    def __le__(self, other: Operand) -> Value:
        return self._compare("sle", "ole", other)

    def __gt__(self, other: Operand) -> Value:
        return self._compare("sgt", "ogt", other)

    def equals(self, other: Operand) -> Value:
        return self._compare("eq", "oeq", other)

    def select(self, chosen: Value, otherwise: Operand) -> Value:
        """Return `chosen` where this condition holds, and `otherwise` elsewhere."""
        operands = f"{self}, {chosen}, {chosen.like(otherwise)}"
        return self.code.value(f"arith.select {operands} : {self.type}, {chosen.type}", chosen.type)

    def max(self, other: Operand) -> Value:
        """Return the larger value, by a compare and a select, which is one instruction. A NaN gives `other`."""
        return (self > other).select(self, other)

    def min(self, other: Operand) -> Value:
        """Return the smaller value. A NaN gives `other`."""
        return (self < other).select(self, other)

    def ceil_div(self, divisor: Index) -> Value:
        return (self + divisor - 1) // divisor

    def fma(self, factor: Operand, addend: Operand) -> Value:
        """Return `self * factor + addend`, rounded once."""
        return self.apply("math.fma", factor, addend)

    def _cast(self, op: str, target: Type) -> Value:
        return self.code.value(f"{op} {self} : {self.type} to {target}", target)

    def broadcast(self, lanes: int) -> Value:
        return self._cast("vector.broadcast", self.type * lanes)

    def to(self, element: Type) -> Value:
        """Convert each element's value. Integers are signed."""
        source = self.type
        target = element * source.lanes
        if source == target:
            return self
        if "index" in (source.element, target.element):
            return self._cast("arith.index_cast", target)
        if source.is_float and not target.is_float:
            return self._cast("arith.fptosi", target)
        if target.is_float and not source.is_float:
            return self._cast("arith.sitofp", target)
        if target.bits > source.bits:
            op = "arith.extf" if source.is_float else "arith.extsi"
        else:
            op = "arith.truncf" if source.is_float else "arith.trunci"
        return self._cast(op, target)

    def bitcast(self, element: Type) -> Value:
        """Reinterpret the same bits as elements of another type."""
        if not self.type.lanes:
            return self._cast("arith.bitcast", element)
        lanes = self.type.lanes * self.type.bits // element.bits
        return self._cast("vector.bitcast", element * lanes)

    def shuffle(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """Pick lanes from this vector followed by `other`."""
        other = other or self
        text = f"vector.shuffle {self}, {other} {list(lanes)} : {self.type}, {other.type}"
        return self.code.value(text, self.type * len(lanes))

    def split(self, lanes: int) -> list[Value]:
        """Cut this vector into vectors of `lanes` lanes each."""
        if lanes == self.type.lanes:
            return [self]
        return [self.shuffle(range(start, start + lanes)) for start in range(0, self.type.lanes, lanes)]

    def lane(self, index: int) -> Value:
        """Extract one lane as a scalar."""
        scalar = Type(self.type.element)
        return self.code.value(f"vector.extract {self}[{index}] : {scalar} from {self.type}", scalar)

    def scalars(self) -> list[Value]:
        """Extract every lane. A scalar gives a list of itself."""
        if not self.type.lanes:
            return [self]
        return [self.lane(index) for index in range(self.type.lanes)]


def comma_separated(items: Iterable[object]) -> str:
    """Print values or types as a list in MLIR's syntax."""
    return ", ".join(map(str, items))


def vector_of(scalars: Sequence[Value]) -> Value:
    """Build a vector with one lane for each scalar."""
    type = scalars[0].type * len(scalars)
    return scalars[0].code.value(f"vector.from_elements {comma_separated(scalars)} : {type}", type)


def concatenate(parts: Sequence[Value]) -> Value:
    """Join vectors end to end, by a balanced tree of shuffles."""
    if len(parts) == 1:
        return parts[0]
    middle = len(parts) // 2
    left = concatenate(parts[:middle])
    right = concatenate(parts[middle:])
    return left.shuffle(range(left.type.lanes + right.type.lanes), right)


def _literal(number: float, element: Type) -> str:
    if not element.is_float:
        return str(number)
    # Hexadecimal keeps every bit of a float, and can spell infinity.
    return "0x" + struct.pack(">f", number).hex()


class Code:
    """The body of one function, collected line by line."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._name_count = 0

    def __str__(self) -> str:
        return "\n".join(self.lines)

    def name(self) -> str:
        """Return an SSA name that this function has not used yet."""
        self._name_count += 1
        return f"%v{self._name_count}"

    def emit(self, line: str) -> None:
        self.lines.append(line)

    def define(self, op: str) -> str:
        """Emit an op with one result, and return that result's name."""
        name = self.name()
        self.emit(f"{name} = {op}")
        return name

    def value(self, op: str, result: Type) -> Value:
        """Emit an op with one result, and return that result as a value of type `result`."""
        return Value(self, self.define(op), result)

    def constant(self, number: float, type: Type) -> Value:
        """Emit a scalar constant, or a vector with `number` in every lane."""
        literal = _literal(number, type)
        if type.lanes:
            literal = f"dense<{literal}>"
        return self.value(f"arith.constant {literal} : {type}", type)

    def vector(self, numbers: Sequence[int], element: Type = I32) -> Value:
        """Emit a constant vector with one lane for each number."""
        type = element * len(numbers)
        return self.value(f"arith.constant dense<{list(numbers)}> : {type}", type)

    def index(self, index: Index) -> Value:
        """Convert a number or an integer value to MLIR's `index` type."""
        if isinstance(index, Value):
            return index.to(INDEX)
        return self.constant(index, INDEX)

    def indices(self, indices: Sequence[Index]) -> str:
        """Convert each item to `index`, and return the text that goes between an op's brackets."""
        return comma_separated(self.index(index) for index in indices)

    def intrinsic(self, name: str, result: Type, *operands: Value) -> Value:
        """Call the LLVM intrinsic `llvm.<name>`."""
        names = comma_separated(operands)
        types = comma_separated(operand.type for operand in operands)
        return self.value(f'llvm.call_intrinsic "llvm.{name}"({names}) : ({types}) -> {result}', result)

    @contextmanager
    def loop(
        self, start: Index, stop: Index, step: Index = 1, carry: list[Value] | None = None, unroll: int = 0
    ) -> Iterator[Value]:
        """Emit an `scf.for`, and yield its index.

        Assign to the items of `carry` inside; afterwards they hold the results.
        `unroll` is a hint to LLVM, for a loop that carries values.
        """
        index = Value(self, self.name(), INDEX)
        head = f"scf.for {index} = {self.index(start)} to {self.index(stop)} step {self.index(step)}"
        if not carry:
            with self._region(head):
                yield index
            return

        results = self.name()
        types = comma_separated(value.type for value in carry)
        initial = carry[:]
        carry[:] = [Value(self, self.name(), value.type) for value in initial]
        iter_args = ", ".join(f"{inner} = {outer}" for inner, outer in zip(carry, initial, strict=True))
        with self._region(f"{results}:{len(carry)} = {head} iter_args({iter_args}) -> ({types})"):
            yield index
            self.emit(f"scf.yield {comma_separated(carry)} : {types}")
        if unroll:
            self.emit(f"{{llvm.loop_annotation = #llvm.loop_annotation<unroll = <count = {unroll} : i32>>}}")
        carry[:] = [Value(self, f"{results}#{position}", value.type) for position, value in enumerate(initial)]

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """Emit an `scf.if` that has no results and no else branch."""
        with self._region(f"scf.if {condition}"):
            yield

    @contextmanager
    def _region(self, head: str) -> Iterator[None]:
        self.emit(head + " {")
        yield
        self.emit("}")
