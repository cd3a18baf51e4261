"""Conversions of the small number formats, on scalars or vectors. Reference bodies and tuned kernels share them."""

from qcompile.compiler.mlir.builder import F16, F32, I8, I16, I32, Type, Value
from qcompile.compiler.weights.layout import E5M3_SHIFT, FLOAT_ELEMENTS, LARGEST_FP8
from qcompile.runtime.artifact.formats import ScaleType
from qcompile.runtime.artifact.paging import CacheShape

ROUNDING_OFFSET = 1.5 * 2**23
"""Adding this to a small float rounds it to the nearest integer, and leaves that in the low bits."""

FP8_UNIT = 256.0
"""An e4m3's bits, moved into an f16, stand for its value divided by this."""

_SMALLEST_NORMAL_FP8 = 2.0**-6
_F32_EXPONENT = 0x7F800000


def decode_scale(bits: Value, type: ScaleType) -> Value:
    """From integers of the type's width."""
    if type == "e5m3":
        return ((bits.to(I16) & 0xFF) << E5M3_SHIFT).bitcast(F16).to(F32)
    return bits.bitcast(FLOAT_ELEMENTS[type]).to(F32)


def decode_fp8(codes: Value) -> Value:
    """Bytes as floats, in `FP8_UNIT`s. Going through f16 keeps subnormals, which f32 arithmetic would flush."""
    # The shift spreads the sign. The widening cannot be left to: straight after a bitcast, IREE fills with zeros.
    return ((codes.to(I16) << 8).apply("arith.shrsi", 1) & ~0x407F).bitcast(F16).to(F32)


def round_to_fp8(value: Value) -> Value:
    """The nearest e4m3, ties to even, as an f32. It saturates, and keeps a NaN."""
    value = (value > LARGEST_FP8).select(value.like(LARGEST_FP8), value)
    value = (value < -LARGEST_FP8).select(value.like(-LARGEST_FP8), value)
    power = (value.bitcast(I32) & _F32_EXPONENT).bitcast(F32).max(_SMALLEST_NORMAL_FP8)
    offset = power * (ROUNDING_OFFSET / 8)
    # A Vulkan driver would simplify `value + offset - offset`, so the steps are counted in the sum's bits.
    steps = ((value + offset).bitcast(I32) - offset.bitcast(I32)).to(F32)
    return steps.fma(power * (1 / 8), value * 0.0)


def cache_element(cache: CacheShape) -> Type:
    return I8 if cache.is_quantized else FLOAT_ELEMENTS[cache.format]


def cache_step(largest: Value, cache: CacheShape) -> Value:
    """The scale to store for a key or a value whose largest magnitude is given."""
    return largest.max(1e-30) * (1 / 127 if cache.format == "int8" else FP8_UNIT / LARGEST_FP8)


def encode_cached(value: Value, step: Value, cache: CacheShape) -> Value:
    steps = value / step
    if cache.format == "int8":
        return (steps + ROUNDING_OFFSET).bitcast(I32).to(I8)
    half = (round_to_fp8(steps * FP8_UNIT) * (1 / FP8_UNIT)).to(F16).bitcast(I16)
    return (((half >> 7) & 0x7F) | ((half >> 8) & 0x80)).to(I8)


def decode_cached(stored: Value, cache: CacheShape) -> Value:
    """As f32. In a quantized cache it is still to be multiplied by its position's scale."""
    return decode_fp8(stored) if cache.format == "fp8" else stored.to(F32)
