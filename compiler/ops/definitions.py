"""The torch ops of the definitions."""

from typing import Any

from qcompile.compiler.ops import attention, experts, matrices, rows
from qcompile.compiler.ops.in_torch import torch_op

quantized_matmul: Any = torch_op(matrices.QuantizedMatmul)
quantized_embedding: Any = torch_op(matrices.QuantizedEmbedding)
coded_matmul: Any = torch_op(matrices.CodedMatmul)
coded_embedding: Any = torch_op(matrices.CodedEmbedding)
float_matmul: Any = torch_op(matrices.FloatMatmul)
float_embedding: Any = torch_op(matrices.FloatEmbedding)
expert_matmul: Any = torch_op(matrices.ExpertMatmul)
bias_add: Any = torch_op(rows.BiasAdd)
residual_add: Any = torch_op(rows.ResidualAdd)
rms_norm: Any = torch_op(rows.RmsNorm)
layer_norm: Any = torch_op(rows.LayerNorm)
activation: Any = torch_op(rows.Activation)
gated_activation: Any = torch_op(rows.GatedActivation)
rotary: Any = torch_op(rows.Rotary)
permute_columns: Any = torch_op(rows.PermuteColumns)
round_to_fp8: Any = torch_op(rows.RoundToFp8)
select_rows: Any = torch_op(rows.SelectRows)
cache_write: Any = torch_op(attention.CacheWrite)
paged_attention: Any = torch_op(attention.PagedAttention)
sort_slots: Any = torch_op(experts.SortSlots)
mix_slots: Any = torch_op(experts.MixSlots)

MATMULS = (quantized_matmul, coded_matmul, float_matmul)
EMBEDDINGS = (quantized_embedding, coded_embedding, float_embedding)
