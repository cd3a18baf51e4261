"""Finds activation functions by their formulas, since each has many spellings."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import sympy
import torch
from sympy import Expr, Rational
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from qcompile.compiler.graph.nodes import aten, replace, shape
from qcompile.compiler.ops import definitions as ops
from qcompile.compiler.ops.in_torch import ACTIVATIONS

_LONGEST_FORMULA = 32
"""In operations. An activation needs half as many, and a longer formula takes long to expand."""
_DIGITS = 7
"""Constants are compared to the precision of f32."""

_X = sympy.Symbol("x")
_exp, _tanh, _erf, _relu = sympy.symbols("exp tanh erf relu", cls=sympy.Function)


def _sigmoid(x: Expr) -> Expr:
    return 1 / (1 + _exp(-x))


def _gelu(x: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        return x / 2 * (1 + _tanh(Rational(math.sqrt(2 / math.pi)) * (x + Rational(0.044715) * x**3)))
    return x / 2 * (1 + _erf(x * Rational(math.sqrt(0.5))))


_FORMULAS: dict[Any, Callable[..., Expr | None]] = {
    aten.add.Tensor: lambda x, other, alpha=1: x + alpha * other,
    aten.sub.Tensor: lambda x, other, alpha=1: x - alpha * other,
    aten.rsub.Scalar: lambda x, other, alpha=1: other - alpha * x,
    aten.mul.Tensor: lambda x, other: x * other,
    aten.div.Tensor: lambda x, other: x / other,
    aten.neg.default: lambda x: -x,
    aten.reciprocal.default: lambda x: 1 / x,
    aten.square.default: lambda x: x**2,
    aten.pow.Tensor_Scalar: lambda x, exponent: x**exponent if exponent in (2, 3) else None,
    aten.exp.default: _exp,
    aten.tanh.default: _tanh,
    aten.erf.default: _erf,
    aten.sigmoid.default: _sigmoid,
    aten.silu.default: lambda x: x * _sigmoid(x),
    aten.gelu.default: _gelu,
    aten.relu.default: _relu,
    aten.clamp_min.default: lambda x, min: _relu(x) if min == 0 else None,
    aten.clamp.default: lambda x, min=None, max=None: _relu(x) if min == 0 and max is None else None,
    aten.threshold.default: lambda x, threshold, value: _relu(x) if threshold == value == 0 else None,
}
"""The ops that can be part of an activation. With some arguments they cannot, and then give None."""


@dataclass(frozen=True)
class _Chain:
    """A node as a function of an earlier one."""

    start: Node
    formula: Expr
    values: Tensor
    """At some sample points. They show what algebra hides, such as the rounding in `x + 1e9 - 1e9`."""


def fuse_activation(graph: Graph) -> None:
    """0.5 * x * (1 + tanh(...)), or any other spelling of the same formula  ->  activation(x, "gelu_tanh")"""
    far = torch.logspace(1, 9, 33)
    samples = torch.cat([torch.arange(-200, 201) / 20, far, -far])
    chains: dict[Node, _Chain] = {}
    for node in list(graph.nodes):
        inputs = {each: chains.get(each) or _Chain(each, _X, samples) for each in node.all_input_nodes}
        if not (chain := _extended(node, inputs)):
            continue
        chains[node] = chain
        name = _names().get(_normal_form(chain.formula))
        if name and torch.allclose(chain.values, ACTIVATIONS[name](samples), rtol=1e-6, atol=2e-6):
            replace(node, ops.activation, chain.start, name)


def _extended(node: Any, inputs: dict[Node, _Chain]) -> _Chain | None:
    """The chain that ends in `node`, if its inputs all follow from one tensor of its own shape."""
    starts = {chain.start for chain in inputs.values()}
    if node.target not in _FORMULAS or len(starts) != 1 or not shape(node) or shape(node) != shape(*starts):
        return None
    if any(isinstance(each, float) and not math.isfinite(each) for each in (*node.args, *node.kwargs.values())):
        return None

    def symbolic(argument: object) -> object:
        if isinstance(argument, Node):
            return inputs[argument].formula
        return Rational(float(argument)) if isinstance(argument, int | float) else argument

    keywords = {name: symbolic(each) for name, each in node.kwargs.items()}
    formula = _FORMULAS[node.target](*map(symbolic, node.args), **keywords)
    if formula is None or sympy.count_ops(formula := sympy.expand(formula)) > _LONGEST_FORMULA:
        return None
    arguments: Any = map_arg(node.args, lambda each: inputs[each].values)
    return _Chain(starts.pop(), formula, node.target(*arguments, **node.kwargs))


@cache
def _names() -> dict[Expr, str]:
    formulas = {"silu": _X * _sigmoid(_X), "gelu": _gelu(_X), "gelu_tanh": _gelu(_X, "tanh"), "relu": _relu(_X)}
    return {_normal_form(sympy.expand(formula)): name for name, formula in formulas.items()}


def _normal_form(expanded: Expr) -> Expr:
    return expanded.xreplace({number: Rational(str(number.evalf(_DIGITS))) for number in expanded.atoms(Rational)})


def fuse_gated_activation(graph: Graph) -> None:
    """activation(gate, "silu") * up  ->  gated_activation(gate, up, "silu")"""
    for node in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        if not shape(node) or any(shape(factor) != shape(node) for factor in node.args):
            continue
        for activated, up in (node.args, node.args[::-1]):
            if activated.target == ops.activation:
                replace(node, ops.gated_activation, activated.args[0], up, activated.args[1])
                break
