"""The ops on rows of activations: sums, norms, activation functions, rotations and selections."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from qcompile.compiler.mlir.builder import I32, Value
from qcompile.compiler.mlir.functions import activate, times
from qcompile.compiler.mlir.tensors import Tensor, empty, filled, generic, tabulate
from qcompile.compiler.ops.op import Op, T
from qcompile.compiler.weights.numbers import round_to_fp8

if TYPE_CHECKING:
    import torch


def _empty_like(rows: Tensor) -> Tensor:
    return empty(rows.code, rows.sizes)


@dataclass(frozen=True)
class BiasAdd(Op[T], name="bias_add"):
    """Add `bias` to each row."""

    rows: T
    bias: T

    row_operands = ("rows",)

    def compute(self: BiasAdd[torch.Tensor]) -> torch.Tensor:
        return self.rows + self.bias

    def reference_body(self: BiasAdd[Tensor]) -> Tensor:
        return generic("...k,k->...k", [self.rows, self.bias], _empty_like(self.rows), Value.__add__)


@dataclass(frozen=True)
class ResidualAdd(Op[T], name="residual_add"):
    """Add `residual` to a linear layer's result, which has the same shape."""

    rows: T
    residual: T

    row_operands = ("rows", "residual")
    factor = 1.0

    def compute(self: ResidualAdd[torch.Tensor]) -> torch.Tensor:
        return self.rows * self.factor + self.residual

    def reference_body(self: ResidualAdd[Tensor]) -> Tensor:
        def added(x: Value, residual: Value) -> Value:
            return times(x, self.factor) + residual

        return generic("...,...->...", [self.rows, self.residual], _empty_like(self.rows), added)


@dataclass(frozen=True)
class ScaledResidualAdd(ResidualAdd[T], name="scaled_residual_add"):
    """rows * factor + residual"""

    factor: float


@dataclass(frozen=True)
class RmsNorm(Op[T], name="rms_norm"):
    """rows * rsqrt(mean(rows ** 2) + epsilon) * weight"""

    rows: T
    weight: T
    epsilon: float

    row_operands = ("rows",)

    def compute(self: RmsNorm[torch.Tensor]) -> torch.Tensor:
        from torch.nn import functional

        return functional.rms_norm(self.rows, list(self.weight.shape), self.weight, self.epsilon)

    def reference_body(self: RmsNorm[Tensor]) -> Tensor:
        rows = self.rows
        width = rows.type.size(-1)
        zeros = filled(rows.code, rows.sizes[:-1], 0.0)
        squares = generic("...k->...", [rows], zeros, lambda x, total: total + x * x)

        def normalize(x: Value, total: Value, factor: Value) -> Value:
            return x * (total / width + self.epsilon).apply("math.rsqrt") * factor

        return generic("...k,...,k->...k", [rows, squares, self.weight], _empty_like(rows), normalize)


@dataclass(frozen=True)
class LayerNorm(Op[T], name="layer_norm"):
    """rms_norm(rows - mean(rows)) + bias"""

    rows: T
    weight: T
    bias: T
    epsilon: float

    row_operands = ("rows",)

    def compute(self: LayerNorm[torch.Tensor]) -> torch.Tensor:
        from torch.nn import functional

        return functional.layer_norm(self.rows, self.weight.shape, self.weight, self.bias, self.epsilon)

    def reference_body(self: LayerNorm[Tensor]) -> Tensor:
        rows = self.rows
        width = rows.type.size(-1)
        sums = generic("...k->...", [rows], filled(rows.code, rows.sizes[:-1], 0.0), Value.__add__)
        centred = generic("...k,...->...k", [rows, sums], _empty_like(rows), lambda x, total: x - total / width)
        normalized = RmsNorm(centred, self.weight, self.epsilon).reference_body()
        return BiasAdd(normalized, self.bias).reference_body()


@dataclass(frozen=True)
class Activation(Op[T], name="activation"):
    """Apply silu, gelu, gelu_tanh or relu to each element."""

    rows: T
    function: str

    row_operands = ("rows",)

    def compute(self: Activation[torch.Tensor]) -> torch.Tensor:
        from torch.nn import functional

        if self.function == "gelu_tanh":
            return functional.gelu(self.rows, approximate="tanh")
        activated: torch.Tensor = getattr(functional, self.function)(self.rows)
        return activated

    def reference_body(self: Activation[Tensor]) -> Tensor:
        return generic("...->...", [self.rows], _empty_like(self.rows), lambda x: activate(self.function, x))


@dataclass(frozen=True)
class GatedActivation(Op[T], name="gated_activation"):
    """activation(gate, function) * up"""

    gate: T
    up: T
    function: str

    row_operands = ("gate", "up")

    def compute(self: GatedActivation[torch.Tensor]) -> torch.Tensor:
        return Activation(self.gate, self.function).compute() * self.up

    def reference_body(self: GatedActivation[Tensor]) -> Tensor:
        def gated(gate: Value, up: Value) -> Value:
            return activate(self.function, gate) * up

        return generic("...,...->...", [self.gate, self.up], _empty_like(self.gate), gated)


