"""The paged KV cache as the compiled model sees it, and the bookkeeping of its pages.

Each layer has one tensor `[pages, kv_heads, 2, PAGE_SIZE * head_size]`. A page holds 64 consecutive
positions of one sequence: first its keys as `[4, head_size, 16]`, in runs of 16 positions so that scores need no
horizontal sums, then its values as `[64, head_size]`. Row s of the page table lists sequence s's pages.
"""

PAGE_SIZE = 64
KEY_RUN = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class PagePool:
    """Hands out the lowest free pages, so that memory is touched only as far as it is needed."""

    def __init__(self, pages: int) -> None:
        self.capacity = pages
        self._free = list(range(pages))

    @property
    def available(self) -> int:
        return len(self._free)

    def take(self, count: int) -> list[int]:
        if count > self.available:
            raise ValueError(f"{count} pages wanted, {self.available} free")
        taken, self._free = self._free[:count], self._free[count:]
        return taken

    def release(self, pages: list[int]) -> None:
        self._free = sorted(self._free + pages)
