"""Takes over transformers' attention and its masks while a model is exported."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch
import transformers
from torch import Tensor, nn

from qcompile.compiler.ops.attention import CacheWrite
from qcompile.compiler.ops.in_torch import trace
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
    """An attention mask that the model asked transformers for."""

    marker: Tensor
    """The tensor that the model got in its place."""
    window: int
    allows: Callable[..., Tensor]
    """transformers' rule: (batch, head, query's position, key's position)."""

    def check(self) -> None:
        """Refuse a mask whose rule is not what the kernels compute: causal, within the window."""
        span = 2 * self.window + 9
        queries = torch.tensor([0, 1, self.window, self.window + 1, span - 2])[:, None]
        keys = torch.arange(span)
        expected = (keys <= queries) & (keys > queries - (self.window or span))
        try:
            allowed = self.allows(torch.tensor(0), torch.tensor(0), queries, keys)
        except Exception as error:  # It looks at tensors that only the export had.
            raise unsupported("its attention mask depends on the input") from error
        if type(allowed) is not Tensor or not (allowed == expected).all():
            raise unsupported("its attention mask is neither causal nor a sliding window")


@dataclass
class Paging:
    """What attention needs besides its own inputs, and the masks that it has met."""

    format: CacheFormat
    pages: Tensor = field(init=False)
    """Any tensor whose length is the number of pages in the cache."""
    places: tuple[Tensor, Tensor, Tensor] = field(init=False)
    """The rows' positions, their sequences, and the page table."""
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


def _mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: object) -> Tensor:
    mask = Mask(marker=torch.empty(1, 1, 1, 1), window=local_size or 0, allows=mask_function)
    _paging.get().masks.append(mask)
    return mask.marker


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    **options: object,
) -> tuple[Tensor, None]:
    paging = _paging.get()
    head_size = query.shape[-1]
    value_size = value.shape[-1]
    given = {name for name, option in options.items() if option is not None and option is not False}
    if unknown := given - _HARMLESS_ARGUMENTS:
        raise unsupported(f"its attention takes the unknown argument {', '.join(sorted(unknown))}")
    mask = next((mask for mask in paging.masks if mask.marker is attention_mask), None)
    if mask is None:
        raise unsupported("it makes an attention mask of its own")
    paging.used.add(mask)
    if query.shape[1] % key.shape[1] or value.shape[1] != key.shape[1] or value_size > head_size:
        raise unsupported("its values do not have the heads of its keys, or are wider")
    if value_size < head_size:
        value = nn.functional.pad(value, (0, head_size - value_size))
    queries, keys, values = (heads.transpose(1, 2).flatten(2) for heads in (query, key, value))
    shape = CacheShape(key.shape[1], head_size, paging.format)
    positions, sequences, page_table = paging.places
    write = CacheWrite(
        cache=paging.pages.new_empty(shape.dimensions(paging.pages.shape[0]), dtype=getattr(torch, shape.dtype)),
        key=keys,
        value=values,
        positions=positions,
        sequences=sequences,
        page_table=page_table,
        heads=shape.heads,
        head_size=head_size,
        format=shape.format,
    )
    scale = float(head_size**-0.5 if scaling is None else scaling)
    mixed = trace(write.attention(queries, trace(write), scale=scale, window=mask.window, softcap=float(softcap or 0)))
    return torch.unflatten(mixed, 2, (query.shape[1], -1))[..., :value_size], None


transformers.AttentionInterface.register(PAGED, _attention)
transformers.AttentionMaskInterface.register(PAGED, _mask)
