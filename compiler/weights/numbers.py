"""The number types that weights, scales and the KV cache are stored in, each with one codec.

A codec converts between its type and f32, both in NumPy and in the code that a kernel emits. The emitted
conversions work on scalars or vectors, and reference bodies and tuned kernels share them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from qcompile.compiler.mlir.builder import BF16, F16, F32, I8, I16, I32, Type, Value
from qcompile.runtime.artifact.formats import Precision, ScaleType
from qcompile.runtime.artifact.paging import CacheFormat, CacheShape

Floats = NDArray[np.float32]
Stored = NDArray[np.generic]
"""An array in whatever type its numbers are stored in."""
SplitHalves = Callable[[Value], list[Value]]
"""A GPU's way to turn a word of two f16 into two f32."""
JoinHalves = Callable[[Value, Value], Value]
"""A GPU's way to round two f32 into a word of two f16."""

ROUNDING_OFFSET = 1.5 * 2**23
"""Adding this to a small float rounds it to the nearest integer, and leaves that in the low bits."""
SIGNS_OF_BYTES = 0x80808080 - 2**32
"""The sign bit of each byte of a word, as an i32."""
LARGEST_FP8 = 448.0

_SMALLEST_NORMAL_FP8 = 2.0**-6
_SMALLEST_SCALE = 1e-30
_F32_EXPONENT = 0x7F800000


class NumberCodec(ABC):
    """Reads numbers of one type. In a 32-bit word, the first number lies in the lowest bits."""

    element: Type
    """The MLIR type that holds a stored number."""
    dtype: np.dtype[np.generic]
    """The NumPy type that holds every value exactly."""
    unit = 1.0
    """Emitted code handles a number as its value divided by this, so a scale must make up for it."""
    f16_shift: int | None = None
    """The left shift that turns a number's bits into an f16 of the same value, if there is one."""

    @property
    def bits(self) -> int:
        return self.element.bits

    def from_numpy(self, values: Floats) -> Stored:
        """Return the values as they are stored. One that is too large for a float type becomes an infinity."""
        with np.errstate(over="ignore"):  # The caller looks for infinities, and knows the tensor's name.
            return values.astype(self.dtype)

    def to_numpy(self, stored: Stored) -> Floats:
        """Return the values that an array's bytes hold."""
        return stored.view(self.dtype).astype(np.float32)

    def round_scales(self, exact: Floats) -> Floats:
        """Round scales up to positive values of this type. Rounding down would clip, badly so among subnormals."""
        nearest = self.from_numpy(exact)
        with np.errstate(all="ignore"):
            above = np.nextafter(nearest, np.array(np.inf, self.dtype))
            subnormal = np.nextafter(np.array(0, self.dtype), np.array(1, self.dtype))
        smallest = max(float(subnormal), _SMALLEST_SCALE)
        rounded = np.where(self.to_numpy(nearest) < exact, above, nearest)
        return self.to_numpy(rounded).clip(min=np.float32(smallest))

    def round_table_scales(self, exact: Floats) -> Floats:
        """Round the scales of a table of values, whose steps at its ends are so wide that a little clipping is none."""
        return self.round_scales(exact)

    def decode(self, stored: Value) -> Value:
        """Emit the conversion from `element` to f32, in `unit`s."""
        return stored.to(F32)

    def decode_bits(self, bits: Value) -> Value:
        """Emit the same conversion from integers of the type's width."""
        return self.decode(bits.bitcast(self.element) if self.element.is_float else bits)

    @abstractmethod
    def unpack_word(self, word: Value, split_halves: SplitHalves) -> list[Value]:
        """Emit a GPU's conversion of all the numbers in a word to f32, in `unit`s."""

    def unpack_words(self, words: Sequence[Value], split_halves: SplitHalves) -> list[Value]:
        """Emit `unpack_word` for each word, and return all the numbers in order."""
        return [number for word in words for number in self.unpack_word(word, split_halves)]


