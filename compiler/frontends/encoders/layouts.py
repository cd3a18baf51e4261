"""Calls transformers' model on a step's texts, in one of three ways that give the same rows.

`runtime/encoding/steps.py` makes the arguments. A cross-encoder's rows have one column, which is its logit.
"""

from contextvars import ContextVar
from dataclasses import replace
from typing import NamedTuple

import torch
import transformers
from torch import Tensor, nn

from qcompile.compiler.ops.attention import MASKED, CacheWrite
from qcompile.compiler.ops.in_torch import trace
from qcompile.compiler.sources.transformers_types import HfModel
from qcompile.runtime.artifact.paging import PAGE_SIZE, CacheShape

PACKED = "qcompile_packed"


class _Places(NamedTuple):
    """Where each row of the step that is being exported stands."""

    positions: Tensor
    sequences: Tensor
    last_positions: Tensor
    page_table: Tensor


_places: ContextVar[_Places] = ContextVar("places")


class _Texts(nn.Module):
    def __init__(self, model: HfModel, takes_types: bool) -> None:
        super().__init__()
        self.model = model
        self.takes_types = takes_types
        self.scores = type(model).__name__.endswith("ForSequenceClassification")

    def inputs(self, tokens: Tensor, types: Tensor) -> dict[str, Tensor]:
        return {"input_ids": tokens.long()} | ({"token_type_ids": types.long()} if self.takes_types else {})

    def rows(self, tokens: Tensor, types: Tensor, **others: Tensor) -> Tensor:
        """Return `[texts, length, width]`."""
        result = self.model(**self.inputs(tokens, types), **others)
        rows: Tensor = result.logits[:, None].expand(-1, tokens.shape[1], -1) if self.scores else result[0]
        return rows


class PaddedTexts(_Texts):
    """The usual call, with a mask for the padding."""

    def forward(self, tokens: Tensor, types: Tensor, mask: Tensor) -> Tensor:
        padding = getattr(self.model.config, "pad_token_id", None) or 0
        return self.rows(tokens.masked_fill(mask == 0, padding), types, attention_mask=mask.long())


class EachAlone(_Texts):
    """Takes the arguments of `PackedTexts`, and calls the model on one text at a time."""

    def forward(
        self, tokens: Tensor, types: Tensor, positions: Tensor, sequences: Tensor, last: Tensor, page_table: Tensor
    ) -> Tensor:
        texts = [sequences == text for text in range(len(page_table))]
        return torch.cat([self.rows(tokens[None, own], types[None, own])[0] for own in texts])


class PackedTexts(_Texts):
    """Lays the texts end to end, and lets each row attend within its own. The model's attention must be `PACKED`."""

    def forward(
        self, tokens: Tensor, types: Tensor, positions: Tensor, sequences: Tensor, last: Tensor, page_table: Tensor
    ) -> Tensor:
        token = _places.set(_Places(positions, sequences, last, page_table))
        try:
            return self._packed_rows(tokens, types, positions, last)
        finally:
            _places.reset(token)

    def _packed_rows(self, tokens: Tensor, types: Tensor, positions: Tensor, last: Tensor) -> Tensor:
        position_ids = positions.long() + first_position(self.model)
        if not self.scores:
            return self.rows(tokens[None], types[None], position_ids=position_ids[None])[0]
        first_rows = torch.arange(tokens.shape[0]) - positions
        if hasattr(self.model, "score"):  # A decoder's head, which is for a text's last row.
            hidden = self.model.base_model(**self.inputs(tokens[None], types[None]), position_ids=position_ids[None])
            scores: Tensor = self.model.score(hidden[0])[0]
            return scores[first_rows + last]
        # An encoder's head reads the first row of each item of a batch, so here every row is an item.
        return self.rows(tokens[:, None], types[:, None], position_ids=position_ids[:, None])[:, 0][first_rows]


def first_position(model: HfModel) -> int:
    """Return the number of a text's first position. RoBERTa's kind keep a row of their table for padding."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding: int | None = getattr(table, "padding_idx", None)
    return 0 if padding is None else padding + 1


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    sliding_window: int | None = None,
    is_causal: bool | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """Attend through a cache of this layer's own. Causality and the window are read as flash attention reads them."""
    places = _places.get()
    batch, heads, length, head_size = query.shape
    queries, keys, values = (each.transpose(1, 2).flatten(2) for each in (query, key, value))
    shape = CacheShape(key.shape[1], head_size, "fp32")
    write = CacheWrite(
        cache=query.new_empty(shape.dimensions(places.page_table.numel())),
        key=keys,
        value=values,
        positions=places.positions,
        sequences=places.sequences,
        page_table=places.page_table,
        heads=shape.heads,
        head_size=head_size,
        format=shape.format,
    )
    scale = float(head_size**-0.5 if scaling is None else scaling)
    attention = write.attention(queries, trace(write), scale=scale, softcap=float(softcap or 0))
    if getattr(module, "is_causal", False) if is_causal is None else is_causal:
        attention = replace(attention, window=sliding_window or 0)
    else:
        attention = replace(attention, positions=places.last_positions)
        if sliding_window:
            distances = places.positions[:, None] - torch.arange(places.page_table.shape[1] * PAGE_SIZE)
            bias = (distances.abs() >= sliding_window).float() * MASKED
            attention = replace(attention, bias=torch.unflatten(bias, 0, (batch, length)))
    return torch.unflatten(trace(attention), 2, (heads, head_size)), None


transformers.AttentionInterface.register(PACKED, _attention)
