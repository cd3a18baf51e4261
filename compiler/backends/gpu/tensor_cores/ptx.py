"""The PTX instructions that MLIR's own ops do not reach.

A *word* is an i32 register. It often holds a *pair* of 16-bit floats, the first in its low half.
"""

import math
from collections.abc import Sequence
from typing import Literal

from qcompile.compiler.backends.gpu.common.kernel import FlatArray
from qcompile.compiler.mlir.builder import BF16, F16, F32, I1, I32, I64, INDEX, Code, Operand, Type, Value

WARP = 32
LOG2_E = math.log2(math.e)

_ALL_LANES = -1
_CONSTRAINTS = {I1: "b", I32: "r", I64: "l", F32: "f"}
_PAIR = F16 * 2

Loading = Literal["in place", "from other blocks"]
"""How a load is made. Neither uses the read-only path, whose loads ptxas moves down to their first use.

in place: the load stays between the barriers, or the `sync_warp`s, that it was written between.
from other blocks: the same, but past L1, which does not see what other blocks write.
"""
_CACHE_OPERATORS: dict[Loading, str] = {"in place": "", "from other blocks": ".cg"}


def _struct(types: Sequence[Type]) -> str:
    return f"!llvm.struct<({', '.join(map(str, types))})>"


def _fields(code: Code, struct: str, types: Sequence[Type]) -> list[Value]:
    return [code.value(f"llvm.extractvalue {struct}[{at}] : {_struct(types)}", type) for at, type in enumerate(types)]


def _asm(
    code: Code,
    text: str,
    results: Sequence[Type] = (),
    operands: Sequence[Value] = (),
    *,
    is_ordered: bool = True,
    initial: Sequence[Value] = (),
) -> list[Value]:
    """Inline assembly, in which `$n` counts the results and then the operands.

    LLVM leaves an ordered one where it stands. The results' registers start out with any `initial` values.
    """
    constraints = [f"={_CONSTRAINTS[type]}" for type in results] + [_CONSTRAINTS[each.type] for each in operands]
    constraints += map(str, range(len(initial)))
    operands = [*operands, *initial]
    if is_ordered:
        constraints.append("~{memory}")
    op = (
        f'llvm.inline_asm {"has_side_effects" if is_ordered else ""} "{text}", "{",".join(constraints)}" '
        f"{', '.join(map(str, operands))} : ({', '.join(str(each.type) for each in operands)}) -> "
    )
    if not results:
        code.emit(op + "()")
        return []
    if len(results) == 1:
        return [code.value(op + str(results[0]), results[0])]
    return _fields(code, code.define(op + _struct(results)), results)


def _registers(first: int, count: int) -> tuple[str, str]:
    """An instruction's vector suffix, and its list of registers."""
    names = ", ".join(f"${first + at}" for at in range(count))
    return (f".v{count}", f"{{{names}}}") if count > 1 else ("", names)


def address_of(array: FlatArray) -> Value:
    """The array's first byte: an i64 in device memory, or an i32 in shared memory."""
    code = array.code
    base = code.value(f"memref.extract_aligned_pointer_as_index {array.name} : {array.type} -> index", INDEX)
    if "workgroup" in array.type:
        return base.to(I32)
    parts = code.name()
    code.emit(
        f"{parts}:4 = memref.extract_strided_metadata {array.name} : {array.type} "
        f"-> memref<{array.item}>, index, index, index"
    )
    item_bytes = array.item.bits // 8 * (array.item.lanes or 1)
    return (base + Value(code, f"{parts}#1", INDEX) * item_bytes).to(I64)


def advance(address: Value, count: Value, item_bytes: int = 1) -> Value:
    """The address that many items further on."""
    return address + count.to(I64) * item_bytes


def _space(address: Value) -> str:
    return "shared" if address.type == I32 else "global"


