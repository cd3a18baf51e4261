"""The paged KV cache as the compiled model sees it. `compiler/weights/numbers.py` has each format's codec.

Each layer has one tensor `[pages, kv_heads, 2, width]`. A page holds 64 consecutive positions of one sequence:
first its keys as `[4, head_size, 16]`, in runs of 16 positions so that scores need no horizontal sums, then its
values as `[64, head_size]`. In a quantized cache those are bytes, and the keys and the values are each followed by
64 f32 scales, one per position. Row s of the page table lists sequence s's pages.

The tuned GPU kernels keep these sizes, and each family has its own order inside the keys.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

PAGE_SIZE = 64
KEY_RUN = 16
SCALE_BYTES = 4

CacheFormat = str
"""A key of `CACHE_FORMATS`."""


@dataclass(frozen=True, kw_only=True)
class CacheTraits:
    """What a format of the KV cache is. Code asks for these traits, and never compares a format's name."""

    dtype: str
    """NumPy's name for the elements of the cache's tensor."""
    item_bytes: int
    is_quantized: bool = False
    """Whether each key and each value has a scale."""


CACHE_FORMATS: dict[CacheFormat, CacheTraits] = {
    "fp16": CacheTraits(dtype="float16", item_bytes=2),
    "int8": CacheTraits(dtype="int8", item_bytes=1, is_quantized=True),
    "fp8": CacheTraits(dtype="int8", item_bytes=1, is_quantized=True),
    "fp32": CacheTraits(dtype="float32", item_bytes=4),
}


def check_cache_format(format: CacheFormat) -> None:
    """Raise a `ValueError`, which msgspec reports as invalid input, if there is no such format."""
    if format not in CACHE_FORMATS:
        raise ValueError(f"Invalid enum value {format!r}")


class CacheShape(msgspec.Struct, frozen=True):
    """The KV cache of one layer."""

    heads: int
    head_size: int
    format: CacheFormat

    def __post_init__(self) -> None:
        check_cache_format(self.format)

    @property
    def is_quantized(self) -> bool:
        return CACHE_FORMATS[self.format].is_quantized

    @property
    def dtype(self) -> str:
        return CACHE_FORMATS[self.format].dtype

    @property
    def item_bytes(self) -> int:
        return CACHE_FORMATS[self.format].item_bytes

    @property
    def scale_offset(self) -> int:
        """Where the scales start, after a page's keys or values."""
        return PAGE_SIZE * self.head_size

    @property
    def width(self) -> int:
        """How many elements a page's keys or values take, with their scales."""
        scale_bytes = PAGE_SIZE * SCALE_BYTES if self.is_quantized else 0
        return self.scale_offset + scale_bytes

    def dimensions(self, pages: int) -> list[int]:
        return [pages, self.heads, 2, self.width]


def cache_bytes(caches: Sequence[CacheShape], pages: int) -> int:
    """Return the size of these layers' caches, with that many pages each."""
    return sum(math.prod(cache.dimensions(pages)) * cache.item_bytes for cache in caches)


def pages_for(tokens: int) -> int:
    """Return how many pages hold that many tokens."""
    return -(-tokens // PAGE_SIZE)


def pages_in_window(window: int) -> int:
    """Return the most pages that a sliding window of that many positions can touch."""
    return pages_for(window) + 1


def first_page_in_window(position: int, window: int) -> int:
    """Return the index of the first of a sequence's pages that the token at `position` sees."""
    return max(0, position + 1 - window) // PAGE_SIZE
