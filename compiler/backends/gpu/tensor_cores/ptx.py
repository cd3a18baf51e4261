"""The PTX instructions that MLIR's own ops do not reach.

A *word* is an i32 register. It often holds a *pair* of 16-bit floats, the first in its low half.
"""

import math
from collections.abc import Sequence
from typing import Literal

from qcompile.compiler.backends.gpu.common.kernel import FlatArray
from qcompile.compiler.mlir.builder import (
    BF16,
    F16,
    F32,
    I1,
    I32,
    I64,
    INDEX,
    Code,
    Operand,
    Type,
    Value,
    comma_separated,
)

WARP = 32
WORD_BYTES = 4
MMA_SUMS = 4
"""The f32 accumulators that a lane holds for one `mma`."""
LOG2_E = math.log2(math.e)

_ALL_LANES = -1
_CONSTRAINTS = {I1: "b", I32: "r", I64: "l", F32: "f"}
_PAIR = F16 * 2
_AND_THEN_OR = "0xea"
"""The truth table with which `lop3` computes `a & b | c`."""

Loading = Literal["in place", "from other blocks"]
"""How a load is made. Neither uses the read-only path, whose loads ptxas moves down to their first use.

in place: the load stays between the barriers, or the `sync_warp`s, that it was written between.
from other blocks: the same, but past L1, which does not see what other blocks write.
"""
_CACHE_OPERATORS: dict[Loading, str] = {"in place": "", "from other blocks": ".cg"}


def _struct(types: Sequence[Type]) -> str:
    return f"!llvm.struct<({comma_separated(types)})>"


def _fields(code: Code, struct: str, types: Sequence[Type]) -> list[Value]:
    """Extract every field of an LLVM struct."""
    fields = []
    for position, type in enumerate(types):
        fields.append(code.value(f"llvm.extractvalue {struct}[{position}] : {_struct(types)}", type))
    return fields


def _asm(
    code: Code,
    text: str,
    results: Sequence[Type] = (),
    operands: Sequence[Value] = (),
    *,
    is_ordered: bool = True,
    initial: Sequence[Value] = (),
) -> list[Value]:
    """Emit inline assembly, in which `$n` counts the results and then the operands.

    LLVM leaves an ordered one where it stands. The results' registers start out with any `initial` values.
    """
    constraints = [f"={_CONSTRAINTS[type]}" for type in results]
    constraints += [_CONSTRAINTS[operand.type] for operand in operands]
    constraints += [str(result) for result in range(len(initial))]  # A number ties an operand to that result.
    if is_ordered:
        constraints.append("~{memory}")
    inputs = [*operands, *initial]
    types = comma_separated(value.type for value in inputs)
    effects = "has_side_effects" if is_ordered else ""
    constraint_list = ",".join(constraints)
    op = f'llvm.inline_asm {effects} "{text}", "{constraint_list}" {comma_separated(inputs)} : ({types}) -> '
    if not results:
        code.emit(op + "()")
        return []
    if len(results) == 1:
        return [code.value(op + str(results[0]), results[0])]
    return _fields(code, code.define(op + _struct(results)), results)


def _compute(text: str, result: Type, *operands: Value) -> Value:
    """Emit an instruction that only computes its one result, so that LLVM may move it or drop it."""
    return _asm(operands[0].code, text, [result], operands, is_ordered=False)[0]


def _registers(first: int, count: int) -> tuple[str, str]:
    """Return an instruction's vector suffix and its list of registers, such as ".v2" and "{$1, $2}"."""
    names = comma_separated(f"${number}" for number in range(first, first + count))
    if count == 1:
        return "", names
    return f".v{count}", f"{{{names}}}"


def address_of(array: FlatArray) -> Value:
    """Return the address of an array's first byte: an i64 in device memory, or an i32 in shared memory."""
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
    offset = Value(code, f"{parts}#1", INDEX)
    return (base + offset * item_bytes).to(I64)


def advance(address: Value, count: Value, item_bytes: int = 1) -> Value:
    """Return the address in device memory that is `count` items further on."""
    return address + count.to(I64) * item_bytes


