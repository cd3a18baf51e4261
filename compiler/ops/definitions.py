"""The custom ops of an exported model. They only have shapes here; `reference.py` gives their meaning.

Rows of activations are `[..., width]`, with all heads side by side in the last dimension.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _define(name: str, schema: str, result: Callable[..., Tensor]) -> Any:
    torch.library.define(name, f"({schema}) -> Tensor")
    torch.library.register_fake(name, result)
    namespace, op = name.split("::")
    return getattr(getattr(torch.ops, namespace), op).default


def _like_first(first: Tensor, *_: object) -> Tensor:
    return first.new_empty(first.shape)


def _product(lhs: Tensor, rhs: Tensor, *_: object) -> Tensor:
    return lhs.new_empty(*lhs.shape[:-1], rhs.shape[0])


def _looked_up(tokens: Tensor, table: Tensor, *_: object) -> Tensor:
    return table.new_empty(*tokens.shape, table.shape[1], dtype=torch.float32)


def _expert_product(lhs: Tensor, rhs: Tensor, experts: Tensor) -> Tensor:
    return lhs.new_empty(*lhs.shape[:-1], rhs.shape[1])


def _sorted(choices: Tensor) -> Tensor:
    return choices.new_empty(3, choices.shape[0] * choices.shape[1])


def _mixed(rows: Tensor, places: Tensor, shares: Tensor) -> Tensor:
    return rows.new_empty(1, shares.shape[0], rows.shape[-1])


def _selected(rows: Tensor, chosen: Tensor) -> Tensor:
    return rows.new_empty(1, chosen.shape[0], rows.shape[-1])


_GROUPS = "Tensor scale, Tensor zero_point, int bit_width, int group_size"
_PAGES = "Tensor positions, Tensor sequences, Tensor page_table, int heads, int head_size, str format"
_SCORES = "float scale, int window, float softcap"
_CODES = "Tensor scale, str precision, int group_size"

# rhs holds one unsigned code per weight, [outputs, inputs]; scale and zero_point are [outputs, groups, 1].
quantized_matmul = _define("quant::matmul_rhs_group_quant", f"Tensor lhs, Tensor rhs, {_GROUPS}", _product)
quantized_embedding = _define("quant::embedding_group_quant", f"Tensor tokens, Tensor rhs, {_GROUPS}", _looked_up)
# The same for fp8 and nf4, whose codes stand for floats and have no zero point.
coded_matmul = _define("quant::matmul_rhs_group_coded", f"Tensor lhs, Tensor rhs, {_CODES}", _product)
coded_embedding = _define("quant::embedding_group_coded", f"Tensor tokens, Tensor rhs, {_CODES}", _looked_up)
float_matmul = _define("qcompile::matmul", "Tensor lhs, Tensor rhs", _product)
float_embedding = _define("qcompile::embedding", "Tensor tokens, Tensor rhs", _looked_up)

bias_add = _define("qcompile::bias_add", "Tensor rows, Tensor bias", _like_first)
residual_add = _define("qcompile::residual_add", "Tensor rows, Tensor residual", _like_first)
rms_norm = _define("qcompile::rms_norm", "Tensor rows, Tensor weight, float epsilon", _like_first)
layer_norm = _define("qcompile::layer_norm", "Tensor rows, Tensor weight, Tensor bias, float epsilon", _like_first)
activation = _define("qcompile::activation", "Tensor rows, str function", _like_first)
gated_activation = _define("qcompile::gated_activation", "Tensor gate, Tensor up, str function", _like_first)
rotary = _define("qcompile::rotary", "Tensor rows, Tensor cos, Tensor sin, int head_size", _like_first)
permute_columns = _define("qcompile::permute_columns", "Tensor rows, Tensor order", _like_first)
round_to_fp8 = _define("qcompile::round_to_fp8", "Tensor rows, Tensor scale", _like_first)
select_rows = _define("qcompile::select_rows", "Tensor rows, Tensor chosen", _selected)
cache_write = _define("qcompile::cache_write", f"Tensor cache, Tensor key, Tensor value, {_PAGES}", _like_first)
# A row sees the positions up to its own: the last `window` of them, unless that is 0. A softcap of 0 is none.
paged_attention = _define(
    "qcompile::paged_attention", f"Tensor query, Tensor cache, {_PAGES}, {_SCORES}, Tensor? bias", _like_first
)

# A mixture of experts. A *slot* is one of a row's choices. Sorted by expert, slots that share weights lie together.
# sort_slots gives three lists: each slot's place in that order, and for each place its row and its expert.
sort_slots = _define("qcompile::sort_slots", "Tensor choices", _sorted)
expert_matmul = _define("qcompile::expert_matmul", "Tensor lhs, Tensor rhs, Tensor experts", _expert_product)
mix_slots = _define("qcompile::mix_slots", "Tensor rows, Tensor places, Tensor shares", _mixed)

MATMULS = (quantized_matmul, coded_matmul, float_matmul)
EMBEDDINGS = (quantized_embedding, coded_embedding, float_embedding)