class CacheCodec(NumberCodec):
    """A number type that a kernel can also write, so that a KV cache can hold it.

    In a quantized cache, a kernel divides a key or a value by `scale_for` its largest magnitude before it encodes
    it, and multiplies by that scale after it decodes. Its `element` must be `I8`, since the scales lie in the same
    tensor as bytes.
    """

    largest: float
    """The value that a quantized cache stores a key's or a value's largest magnitude as."""

    def scale_for(self, magnitude: Value) -> Value:
        """Emit the scale to store for a key or a value with that largest magnitude."""
        return magnitude.max(_SMALLEST_SCALE) * (self.unit / self.largest)

    def encode(self, number: Value) -> Value:
        """Emit the rounding from f32, in `unit`s, to `element`."""
        return number.to(self.element)

    @abstractmethod
    def pack_word(self, numbers: Sequence[Value], join_halves: JoinHalves) -> Value:
        """Emit a GPU's rounding of as many f32, in `unit`s, as fill a word."""


class Float32Codec(CacheCodec):
    element = F32
    dtype = np.dtype(np.float32)

    def unpack_word(self, word: Value, split_halves: SplitHalves) -> list[Value]:
        return [word.bitcast(F32)]

    def pack_word(self, numbers: Sequence[Value], join_halves: JoinHalves) -> Value:
        return numbers[0].bitcast(I32)


class Float16Codec(CacheCodec):
    element = F16
    dtype = np.dtype(np.float16)
    f16_shift = 0

    def unpack_word(self, word: Value, split_halves: SplitHalves) -> list[Value]:
        return split_halves(word)

    def pack_word(self, numbers: Sequence[Value], join_halves: JoinHalves) -> Value:
        return join_halves(numbers[0], numbers[1])


class BFloat16Codec(NumberCodec):
    element = BF16
    dtype = np.dtype(ml_dtypes.bfloat16)

    def unpack_word(self, word: Value, split_halves: SplitHalves) -> list[Value]:
        return [(word << 16).bitcast(F32), (word & -0x10000).bitcast(F32)]


class E5M3Codec(NumberCodec):
    """A scale in one byte: an f16 without its sign and its last seven bits."""

    element = I8
    dtype = np.dtype(np.float16)
    f16_shift: int = 7

    def from_numpy(self, values: Floats) -> Stored:
        half_bits = super().from_numpy(values).view(np.uint16)
        return (half_bits >> self.f16_shift).astype(np.uint8)

    def to_numpy(self, stored: Stored) -> Floats:
        half_bits = stored.view(np.uint8).astype(np.uint16) << self.f16_shift
        return super().to_numpy(half_bits)

    def round_scales(self, exact: Floats) -> Floats:
        return self._rounded(FLOAT16.round_scales(exact), offset=(1 << self.f16_shift) - 1)

    def round_table_scales(self, exact: Floats) -> Floats:
        return self._rounded(exact, offset=1 << (self.f16_shift - 1))

    def _rounded(self, exact: Floats, offset: int) -> Floats:
        """Add `offset` to the bits of each scale as an f16, and drop those that this type lacks."""
        step = 1 << self.f16_shift
        half_bits = super().from_numpy(exact).view(np.int16)
        rounded = (half_bits + offset) & -step
        return super().to_numpy(rounded.clip(min=step))

    def decode(self, stored: Value) -> Value:
        half_bits = (stored.to(I16) & 0xFF) << self.f16_shift
        return half_bits.bitcast(F16).to(F32)

    def unpack_word(self, word: Value, split_halves: SplitHalves) -> list[Value]:
        even, odd = ((side & 0x00FF00FF) << self.f16_shift for side in (word, word >> 8))
        return _in_byte_order(split_halves(even), split_halves(odd))


class E4M3Codec(CacheCodec):
    """fp8. Kernels move its bits into an f16, which keeps the subnormals that f32 arithmetic would flush."""

    element = I8
    dtype = np.dtype(ml_dtypes.float8_e4m3fn)
    unit = 256.0
    largest = LARGEST_FP8

    def decode(self, stored: Value) -> Value:
        # The shift spreads the sign. The widening cannot be left to: straight after a bitcast, IREE fills with zeros.
        shifted = (stored.to(I16) << 8).apply("arith.shrsi", 1)
        return (shifted & ~0x407F).bitcast(F16).to(F32)

    def encode(self, number: Value) -> Value:
        half_bits = self._rounded(number).to(F16).bitcast(I16)
        return self._byte_of_half(half_bits).to(I8)

    def unpack_word(self, word: Value, split_halves: SplitHalves) -> list[Value]:
        even, odd = (((side & 0x00800080) << 8) | ((side & 0x007F007F) << 7) for side in (word, word >> 8))
        return _in_byte_order(split_halves(even), split_halves(odd))

    def pack_word(self, numbers: Sequence[Value], join_halves: JoinHalves) -> Value:
        codes = []
        for number in numbers:
            rounded = self._rounded(number)
            codes.append(self._byte_of_half(join_halves(rounded, rounded)))
        return join_bytes(codes)

    def _rounded(self, number: Value) -> Value:
        return round_to_fp8(number * self.unit) * (1 / self.unit)

    @staticmethod
    def _byte_of_half(half_bits: Value) -> Value:
        return ((half_bits >> 7) & 0x7F) | ((half_bits >> 8) & 0x80)


