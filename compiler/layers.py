"""Stand-ins for a model's linear layers and embeddings, which call the custom ops and hold no data."""

from typing import Any

import torch
from torch import Tensor, nn

from qcompile.compiler import ops
from qcompile.compiler.layout import PackedMatrix

FLOAT_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


class PackedLayer(nn.Module):
    """Its buffers are the logical tensors of `matrix`."""

    weight: Tensor
    scale: Tensor
    zero_point: Tensor

    def __init__(self, matrix: PackedMatrix) -> None:
        super().__init__()
        self.matrix = matrix
        format = matrix.format
        self.declare("weight", (matrix.outputs, matrix.inputs), FLOAT_DTYPES.get(format.precision, torch.uint8))
        if format.is_quantized:
            shape = (matrix.outputs, matrix.groups, 1)
            self.declare("scale", shape, FLOAT_DTYPES.get(format.scale_type, torch.float16))
            self.declare("zero_point", shape, torch.float16 if format.zero_point == "float" else torch.uint8)

    def declare(self, name: str, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> None:
        self.register_buffer(name, torch.empty(shape, dtype=dtype, device="meta"))

    def _call(self, variants: tuple[Any, Any, Any], operand: Tensor) -> Any:
        (integer, coded, plain), format = variants, self.matrix.format
        if format.is_integer:
            return integer(operand, self.weight, self.scale, self.zero_point, format.bits, format.group_size)
        if format.is_quantized:
            return coded(operand, self.weight, self.scale, format.precision, format.group_size)
        return plain(operand, self.weight)


class PackedLinear(PackedLayer):
    """It first reorders its input if `input_order` is declared, and rounds it to fp8 if `input_scale` is."""

    def __init__(self, matrix: PackedMatrix, bias: nn.Parameter | None = None) -> None:
        super().__init__(matrix)
        self.bias = bias

    def forward(self, rows: Tensor) -> Tensor:
        if hasattr(self, "input_order"):
            rows = ops.permute_columns(rows, self.input_order)
        if hasattr(self, "input_scale"):
            rows = ops.round_to_fp8(rows, self.input_scale)
        product: Tensor = self._call(ops.MATMULS, rows)
        return product if self.bias is None else ops.bias_add(product, self.bias)


class PackedEmbedding(PackedLayer):
    def forward(self, tokens: Tensor) -> Tensor:
        rows: Tensor = self._call(ops.EMBEDDINGS, tokens)
        return rows
