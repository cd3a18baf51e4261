"""The paged KV cache as the compiled model sees it.

Each layer has one tensor `[pages, kv_heads, 2, width]`. A page holds 64 consecutive positions of one sequence:
first its keys as `[4, head_size, 16]`, in runs of 16 positions so that scores need no horizontal sums, then its
values as `[64, head_size]`. In an int8 or fp8 cache those are bytes, and the keys and the values are each followed by
64 f32 scales, one per position. Row s of the page table lists sequence s's pages.

The tuned GPU kernels keep these sizes, and each family has its own order inside the keys.
"""

import math
from collections.abc import Sequence
from typing import Literal

import msgspec

PAGE_SIZE = 64
KEY_RUN = 16
SCALE_BYTES = 4

CacheFormat = Literal["fp16", "fp32", "int8", "fp8"]
_ITEM_BYTES = {"fp16": 2, "fp32": 4, "int8": 1, "fp8": 1}


class CacheShape(msgspec.Struct, frozen=True):
    heads: int
    head_size: int
    format: CacheFormat

    @property
    def is_quantized(self) -> bool:
        return self.format in ("int8", "fp8")

    @property
    def dtype(self) -> str:
        return "int8" if self.is_quantized else self.format.replace("fp", "float")

    @property
    def scale_offset(self) -> int:
        return PAGE_SIZE * self.head_size

    @property
    def width(self) -> int:
        return self.scale_offset + PAGE_SIZE * SCALE_BYTES * self.is_quantized

    def dimensions(self, pages: int) -> list[int]:
        return [pages, self.heads, 2, self.width]


def cache_bytes(caches: Sequence[CacheShape], pages: int) -> int:
    return sum(math.prod(cache.dimensions(pages)) * _ITEM_BYTES[cache.format] for cache in caches)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)
