"""The ops that multiply by a matrix of weights, or look up its rows.

The graph and the torch IR show a quantized matrix as separate tensors: `rhs` holds one unsigned code per weight,
`[outputs, inputs]`, and `scale` and `zero_point` are `[outputs, groups, 1]`. The checks give `rhs` as the matrix in
floats instead. Lowering packs the tensors into one, and leaves only `PackedMatmul` and `PackedEmbedding`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import msgspec

from qcompile.compiler.mlir.builder import INDEX, Value
from qcompile.compiler.mlir.tensors import Tensor, empty, filled, generic, loop_index, tabulate
from qcompile.compiler.ops.op import Op, Setting, T
from qcompile.compiler.weights.codecs import weight_codec
from qcompile.compiler.weights.layout import PANEL, PackedMatrix
from qcompile.runtime.artifact.formats import WeightFormat

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Matmul(Op[T]):
    """lhs @ rhs.T, for weights in any format."""

    lhs: T
    rhs: T

    row_operands = ("lhs",)

    def result_shape(self: Matmul[torch.Tensor]) -> Sequence[int]:
        return *self.lhs.shape[:-1], self.rhs.shape[0]

    def compute(self: Matmul[torch.Tensor]) -> torch.Tensor:
        from torch.nn import functional

        return functional.linear(self.lhs, self.rhs)

    def lowered(self, pack: Callable[[T], PackedMatrix]) -> Op[T]:
        return PackedMatmul(rows=self.lhs, weights=self.rhs, matrix=pack(self.rhs))


@dataclass(frozen=True)
class FloatMatmul(Matmul[T], name="matmul"):
    """A matmul with weights in fp32, fp16 or bf16."""


@dataclass(frozen=True)
class QuantizedMatmul(Matmul[T], name="matmul_rhs_group_quant", namespace="quant"):
    """A matmul with integer weights, as Brevitas and torch-mlir spell it."""

    scale: T
    zero_point: T
    bit_width: int
    group_size: int

    has_shape_functions = True


@dataclass(frozen=True)
class CodedMatmul(Matmul[T], name="matmul_rhs_group_coded", namespace="quant"):
    """A matmul with weights that their `precision` decodes: a table, fp8, or one of GGUF's types with sub-blocks."""

    scale: T
    precision: str
    group_size: int


@dataclass(frozen=True)
class ExpertMatmul(Op[T], name="expert_matmul"):
    """Multiply each row by the matrix of its expert. `rhs` is a stack of matrices, and the rows are sorted slots."""

    lhs: T
    rhs: T
    experts: T

    def result_shape(self: ExpertMatmul[torch.Tensor]) -> Sequence[int]:
        _experts, outputs, _inputs = self.rhs.shape
        return *self.lhs.shape[:-1], outputs

    def compute(self: ExpertMatmul[torch.Tensor]) -> torch.Tensor:
        import torch

        experts, counts = torch.unique_consecutive(self.experts, return_counts=True)
        runs = torch.split(self.lhs, counts.tolist(), 1)
        products = [rows @ self.rhs[expert].float().T for expert, rows in zip(experts, runs, strict=True)]
        return torch.cat(products, 1)

    def lowered(self, pack: Callable[[T], PackedMatrix]) -> Op[T]:
        return PackedMatmul(rows=self.lhs, weights=self.rhs, matrix=pack(self.rhs), experts=self.experts)


@dataclass(frozen=True)
class Embedding(Op[T]):
    """rhs[tokens], for weights in any format."""

    tokens: T
    rhs: T

    result_dtype = "float32"

    def result_shape(self: Embedding[torch.Tensor]) -> Sequence[int]:
        return *self.tokens.shape, self.rhs.shape[1]

    def compute(self: Embedding[torch.Tensor]) -> torch.Tensor:
        from torch.nn import functional

        return functional.embedding(self.tokens, self.rhs)

    def lowered(self, pack: Callable[[T], PackedMatrix]) -> Op[T]:
        return PackedEmbedding(tokens=self.tokens, weights=self.rhs, matrix=pack(self.rhs))


@dataclass(frozen=True)
class FloatEmbedding(Embedding[T], name="embedding"):
    """An embedding with weights in fp32, fp16 or bf16."""


@dataclass(frozen=True)
class QuantizedEmbedding(Embedding[T], name="embedding_group_quant", namespace="quant"):
    """An embedding with integer weights."""

    scale: T
    zero_point: T
    bit_width: int
    group_size: int


@dataclass(frozen=True)
class CodedEmbedding(Embedding[T], name="embedding_group_coded", namespace="quant"):
    """An embedding with weights that their `precision` decodes."""

    scale: T
    precision: str
    group_size: int


class PackedOp(Op[T]):
    """An op of the linalg IR whose `weights` are one packed tensor. Its settings describe that `matrix`."""

    weights: T
    matrix: PackedMatrix

    @property
    def settings(self) -> dict[str, Setting]:
        matrix = self.matrix
        settings: dict[str, Setting] = {"outputs": matrix.outputs, "inputs": matrix.inputs}
        settings |= msgspec.structs.asdict(matrix.format)
        if matrix.experts:
            settings["experts"] = matrix.experts
        return settings

    @classmethod
    def _read_settings(cls, settings: Mapping[str, Setting]) -> dict[str, object]:
        matrix = PackedMatrix(
            format=msgspec.convert(settings, WeightFormat),
            outputs=int(settings["outputs"]),
            inputs=int(settings["inputs"]),
            experts=int(settings.get("experts", 0)),
        )
        return {"matrix": matrix}

    def _weight(self: PackedOp[Tensor], row: Value, column: Value) -> Value:
        """Emit the load of one weight, as a float."""
        return weight_codec(self.matrix.format).load(self.matrix, self.weights, row, column)


@dataclass(frozen=True)
class PackedMatmul(PackedOp[T], name="matmul", namespace=None):
    """rows @ weights.T. If the weights are a stack of matrices, `experts` has each row's, in ascending order."""

    rows: T
    weights: T
    matrix: PackedMatrix
    experts: T | None = None

    def reference_body(self: PackedMatmul[Tensor]) -> Tensor:
        code = self.rows.code
        matrix = self.matrix
        experts = self.experts
        zeros = filled(code, [*self.rows.sizes[:-1], matrix.outputs], 0.0)
        if experts is None:
            dense = tabulate(code, [matrix.inputs, matrix.outputs], lambda column, row: self._weight(row, column))
            return generic("...k,kn->...n", [self.rows, dense], zeros, lambda x, weight, total: total + x * weight)

        def add_product(x: Value, total: Value) -> Value:
            row, output, column = (loop_index(code, axis) for axis in (1, 2, 3))
            first_output = experts.at(row).to(INDEX) * (matrix.panels * PANEL)
            return total + x * self._weight(first_output + output, column)

        return generic("brk->brn", [self.rows], zeros, add_product)


@dataclass(frozen=True)
class PackedEmbedding(PackedOp[T], name="embedding", namespace=None):
    """weights[tokens]. A token outside the table gets the nearest row."""

    tokens: T
    weights: T
    matrix: PackedMatrix

    def reference_body(self: PackedEmbedding[Tensor]) -> Tensor:
        tokens = self.tokens

        def look_up(token: Value) -> Value:
            row = token.to(INDEX).max(0).min(self.matrix.outputs - 1)
            return self._weight(row, loop_index(tokens.code, len(tokens.type.shape)))

        return generic("...->...k", [tokens], empty(tokens.code, [*tokens.sizes, self.matrix.inputs]), look_up)
