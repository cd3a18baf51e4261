"""Activations and the soft cap, on any target. Each takes the target's exponential function and division."""

import math
from collections.abc import Callable

from qcompile.compiler.mlir.builder import Value

Exp = Callable[[Value], Value]
Divide = Callable[[Value, Value], Value]

# erfc(z) = polynomial(1 / (1 + p z)) exp(-z^2), within 1.5e-7 (Abramowitz and Stegun, 7.1.26).
_ERFC_P = 0.3275911
_ERFC_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)


def plain_exp(power: Value) -> Value:
    """Emit `math.exp`, which leaves the approximation to IREE."""
    return power.apply("math.exp")


def activate(function: str, x: Value, exp: Exp = plain_exp, divide: Divide = Value.__truediv__) -> Value:
    """Apply silu, gelu, gelu_tanh or relu to `x`. Each keeps a NaN."""
    if function == "relu":
        return (x < 0.0).select(x.like(0.0), x)
    if function == "gelu":
        return _gelu(x, exp, divide)

    # The other two are x * sigmoid(y), or x / (exp(-y) + 1).
    if function == "gelu_tanh":
        factor = -2 * math.sqrt(2 / math.pi)
        exponent = x * (x * x).fma(factor * 0.044715, factor)
    else:
        exponent = -x
    return divide(x, exp(exponent) + 1.0)


def _gelu(x: Value, exp: Exp, divide: Divide) -> Value:
    """Return x times the normal distribution's CDF, whose tail beyond |x| is erfc(|x| / sqrt(2)) / 2."""
    one = x.like(1.0)
    denominator = x.apply("math.absf").fma(_ERFC_P / math.sqrt(2), 1.0)
    inverse = divide(one, denominator)
    tail = x.like(_ERFC_TERMS[0] / 2)
    for term in _ERFC_TERMS[1:]:
        tail = tail.fma(inverse, term / 2)
    tail *= exp(x * x * -0.5)
    cdf = (x < 0.0).select(tail, x.like(1.0) - tail)
    return x * cdf


def soft_capped(x: Value, cap: float, exp: Exp = plain_exp, divide: Divide = Value.__truediv__) -> Value:
    """Return `cap * tanh(x / cap)`, or `x` if the cap is 0."""
    if not cap:
        return x
    # tanh(y) = 1 - 2 / (exp(2 y) + 1)
    return x.like(cap) - divide(x.like(2 * cap), exp(x * (2 / cap)) + 1.0)


def times(value: Value, factor: float) -> Value:
    """Multiply by a constant, and emit nothing if that is 1."""
    return value if factor == 1 else value * factor
