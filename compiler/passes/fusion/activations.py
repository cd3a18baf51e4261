"""Finds activation functions by their formulas, since each has many spellings."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import sympy
import torch
from sympy import Expr, Rational
from torch import Tensor
from torch.fx import Graph, Node

from qcompile.compiler.graph.nodes import TorchOp, argument, arguments, as_op, aten, map_inputs, replace_with_op, shape
from qcompile.compiler.ops.rows import Activation, GatedActivation

_LONGEST_FORMULA = 32
"""The most operations in a formula. An activation needs half as many, and a longer one takes long to expand."""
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


_FORMULAS: dict[TorchOp, Callable[..., Expr | None]] = {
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
    """The function's values at sample points. They show what algebra hides, such as the rounding in `x + 1e9 - 1e9`."""


def fuse_activation(graph: Graph) -> None:
    """0.5 * x * (1 + tanh(...)), or any other spelling of the same formula  ->  activation(x, "gelu_tanh")"""
    far = torch.logspace(1, 9, 33)
    samples = torch.cat([torch.arange(-200, 201) / 20, far, -far])
    chains: dict[Node, _Chain] = {}
    for node in list(graph.nodes):
        inputs = {
            source: chains.get(source) or _Chain(start=source, formula=_X, values=samples)
            for source in node.all_input_nodes
        }
        chain = _extended(node, inputs)
        if chain is None:
            continue
        chains[node] = chain
        function = _names().get(_normal_form(chain.formula))
        if function is None:
            continue
        expected = Activation(rows=samples, function=function).compute()
        if torch.allclose(chain.values, expected, rtol=1e-6, atol=2e-6):
            replace_with_op(node, Activation(rows=chain.start, function=function))


def _extended(node: Node, inputs: dict[Node, _Chain]) -> _Chain | None:
    """Return the chain that ends in `node`, if its inputs all follow from one tensor of its own shape."""
    target: TorchOp = node.target
    starts = {chain.start for chain in inputs.values()}
    if target not in _FORMULAS or len(starts) != 1:
        return None
    (start,) = starts
    if not shape(node) or shape(node) != shape(start):
        return None
    if any(isinstance(given, float) and not math.isfinite(given) for given in arguments(node).values()):
        return None

    def symbolic(given: object) -> object:
        if isinstance(given, Node):
            return inputs[given].formula
        return Rational(float(given)) if isinstance(given, int | float) else given

    symbolic_keywords = {name: symbolic(given) for name, given in node.kwargs.items()}
    formula = _FORMULAS[target](*map(symbolic, node.args), **symbolic_keywords)
    if formula is None:
        return None
    formula = sympy.expand(formula)
    if sympy.count_ops(formula) > _LONGEST_FORMULA:
        return None
    positional, keywords = map_inputs(node, lambda source: inputs[source].values)
    return _Chain(start=start, formula=formula, values=target(*positional, **keywords))


@cache
def _names() -> dict[Expr, str]:
    """Return the name of each activation function, by the normal form of its formula."""
    formulas = {"silu": _X * _sigmoid(_X), "gelu": _gelu(_X), "gelu_tanh": _gelu(_X, "tanh"), "relu": _relu(_X)}
    return {_normal_form(sympy.expand(formula)): name for name, formula in formulas.items()}


def _normal_form(expanded: Expr) -> Expr:
    """Round the constants of an expanded formula, so that spellings which differ only in their last digits agree."""
    return expanded.xreplace({number: Rational(str(number.evalf(_DIGITS))) for number in expanded.atoms(Rational)})


def fuse_gated_activation(graph: Graph) -> None:
    """activation(gate, "silu") * up  ->  gated_activation(gate, up, "silu")"""
    for node in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        left = argument(node, "self")
        right = argument(node, "other")
        if not shape(node) or not shape(left) == shape(right) == shape(node):
            continue
        for activated, up in (left, right), (right, left):
            if activation := as_op(activated, Activation):
                replace_with_op(node, GatedActivation(gate=activation.rows, up=up, function=activation.function))
                break
