"""Exports transformers' own model code as one function over a flat list of rows.

Each row has a token, a position and a sequence, and an index list picks the rows that need logits. Prefill,
decode, batches and scoring are all that one call.
"""

from dataclasses import dataclass, field
from typing import Any

import msgspec
import torch
import transformers
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from qcompile.compiler import ops
from qcompile.compiler.rope import Rope
from qcompile.errors import ModelError
from qcompile.runtime.paging import CacheShape

ATTENTION = "qcompile_paged"
_HARMLESS_ARGUMENTS = {"dropout", "position_ids", "use_cache"}


@dataclass
class _Paging:
    """What attention needs besides its own inputs. It travels through the model as a keyword argument."""

    places: tuple[Tensor, Tensor, Tensor]
    caches: list[Tensor]
    shapes: list[CacheShape]
    updated: list[Tensor] = field(default_factory=list)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: object, **options: Any
) -> tuple[Tensor, None]:
    paging: _Paging = options.pop("paging")
    scale = float(options.pop("scaling"))
    if unknown := {name for name, option in options.items() if option is not None} - _HARMLESS_ARGUMENTS:
        raise ModelError(f"the model's attention uses {', '.join(sorted(unknown))}, which is not supported")
    queries, keys, values = (heads.transpose(1, 2).flatten(2) for heads in (query, key, value))
    layer = len(paging.updated)
    places = (*paging.places, *msgspec.structs.astuple(paging.shapes[layer]))
    cache = ops.cache_write(paging.caches[layer], keys, values, *places)
    paging.updated.append(cache)
    mixed = ops.paged_attention(queries, cache, *places, scale)
    return mixed.unflatten(2, (query.shape[1], -1)), None


transformers.AttentionInterface.register(ATTENTION, _attention)


class _Step(nn.Module):
    def __init__(self, model: nn.Module, ropes: list[Rope], shapes: list[CacheShape]) -> None:
        super().__init__()
        self.model, self.ropes, self.shapes = model, ropes, shapes

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        sequences: Tensor,
        page_table: Tensor,
        logit_rows: Tensor,
        context: Tensor,
        caches: list[Tensor],
    ) -> tuple[Tensor, ...]:
        paging = _Paging((positions, sequences, page_table), caches, self.shapes)
        arguments = {
            "input_ids": tokens[None],
            "position_ids": positions[None],
            # transformers builds no mask of its own when it is given one of rank 4.
            "attention_mask": torch.empty(1, 1, 1, 1, device="meta"),
            "use_cache": False,
            "paging": paging,
        }
        buffers = {name: tensor for rope in self.ropes for name, tensor in rope.overrides(context).items()}
        logits = torch.func.functional_call(self.model, buffers, (), arguments, tie_weights=False).logits
        return ops.select_rows(logits, logit_rows), *paging.updated


def export_step(model: nn.Module, ropes: list[Rope], caches: list[CacheShape]) -> ExportedProgram:
    def integers(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.int32, device="meta")

    # Example sizes differ from each other and from 1, or export would take them to be equal or constant.
    cache_examples = [
        torch.empty(each.dimensions(7), dtype=getattr(torch, each.dtype), device="meta") for each in caches
    ]
    examples = (integers(5), integers(5), integers(5), integers(2, 3), integers(4), integers(1), cache_examples)
    rows, pages = {0: Dim("rows")}, {0: Dim("pages")}
    table, chosen = {0: Dim("sequences"), 1: Dim("table_width")}, {0: Dim("logit_rows")}
    dynamic = (rows, rows, rows, table, chosen, None, [pages] * len(caches))
    with torch.no_grad():
        return torch.export.export(_Step(model, ropes, caches), examples, dynamic_shapes=dynamic, strict=False)
