"""Random inputs for any backend's attention kernels, and NumPy's result for them."""

import numpy as np

from numpy_kernels import as_stored, attention, rotary_size, rotate
from qcompile.runtime.artifact.paging import pages_for


class AttentionInputs:
    """Sequences of the given lengths, one row for each token, on scattered pages of a KV cache.

    The queries are multiplied by `imbalance`, and the keys and values divided by it, which leaves the scores the same.
    """

    def __init__(self, heads, lengths, random, imbalance=1.0):
        count = sum(lengths)
        self.heads = heads
        self.scale = 2 * heads.size**-0.5
        self.all_rows = np.arange(count)
        self.last_rows = np.cumsum(lengths) - 1
        self.sequences = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
        self.positions = np.concatenate([np.arange(length, dtype=np.int32) for length in lengths])

        pages = len(lengths) * pages_for(max(lengths))
        self.table = random.permutation(pages).astype(np.int32).reshape(len(lengths), -1)

        def normal(head_count):
            return random.normal(size=(count, head_count, heads.size)).astype(np.float32)

        self.query = normal(heads.queries) * imbalance
        self.key = normal(heads.kv) * (1 / imbalance)
        self.value = normal(heads.kv) * (1 / imbalance)
        angles = random.uniform(0, 6, (count, rotary_size(heads))).astype(np.float32)
        self.cos = np.cos(angles)
        self.sin = np.sin(angles)
        self.sinks = [random.normal(4, 3, heads.queries).astype(np.float32)] if heads.has_sinks else []
        """The sinks, as a kernel's operands."""

    def unwritten_cache(self):
        """Return a cache full of NaN bits, since memory that no row has written may hold anything."""
        shape = self.heads.stored
        filler = -1 if shape.is_quantized else np.nan
        return np.full(shape.dimensions(self.table.size), filler, shape.dtype)

    def places(self, rows):
        """Return the operands that say where `rows` lie in the cache: positions, sequences and the page table."""
        return self.positions[rows], self.sequences[rows], self.table

    def store_operands(self, rows, cache):
        """Return the operands of a kernel that rotates `rows` and writes them into `cache`."""
        arrays = (self.query, self.key, self.value, self.cos, self.sin)
        flattened = [array[rows].reshape(len(rows), -1) for array in arrays]
        return *flattened, cache, *self.places(rows)

    def expected(self):
        """Return every row's attention, with the keys and values rounded as the cache rounds them."""
        format = self.heads.stored.format
        query = rotate(self.query, self.cos, self.sin)
        key = as_stored(rotate(self.key, self.cos, self.sin), format)
        value = as_stored(self.value, format)
        results = []
        for sequence in range(len(self.table)):
            rows = self.sequences == sequence
            results.append(attention(query[rows], key[rows], value[rows], self.scale, self.heads, *self.sinks))
        return np.concatenate(results)
