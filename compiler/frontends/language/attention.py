"""Takes over transformers' attention and its masks while a model is exported."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import msgspec
import torch
import transformers
from torch import Tensor, nn

from qcompile.compiler.ops import definitions as ops
from qcompile.errors import unsupported
from qcompile.runtime.artifact.paging import CacheFormat, CacheShape

PAGED = "qcompile_paged"
_HARMLESS_ARGUMENTS = {
    "dropout",
    "position_ids",
    "use_cache",
    "is_causal",
    "return_dict",
    "logits_to_keep",
    "sliding_window",
}
"""The window is read from the mask, as transformers' own attention does."""


@dataclass(frozen=True, eq=False)
class Mask:
    marker: Tensor
    window: int
    allows: Callable[..., Tensor]
    """transformers' rule: (batch, head, query's position, key's position)."""

    def check(self) -> None:
        span = 2 * self.window + 9
        queries, keys = torch.tensor([0, 1, self.window, self.window + 1, span - 2])[:, None], torch.arange(span)
        expected = (keys <= queries) & (keys > queries - (self.window or span))
        try:
            found = self.allows(torch.tensor(0), torch.tensor(0), queries, keys)
        except Exception as error:  # It looks at tensors that only the export had.
            raise unsupported("its attention mask depends on the input") from error
        if type(found) is not Tensor or not (found == expected).all():
            raise unsupported("its attention mask is neither causal nor a sliding window")


@dataclass
class Paging:
    """What attention needs besides its own inputs, and what it has met."""

    format: CacheFormat
    pages: Tensor = field(init=False)
    """As long as the cache has pages."""
    places: tuple[Tensor, Tensor, Tensor] = field(init=False)
    masks: list[Mask] = field(default_factory=list)
    used: set[Mask] = field(default_factory=set)

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _paging.set(self)
        try:
            yield
        finally:
            _paging.reset(token)


_paging: ContextVar[Paging] = ContextVar("paging")


def _mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> Tensor:
    _paging.get().masks.append(mask := Mask(torch.empty(1, 1, 1, 1), local_size or 0, mask_function))
    return mask.marker


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    paging, size, value_size = _paging.get(), query.shape[-1], value.shape[-1]
    if (
        unknown := {name for name, each in options.items() if each is not None and each is not False}
        - _HARMLESS_ARGUMENTS
    ):
        raise unsupported(f"its attention takes the unknown argument {', '.join(sorted(unknown))}")
    mask = next((mask for mask in paging.masks if mask.marker is attention_mask), None)
    if mask is None:
        raise unsupported("it makes an attention mask of its own")
    paging.used.add(mask)
    if query.shape[1] % key.shape[1] or value.shape[1] != key.shape[1] or value_size > size:
        raise unsupported("its values do not have the heads of its keys, or are wider")
    if value_size < size:
        value = nn.functional.pad(value, (0, size - value_size))
    queries, keys, values = (heads.transpose(1, 2).flatten(2) for heads in (query, key, value))
    shape = CacheShape(key.shape[1], size, paging.format)
    places = (*paging.places, *msgspec.structs.astuple(shape))
    empty = paging.pages.new_empty(shape.dimensions(paging.pages.shape[0]), dtype=getattr(torch, shape.dtype))
    scores = float(size**-0.5 if scaling is None else scaling), mask.window, float(softcap or 0)
    mixed = ops.paged_attention(queries, ops.cache_write(empty, keys, values, *places), *places, *scores, None)
    return mixed.unflatten(2, (query.shape[1], -1))[..., :value_size], None


transformers.AttentionInterface.register(PAGED, _attention)
transformers.AttentionMaskInterface.register(PAGED, _mask)