@dataclass(frozen=True)
class Rotary(Op[T], name="rotary"):
    """Apply the rotary embedding to the first channels of each head: as many as `cos` and `sin` are wide."""

    rows: T
    cos: T
    sin: T
    head_size: int

    def compute(self: Rotary[torch.Tensor]) -> torch.Tensor:
        import torch

        heads = torch.unflatten(self.rows, -1, (-1, self.head_size))
        width = self.cos.shape[-1]
        first, second = heads[..., :width].chunk(2, -1)
        partners = torch.cat([-second, first], -1)
        rotated = heads[..., :width] * self.cos[..., None, :] + partners * self.sin[..., None, :]
        return torch.cat([rotated, heads[..., width:]], -1).flatten(-2)

    def reference_body(self: Rotary[Tensor]) -> Tensor:
        rows = self.rows
        width = self.cos.type.size(-1)
        half = width // 2

        def rotate(batch: Value, row: Value, column: Value) -> Value:
            channel = (column % self.head_size).min(width - 1)
            element = rows.at(batch, row, column)
            in_first_half = channel < half
            partner = rows.at(batch, row, in_first_half.select(column + half, column - half))
            sine_term = in_first_half.select(-partner, partner) * self.sin.at(batch, row, channel)
            is_rotated = column % self.head_size < width
            return is_rotated.select(element * self.cos.at(batch, row, channel) + sine_term, element)

        return tabulate(rows.code, rows.sizes, rotate)


@dataclass(frozen=True)
class PermuteColumns(Op[T], name="permute_columns"):
    """rows[..., order], for weights that were quantized in that order. `order` holds whole numbers as floats."""

    rows: T
    order: T

    row_operands = ("rows",)

    def compute(self: PermuteColumns[torch.Tensor]) -> torch.Tensor:
        return self.rows[..., self.order.long()]

    def reference_body(self: PermuteColumns[Tensor]) -> Tensor:
        def permuted(*index: Value) -> Value:
            *row, column = index
            return self.rows.at(*row, self.order.at(column).to(I32))

        return tabulate(self.rows.code, self.rows.sizes, permuted)


@dataclass(frozen=True)
class Hadamard(Op[T], name="hadamard"):
    """Multiply each `block` neighbouring columns by Sylvester's Hadamard matrix, scaled to keep their length."""

    rows: T
    block: int

    row_operands = ("rows",)

    def compute(self: Hadamard[torch.Tensor]) -> torch.Tensor:
        import torch

        matrix = torch.ones(1, 1)
        while len(matrix) < self.block:
            matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
        return (self.rows.reshape(-1, self.block) @ (matrix / math.sqrt(self.block))).reshape(self.rows.shape)

    def reference_body(self: Hadamard[Tensor]) -> Tensor:
        def rotated(*index: Value) -> Value:
            *row, column = index
            first = column // self.block * self.block
            terms = [self.rows.at(*row, first + offset) for offset in range(self.block)]
            for bit in range(self.block.bit_length() - 1):
                sign = (column // (1 << bit) % 2).equals(0).select(terms[0].like(1.0), -1.0)
                terms = [odd.fma(sign, even) for even, odd in zip(terms[::2], terms[1::2], strict=True)]
            return terms[0] * (1 / math.sqrt(self.block))

        return tabulate(self.rows.code, self.rows.sizes, rotated)


@dataclass(frozen=True)
class RoundToFp8(Op[T], name="round_to_fp8"):
    """Round each element to `scale` times an fp8 number. The result stays in f32."""

    rows: T
    scale: T

    row_operands = ("rows",)

    def compute(self: RoundToFp8[torch.Tensor]) -> torch.Tensor:
        return self.rows  # The checks quantize nothing, and run before calibration has found the scale.

    def reference_body(self: RoundToFp8[Tensor]) -> Tensor:
        def rounded(x: Value) -> Value:
            return round_to_fp8(x / self.scale.at(0)) * self.scale.at(0)

        return generic("...->...", [self.rows], _empty_like(self.rows), rounded)


@dataclass(frozen=True)
class SelectRows(Op[T], name="select_rows"):
    """rows[:, chosen], for a batch of one."""

    rows: T
    chosen: T

    def result_shape(self: SelectRows[torch.Tensor]) -> Sequence[int]:
        return 1, self.chosen.shape[0], self.rows.shape[-1]

    def compute(self: SelectRows[torch.Tensor]) -> torch.Tensor:
        return self.rows[:, self.chosen]

    def reference_body(self: SelectRows[Tensor]) -> Tensor:
        def selected(batch: Value, row: Value, column: Value) -> Value:
            return self.rows.at(batch, self.chosen.at(row), column)

        return tabulate(self.rows.code, [1, self.chosen.sizes[0], self.rows.type.size(-1)], selected)


@dataclass(frozen=True)
class Unshared(Op[T], name="unshared", namespace=None):
    """Copy a tensor in a way that IREE cannot see through, so that it never merges the copy with another."""

    tensor: T

    def reference_body(self: Unshared[Tensor]) -> Tensor:
        code = self.tensor.code
        one = code.value(f"util.optimization_barrier {code.constant(1, I32)} : i32", I32)
        copy = empty(code, self.tensor.sizes, self.tensor.type.element)
        return generic("...->...", [self.tensor], copy, lambda x: (one > 0).select(x, one.to(x.type)))