def _load_text(address: Value, size: int, offset: int, how: Loading) -> str:
    count = max(1, size // 4)
    vector, registers = _registers(0, count)
    element = "b32" if size >= 4 else f"u{8 * size}"
    return f"ld.{_space(address)}{_CACHE_OPERATORS[how]}{vector}.{element} {registers}, [${count}+{offset}];"


def load(address: Value, size: int, offset: int = 0, type: Type = I32, how: Loading = "in place") -> list[Value]:
    """Read 1 to 16 bytes of device or shared memory with one instruction. Less than a word is filled up with zeros."""
    return _asm(address.code, _load_text(address, size, offset, how), [type] * max(1, size // 4), [address])


def reload(address: Value, size: int, offset: int, old: Sequence[Value], condition: Value) -> list[Value]:
    """`load` if the condition holds, and else keep the old words.

    The new words thus take the old ones' registers, where ptxas would load them early, into registers that it lacks.
    """
    text = f"@${len(old) + 1} {_load_text(address, size, offset, 'in place')}"
    return _asm(address.code, text, [I32] * len(old), [address, condition], initial=old)


def store(address: Value, values: Sequence[Value], condition: Value | None = None, offset: int = 0) -> None:
    """Write 1, 2 or 4 words to device or shared memory.

    A condition costs no branch, into which LLVM would move the arithmetic that gives the values.
    """
    vector, registers = _registers(1, len(values))
    guard = f"@${len(values) + 1} " if condition else ""
    text = f"{guard}st.{_space(address)}{vector}.b32 [$0+{offset}], {registers};"
    _asm(address.code, text, operands=[address, *values, *filter(None, [condition])])


def start_copy(shared_address: Value, address: Value, is_present: Value, offset: int = 0) -> None:
    """Begin to copy 16 bytes to shared memory, at an offset from both addresses.

    If they are not present, nothing is read and zeros are written.
    """
    size = is_present.select(address.code.constant(16, I32), 0)
    text = f"cp.async.cg.shared.global [$0+{offset}], [$1+{offset}], 16, $2;"
    _asm(address.code, text, operands=[shared_address, address, size])


def commit_copies(code: Code) -> None:
    """Make one group of the copies that this thread has begun since the last."""
    _asm(code, "cp.async.commit_group;")


def wait_for_copies(code: Code, pending_groups: int) -> None:
    _asm(code, f"cp.async.wait_group {pending_groups};")


def fence(code: Code) -> None:
    """Order this thread's accesses to device memory, as all other blocks see them."""
    _asm(code, "membar.gl;")


def count_arrival(address: Value, last: Value) -> Value:
    """Atomically add one to a counter, or set it back to zero if it has reached `last`. Returns its old value."""
    return _asm(address.code, "atom.global.inc.u32 $0, [$1], $2;", [I32], [address, last])[0]


def sync_warp(code: Code) -> None:
    """Order a warp's accesses to memory. It costs nothing, so it also serves to keep loads ahead of their use."""
    code.emit(f'llvm.call_intrinsic "llvm.nvvm.bar.warp.sync"({code.constant(_ALL_LANES, I32)}) : (i32) -> ()')


def _shuffle(mode: str, value: Value, lane: Value) -> Value:
    everyone, last_lane = lane.like(_ALL_LANES), lane.like(WARP - 1)
    return value.code.intrinsic(f"nvvm.shfl.sync.{mode}.{value.type}", value.type, everyone, value, lane, last_lane)


def from_lane(value: Value, lane: Value) -> Value:
    return _shuffle("idx", value, lane)


def across_lanes(op: str, value: Value, distances: Sequence[int] = (16, 8, 4, 2, 1)) -> Value:
    """Reduce a float with an arith op, among lanes whose numbers differ in the given bits. Each gets the result."""
    for distance in distances:
        value = value.apply(f"arith.{op}", _shuffle("bfly", value, value.code.constant(distance, I32)))
    return value


def warp_extreme(op: Literal["min", "max"], value: Value) -> Value:
    """The smallest or the largest of a signed integer in the whole warp."""
    return value.code.intrinsic(f"nvvm.redux.sync.{op}", I32, value, value.like(_ALL_LANES))


def transpose(pairs: Value) -> Value:
    """Transpose an 8 x 8 matrix, of which lane 4r + c holds columns 2c and 2c + 1 of row r."""
    return _asm(pairs.code, "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", [I32], [pairs])[0]


def mma(left: Sequence[Value], right: Sequence[Value], sums: Sequence[Value], element: Type = F16) -> list[Value]:
    """`mma.m16n8k16`: a warp adds the product of a 16 x 16 and a 16 x 8 matrix of `element` to 16 x 8 f32.

    Lane 4g + t holds these (row, column). An operand's is a pair, with its neighbour along the inner dimension.

    left: (g, 2t), (g + 8, 2t), (g, 2t + 8), (g + 8, 2t + 8)
    right: (2t, g), (2t + 8, g)
    sums: (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)
    """
    code = sums[0].code
    pairs = [word if element == BF16 else _bitcast(word, _PAIR) for word in (*left, *right)]
    operands = [*pairs, *sums]
    name = f"llvm.nvvm.mma.m16n8k16.row.col.{'bf16' if element == BF16 else 'f32.f32'}"
    types = ", ".join(str(each.type) for each in operands)
    call = f'llvm.call_intrinsic "{name}"({", ".join(map(str, operands))}) : ({types}) -> {_struct([F32] * 4)}'
    return _fields(code, code.define(call), [F32] * 4)


def _bitcast(value: Value, type: Type) -> Value:
    return value.code.value(f"llvm.bitcast {value} : {value.type} to {type}", type)


def _word(like: Value, value: Operand) -> Value:
    """An unsigned literal as an i32."""
    return like.like(value - 2**32 if isinstance(value, int) and value >= 2**31 else value)


def pick_bytes(first: Operand, second: Operand, selector: Operand) -> Value:
    """`prmt`: each of the selector's four low nibbles names a byte: 0 to 3 of `first`, or 4 to 7 of `second`."""
    like = next(each for each in (first, second, selector) if isinstance(each, Value))
    return like.code.intrinsic("nvvm.prmt", I32, *(_word(like, each) for each in (first, second, selector)))


def mask_and_set(word: Value, mask: int, bits: int) -> Value:
    """`word & mask | bits`, which compilers make two instructions of."""
    return _asm(word.code, f"lop3.b32 $0, $1, {mask}, {bits}, 0xea;", [I32], [word], is_ordered=False)[0]


def subtract_pairs(first: Value, second: Operand) -> Value:
    return _bitcast(_bitcast(first, _PAIR) - _bitcast(_word(first, second), _PAIR), I32)


def multiply_pairs(first: Value, second: Value) -> Value:
    return _bitcast(_bitcast(first, _PAIR) * _bitcast(second, _PAIR), I32)


def pack_pair(first: Value, second: Value, element: Type = F16) -> Value:
    return _asm(first.code, f"cvt.rn.{element}x2.f32 $0, $1, $2;", [I32], [second, first], is_ordered=False)[0]


def unpack_pair(word: Value) -> list[Value]:
    """Two f16 as f32."""
    return _bitcast(word, _PAIR).to(F32).scalars()


def exp2(power: Value) -> Value:
    return _asm(power.code, "ex2.approx.ftz.f32 $0, $1;", [F32], [power], is_ordered=False)[0]


def exp(power: Value) -> Value:
    return exp2(power * LOG2_E)


def divide(dividend: Value, divisor: Value) -> Value:
    """Within two units of the last place, and without exact division's branch. A huge divisor gives 0."""
    return _asm(dividend.code, "div.approx.f32 $0, $1, $2;", [F32], [dividend, divisor], is_ordered=False)[0]


def log2(number: Value) -> Value:
    return _asm(number.code, "lg2.approx.f32 $0, $1;", [F32], [number], is_ordered=False)[0]
