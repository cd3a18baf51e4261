"""The KV cache's memory becomes resident a page at a time, by Linux's own account."""

import mmap

import numpy as np
import psutil
import pytest

from qcompile.runtime.runners.lazy_memory import PagedMemory, Prefaulter, untouched_memory

MIB = 1 << 20


def is_resident(memory):
    """For each of the system's pages, the bit that /proc/self/pagemap has for it."""
    first = np.frombuffer(memory, np.uint8).ctypes.data // mmap.PAGESIZE
    entries = np.fromfile("/proc/self/pagemap", np.uint64, len(memory) // mmap.PAGESIZE, offset=8 * first)
    return (entries >> 63).astype(bool)


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux takes the advice")
def test_only_the_pages_to_be_written_become_resident_and_keep_their_bytes():
    layers = [PagedMemory(untouched_memory(8 * size), size) for size in (3 * MIB, 5 * MIB + mmap.PAGESIZE)]
    for layer in layers:
        layer.memory[:4] = b"kept"
    Prefaulter(layers, threads=2).prepare([0, 4, 7, 4])
    for layer in layers:
        by_page = is_resident(layer.memory).reshape(8, -1)
        assert by_page.all(axis=1).nonzero()[0].tolist() == [0, 4, 7]
        assert not by_page[2].any()
        assert layer.memory[:4] == b"kept"
