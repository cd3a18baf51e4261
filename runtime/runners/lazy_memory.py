"""Memory that becomes resident only as it is used, for the state of a step on the CPU."""

import contextlib
import ctypes
import mmap
import threading
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import psutil

_HUGE_PAGE = 2 << 20
_MADV_POPULATE_WRITE = 23
"""Linux 5.14's advice to fault memory in without changing it. An older kernel refuses it, which does no harm."""


def untouched_memory(size: int) -> mmap.mmap:
    """Map `size` bytes of zeros, which take up no memory until they are written."""
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with contextlib.suppress(OSError, AttributeError):  # A hint, which only Linux with huge pages takes.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


class PagedMemory(NamedTuple):
    """One layer's part of the KV cache."""

    memory: mmap.mmap
    page_bytes: int

    def spans_of(self, page: int) -> Iterable[range]:
        """Yield the addresses in each huge page that a page of the cache lies in, as far as they are this memory's."""
        start = np.frombuffer(self.memory, np.uint8).ctypes.data
        end = start + len(self.memory)
        first = start + page * self.page_bytes
        for huge_page in range(first - first % _HUGE_PAGE, first + self.page_bytes, _HUGE_PAGE):
            yield range(max(huge_page, start), min(huge_page + _HUGE_PAGE, end))


class Prefaulter:
    """Makes the KV cache's pages resident before the step that first writes them, for several layers at once.

    Left to the kernels, each layer's fault stops all workers in turn. In some virtual machines that takes 5 ms a layer.
    """

    def __init__(self, layers: Sequence[PagedMemory], threads: int) -> None:
        self._layers = layers
        self._threads = threads
        self._resident_pages: set[int] = set()
        self._resident_spans: set[range] = set()

    def prepare(self, pages: Iterable[int]) -> None:
        """Make those pages resident in every layer."""
        new_pages = set(pages) - self._resident_pages
        if not new_pages or not psutil.LINUX:
            return
        spans = {span for layer in self._layers for page in new_pages for span in layer.spans_of(page)}
        _populate_in_threads(list(spans - self._resident_spans), self._threads)
        self._resident_pages |= new_pages
        self._resident_spans |= spans


def _populate_in_threads(spans: Sequence[range], count: int) -> None:
    """Share the spans among plain threads. An executor would refuse them once the program's main thread has ended."""
    shares = [spans[first::count] for first in range(min(count, len(spans)))]
    threads = [threading.Thread(target=_populate, args=[share]) for share in shares]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def _populate(spans: Sequence[range]) -> None:
    """Fault those addresses in. Unlike `mmap.madvise`, a call through ctypes lets other threads run."""
    madvise = ctypes.CDLL(None).madvise
    for span in spans:
        madvise(ctypes.c_void_p(span.start), ctypes.c_size_t(len(span)), _MADV_POPULATE_WRITE)
