"""Activations and the soft cap, on any target. Each takes the target's exponential function and division."""

import math
from collections.abc import Callable

from qcompile.compiler.mlir.builder import Value

Exp = Callable[[Value], Value]
Divide = Callable[[Value, Value], Value]

# erfc(z) = polynomial(1 / (1 + p z)) exp(-z^2), within 1.5e-7 (Abramowitz and Stegun, 7.1.26).
_ERFC_P, _ERFC_TERMS = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)


def plain_exp(power: Value) -> Value:
    return power.apply("math.exp")


def activate(function: str, x: Value, exp: Exp = plain_exp, divide: Divide = Value.__truediv__) -> Value:
    """silu, gelu, gelu_tanh or relu. Each keeps a NaN."""
    if function == "relu":
        return (x < 0.0).select(x.like(0.0), x)
    if function == "gelu":
        inverse = divide(x.like(1.0), x.apply("math.absf").fma(_ERFC_P / math.sqrt(2), 1.0))
        tail = x.like(_ERFC_TERMS[0] / 2)
        for term in _ERFC_TERMS[1:]:
            tail = tail.fma(inverse, term / 2)
        tail *= exp(x * x * -0.5)
        return x * (x < 0.0).select(tail, x.like(1.0) - tail)
    factor = -2 * math.sqrt(2 / math.pi)
    return divide(x, exp(x * (x * x).fma(factor * 0.044715, factor) if function == "gelu_tanh" else -x) + 1.0)


def soft_capped(x: Value, cap: float, exp: Exp = plain_exp, divide: Divide = Value.__truediv__) -> Value:
    """cap * tanh(x / cap), or x if the cap is 0."""
    return x.like(cap) - divide(x.like(2 * cap), exp(x * (2 / cap)) + 1.0) if cap else x
