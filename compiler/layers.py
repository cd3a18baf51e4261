"""Stand-ins for a model's linear layers and embeddings, which call the custom ops and hold no data."""

import torch
from torch import Tensor, nn

from qcompile.compiler import ops
from qcompile.compiler.layout import PackedMatrix

_FLOAT_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


class PackedLayer(nn.Module):
    """Its buffers are the logical tensors of `matrix`."""

    weight: Tensor
    scale: Tensor
    zero_point: Tensor

    def __init__(self, matrix: PackedMatrix) -> None:
        super().__init__()
        self.matrix = matrix
        format = matrix.format
        dtype = _FLOAT_DTYPES.get(format.precision, torch.uint8)
        self.register_buffer("weight", torch.empty(matrix.outputs, matrix.inputs, dtype=dtype, device="meta"))
        if format.is_quantized:
            shape = (matrix.outputs, matrix.groups, 1)
            point_dtype = torch.float16 if format.zero_point == "float" else torch.uint8
            self.register_buffer("scale", torch.empty(shape, dtype=torch.float16, device="meta"))
            self.register_buffer("zero_point", torch.empty(shape, dtype=point_dtype, device="meta"))

    def _operands(self) -> tuple[Tensor | int, ...]:
        format = self.matrix.format
        if format.is_quantized:
            return self.weight, self.scale, self.zero_point, format.bits, format.group_size
        return (self.weight,)


class PackedLinear(PackedLayer):
    def __init__(self, matrix: PackedMatrix, bias: nn.Parameter | None = None) -> None:
        super().__init__(matrix)
        self.bias = bias

    def forward(self, rows: Tensor) -> Tensor:
        matmul = ops.quantized_matmul if self.matrix.format.is_quantized else ops.float_matmul
        product: Tensor = matmul(rows, *self._operands())
        return product if self.bias is None else ops.bias_add(product, self.bias)


class PackedEmbedding(PackedLayer):
    def forward(self, tokens: Tensor) -> Tensor:
        look_up = ops.quantized_embedding if self.matrix.format.is_quantized else ops.float_embedding
        rows: Tensor = look_up(tokens, *self._operands())
        return rows