def words_in(size: int) -> int:
    """Return how many registers a load of `size` bytes fills."""
    return max(1, size // WORD_BYTES)


def _space(address: Value) -> str:
    """Return the state space that an address is in, which its width tells."""
    return "shared" if address.type == I32 else "global"


def _load_text(address: Value, size: int, offset: int, how: Loading) -> str:
    count = words_in(size)
    vector, registers = _registers(0, count)
    element = "b32" if size >= WORD_BYTES else f"u{8 * size}"
    return f"ld.{_space(address)}{_CACHE_OPERATORS[how]}{vector}.{element} {registers}, [${count}+{offset}];"


def load(address: Value, size: int, offset: int = 0, type: Type = I32, how: Loading = "in place") -> list[Value]:
    """Read 1 to 16 bytes of device or shared memory with one instruction. Less than a word is filled up with zeros."""
    text = _load_text(address, size, offset, how)
    return _asm(address.code, text, [type] * words_in(size), [address])


def reload(address: Value, size: int, offset: int, old: Sequence[Value], condition: Value) -> list[Value]:
    """Load as `load` does if the condition holds, and else keep the old words.

    The new words thus take the old ones' registers, where ptxas would load them early, into registers that it lacks.
    """
    text = f"@${len(old) + 1} {_load_text(address, size, offset, 'in place')}"
    return _asm(address.code, text, [I32] * len(old), [address, condition], initial=old)


def store(address: Value, values: Sequence[Value], condition: Value | None = None, offset: int = 0) -> None:
    """Write 1, 2 or 4 words to device or shared memory.

    A condition costs no branch, into which LLVM would move the arithmetic that gives the values.
    """
    vector, registers = _registers(1, len(values))
    operands = [address, *values]
    guard = ""
    if condition:
        guard = f"@${len(operands)} "
        operands.append(condition)
    text = f"{guard}st.{_space(address)}{vector}.b32 [$0+{offset}], {registers};"
    _asm(address.code, text, operands=operands)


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
    """Wait until at most `pending_groups` of this thread's latest groups of copies are unfinished."""
    _asm(code, f"cp.async.wait_group {pending_groups};")


def fence(code: Code) -> None:
    """Order this thread's accesses to device memory, as all other blocks see them."""
    _asm(code, "membar.gl;")


def count_arrival(address: Value, last: Value) -> Value:
    """Atomically add one to a counter, or set it back to zero if it has reached `last`. Return its old value."""
    return _asm(address.code, "atom.global.inc.u32 $0, [$1], $2;", [I32], [address, last])[0]


def sync_warp(code: Code) -> None:
    """Order a warp's accesses to memory. It costs nothing, so it also serves to keep loads ahead of their use."""
    code.emit(f'llvm.call_intrinsic "llvm.nvvm.bar.warp.sync"({code.constant(_ALL_LANES, I32)}) : (i32) -> ()')


def _shuffle(mode: str, value: Value, lane: Value) -> Value:
    everyone = lane.like(_ALL_LANES)
    last_lane = lane.like(WARP - 1)
    return value.code.intrinsic(f"nvvm.shfl.sync.{mode}.{value.type}", value.type, everyone, value, lane, last_lane)


def from_lane(value: Value, lane: Value) -> Value:
    """Return the `value` that another lane holds."""
    return _shuffle("idx", value, lane)


def warp_reduce(op: str, value: Value, distances: Sequence[int] = (16, 8, 4, 2, 1)) -> Value:
    """Reduce a float with an arith op, among lanes whose numbers differ in the given bits. Each gets the result."""
    for distance in distances:
        partner = _shuffle("bfly", value, value.code.constant(distance, I32))
        value = value.apply(f"arith.{op}", partner)
    return value


def warp_extreme(op: Literal["min", "max"], value: Value) -> Value:
    """Return the smallest or the largest of a signed integer in the whole warp."""
    return value.code.intrinsic(f"nvvm.redux.sync.{op}", I32, value, value.like(_ALL_LANES))


def transpose(pairs: Value) -> Value:
    """Transpose an 8 x 8 matrix, of which lane 4r + c holds columns 2c and 2c + 1 of row r."""
    return _asm(pairs.code, "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", [I32], [pairs])[0]


def mma(left: Sequence[Value], right: Sequence[Value], sums: Sequence[Value], element: Type = F16) -> list[Value]:
    """Emit `mma.m16n8k16`: a warp adds the product of a 16 x 16 and a 16 x 8 matrix of `element` to 16 x 8 f32.

    Lane 4g + t holds these (row, column). An operand's is a pair, with its neighbour along the inner dimension.

    left: (g, 2t), (g + 8, 2t), (g, 2t + 8), (g + 8, 2t + 8)
    right: (2t, g), (2t + 8, g)
    sums: (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)
    """
    code = sums[0].code
    # LLVM's intrinsic for bf16 takes plain words, and that for f16 takes vectors.
    if element == BF16:
        variant = "bf16"
        pairs = [*left, *right]
    else:
        variant = "f32.f32"
        pairs = [_bitcast(word, _PAIR) for word in (*left, *right)]
    operands = [*pairs, *sums]
    name = f"llvm.nvvm.mma.m16n8k16.row.col.{variant}"
    types = comma_separated(operand.type for operand in operands)
    results = [F32] * MMA_SUMS
    call = f'llvm.call_intrinsic "{name}"({comma_separated(operands)}) : ({types}) -> {_struct(results)}'
    return _fields(code, code.define(call), results)


def _bitcast(value: Value, type: Type) -> Value:
    return value.code.value(f"llvm.bitcast {value} : {value.type} to {type}", type)


def _word(like: Value, value: Operand) -> Value:
    """Return an operand as an i32 in the same function as `like`. A literal may be unsigned."""
    if isinstance(value, int) and value >= 2**31:
        value -= 2**32
    return like.like(value)


def pick_bytes(first: Operand, second: Operand, selector: Operand) -> Value:
    """Emit `prmt`. Each of the selector's four low nibbles names a byte: 0 to 3 of `first`, or 4 to 7 of `second`."""
    operands = (first, second, selector)
    any_value = next(operand for operand in operands if isinstance(operand, Value))
    words = [_word(any_value, operand) for operand in operands]
    return any_value.code.intrinsic("nvvm.prmt", I32, *words)


def mask_and_set(word: Value, mask: int, bits: int) -> Value:
    """Return `word & mask | bits` by one instruction, where compilers would use two."""
    return _compute(f"lop3.b32 $0, $1, {mask}, {bits}, {_AND_THEN_OR};", I32, word)


def subtract_pairs(first: Value, second: Operand) -> Value:
    """Subtract two words as pairs of f16."""
    difference = _bitcast(first, _PAIR) - _bitcast(_word(first, second), _PAIR)
    return _bitcast(difference, I32)


def multiply_pairs(first: Value, second: Value) -> Value:
    """Multiply two words as pairs of f16."""
    product = _bitcast(first, _PAIR) * _bitcast(second, _PAIR)
    return _bitcast(product, I32)


def pack_pair(first: Value, second: Value, element: Type = F16) -> Value:
    """Round two f32 to a pair of `element`."""
    return _compute(f"cvt.rn.{element}x2.f32 $0, $1, $2;", I32, second, first)  # PTX names the high half first.


def unpack_pair(word: Value) -> list[Value]:
    """Convert a pair of f16 to two f32."""
    return _bitcast(word, _PAIR).to(F32).scalars()


def exp2(power: Value) -> Value:
    return _compute("ex2.approx.ftz.f32 $0, $1;", F32, power)


def exp(power: Value) -> Value:
    return exp2(power * LOG2_E)


def divide(dividend: Value, divisor: Value) -> Value:
    """Divide to within two units in the last place, without exact division's branch. A huge divisor gives 0."""
    return _compute("div.approx.f32 $0, $1, $2;", F32, dividend, divisor)


def log2(number: Value) -> Value:
    return _compute("lg2.approx.f32 $0, $1;", F32, number)
