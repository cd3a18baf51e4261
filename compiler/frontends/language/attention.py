"""Takes over transformers' attention and its masks while a model is exported."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

import torch
import transformers
from torch import Tensor, nn

from qcompile.compiler.frontends.language.step_inputs import current_inputs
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

    def stands_for(self, given: Tensor | None) -> bool:
        """Return whether attention was given this mask, or a slice of all of it."""
        return given is not None and (given is self.marker or given._base is self.marker)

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
    """The format of the caches, and the masks, keys and values that attention has met."""

    format: CacheFormat
    masks: list[Mask] = field(default_factory=list)
    used: set[Mask] = field(default_factory=set)
    _rows: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """By a tensor's id: that tensor, which keeps the id its own, and its rows."""

    def as_rows(self, heads: Tensor, head_size: int) -> Tensor:
        """Lay heads side by side, padded to that size. Layers that share their keys get the very same rows."""
        if id(heads) not in self._rows:
            padding = head_size - heads.shape[-1]
            padded = nn.functional.pad(heads, (0, padding)) if padding else heads
            self._rows[id(heads)] = (heads, padded.transpose(1, 2).flatten(2))
        _, rows = self._rows[id(heads)]
        return rows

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
    s_aux: Tensor | None = None,
    **options: object,
) -> tuple[Tensor, None]:
    paging = _paging.get()
    head_size = query.shape[-1]
    value_size = value.shape[-1]
    given = {name for name, option in options.items() if option is not None and option is not False}
    if unknown := given - _HARMLESS_ARGUMENTS:
        raise unsupported(f"its attention takes the unknown argument {', '.join(sorted(unknown))}")
    mask = next((mask for mask in paging.masks if mask.stands_for(attention_mask)), None)
    if mask is None:
        raise unsupported("it makes an attention mask of its own")
    paging.used.add(mask)
    if query.shape[1] % key.shape[1] or value.shape[1] != key.shape[1] or value_size > head_size:
        raise unsupported("its values do not have the heads of its keys, or are wider")
    queries, keys, values = (paging.as_rows(heads, head_size) for heads in (query, key, value))
    shape = CacheShape(key.shape[1], head_size, paging.format)
    inputs = current_inputs()
    pages = inputs.window_page_count if mask.window else inputs.page_count
    write = CacheWrite(
        cache=pages.new_empty(shape.dimensions(pages.shape[0]), dtype=getattr(torch, shape.dtype)),
        key=keys,
        value=values,
        positions=inputs.positions,
        sequences=inputs.sequences,
        page_table=inputs.window_table if mask.window else inputs.page_table,
        heads=shape.heads,
        head_size=head_size,
        format=shape.format,
    )
    scale = float(head_size**-0.5 if scaling is None else scaling)
    attention = write.attention(queries, trace(write), scale=scale, window=mask.window, softcap=float(softcap or 0))
    mixed = trace(replace(attention, positions=inputs.last_positions, sinks=s_aux))
    return torch.unflatten(mixed, 2, (query.shape[1], -1))[..., :value_size], None


transformers.AttentionInterface.register(PAGED, _attention)
transformers.AttentionMaskInterface.register(PAGED, _mask)
