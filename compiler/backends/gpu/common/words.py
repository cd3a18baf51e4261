"""Arithmetic on the bits of 32-bit words. `compiler/weights/numbers.py` packs numbers into them and unpacks them."""

from qcompile.compiler.mlir.builder import F16, F32, I32, Value

_MANTISSA_BITS = 23
_EXPONENT_BIAS = 127


def as_halves(word: Value) -> Value:
    """Return the word as a vector of two f16."""
    return word.broadcast(1).bitcast(F16)


def as_word(halves: Value) -> Value:
    """Return a vector of two f16 as one word."""
    return halves.bitcast(I32).lane(0)


def power_of_two_below(largest: Value, bits: int) -> tuple[Value, Value]:
    """Return the power of two that brings `largest` just under `2**bits`, and its inverse. `bits` is at least 2."""
    exponent = largest.max(2.0**-100).bitcast(I32) >> _MANTISSA_BITS
    inverse_exponent = exponent - (bits - 1)
    power_exponent = exponent.like(2 * _EXPONENT_BIAS) - inverse_exponent
    power = (power_exponent << _MANTISSA_BITS).bitcast(F32)
    inverse = (inverse_exponent << _MANTISSA_BITS).bitcast(F32)
    return power, inverse