class Int8Codec(CacheCodec):
    element = I8
    dtype = np.dtype(np.int8)
    largest = 127

    def from_numpy(self, values: Floats) -> Stored:
        return super().from_numpy(np.rint(values))

    def encode(self, number: Value) -> Value:
        return (number + ROUNDING_OFFSET).bitcast(I32).to(I8)

    def unpack_word(self, word: Value, split_halves: SplitHalves) -> list[Value]:
        return unpack_unsigned(word ^ SIGNS_OF_BYTES, bits=8, minus=128)

    def pack_word(self, numbers: Sequence[Value], join_halves: JoinHalves) -> Value:
        return join_bytes([(number + ROUNDING_OFFSET).bitcast(I32) & 0xFF for number in numbers])


FLOAT32 = Float32Codec()
FLOAT16 = Float16Codec()
BFLOAT16 = BFloat16Codec()
E4M3 = E4M3Codec()
INT8 = Int8Codec()

FLOAT_CODECS: dict[Precision, NumberCodec] = {"fp16": FLOAT16, "bf16": BFLOAT16, "fp32": FLOAT32}
SCALE_CODECS: dict[ScaleType, NumberCodec] = {"fp16": FLOAT16, "bf16": BFLOAT16, "fp32": FLOAT32, "e5m3": E5M3Codec()}
CACHE_CODECS: dict[CacheFormat, CacheCodec] = {"fp16": FLOAT16, "int8": INT8, "fp8": E4M3, "fp32": FLOAT32}


def round_to_fp8(value: Value) -> Value:
    """Emit the rounding to the nearest e4m3, ties to even, as an f32. It saturates, and keeps a NaN."""
    value = (value > LARGEST_FP8).select(value.like(LARGEST_FP8), value)
    value = (value < -LARGEST_FP8).select(value.like(-LARGEST_FP8), value)
    power = (value.bitcast(I32) & _F32_EXPONENT).bitcast(F32).max(_SMALLEST_NORMAL_FP8)
    offset = power * (ROUNDING_OFFSET / 8)
    # A Vulkan driver would simplify `value + offset - offset`, so the steps are counted in the sum's bits.
    steps = ((value + offset).bitcast(I32) - offset.bitcast(I32)).to(F32)
    return steps.fma(power * (1 / 8), value * 0.0)


def unpack_unsigned(word: Value, bits: int, minus: int = 0) -> list[Value]:
    """Emit the conversion of a word's unsigned fields to f32, and subtract `minus` from each.

    A field becomes the low bits of a float's mantissa, since a GPU converts integers slowly.
    """
    mask = (1 << bits) - 1
    numbers = []
    for half in (word, word >> 16):
        for shift in range(0, 16, bits):
            exponent = 23 - shift
            float_bits = (half & (mask << shift)) | ((127 + exponent) << 23)
            numbers.append(float_bits.bitcast(F32) - float(2**exponent + minus))
    return numbers


def join_bytes(codes: Sequence[Value]) -> Value:
    """Emit the word that holds four bytes, each given in the low bits of an i32."""
    word = codes[0] << 0
    for index, code in enumerate(codes[1:], 1):
        word |= code << (8 * index)
    return word


def _in_byte_order(even: list[Value], odd: list[Value]) -> list[Value]:
    return [even[0], odd[0], even[1], odd[1]]


def cache_element(cache: CacheShape) -> Type:
    """Return the element of a KV cache's tensor."""
    return CACHE_CODECS[cache.format].element
