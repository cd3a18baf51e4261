"""The paged KV cache as the CPU kernels address it, and the code that writes it.

`runtime/artifact/paging.py` has the layout. A *slot* here is a position's place in its page.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from qcompile.compiler.backends.common.dispatch_groups import Heads
from qcompile.compiler.backends.cpu.activations import Writer, copy_columns
from qcompile.compiler.backends.cpu.kernel import Buffer, CpuKernel
from qcompile.compiler.backends.cpu.tasks import TaskGrid
from qcompile.compiler.backends.cpu.vector_math import LOG2_E, largest_magnitude
from qcompile.compiler.mlir.builder import F32, I8, I32, INDEX, Value, concatenate
from qcompile.compiler.mlir.tensors import Shape, TensorType
from qcompile.compiler.weights.codecs import cache_codec
from qcompile.runtime.artifact.paging import KEY_RUN, PAGE_SIZE, SCALE_BYTES

# The two halves of a page.
KEYS = 0
VALUES = 1

CACHE_LINE_BITS = 512
FLOATS_PER_CACHE_LINE = CACHE_LINE_BITS // F32.bits

_ROWS_PREFETCHED_AHEAD = 2


class RowPlaces:
    """Declares the operands that say where each row belongs: positions, sequences and the page table."""

    def __init__(self, kernel: CpuKernel) -> None:
        self._positions = kernel.input(TensorType((None,), I32))
        self._sequences = kernel.input(TensorType((None,), I32))
        self._page_table = kernel.input(TensorType((None, None), I32))
        sequences, pages_of_each = kernel.last_operand.sizes
        self.table_entries = kernel.host.index(sequences) * pages_of_each
        """The size of the page table, as the launcher sees it."""

    def position(self, row: Value) -> Value:
        """Load a row's position in its sequence."""
        return self._positions.load([row]).to(INDEX)

    def sequence(self, row: Value) -> Value:
        """Load the number of a row's sequence, as an i32."""
        return self._sequences.load([row])

    def page(self, row: Value, position: Value) -> Value:
        """Load the page that holds that position of a row's sequence."""
        return self._page_table.load([self.sequence(row), position // PAGE_SIZE]).to(INDEX)


@dataclass(frozen=True)
class CacheStore:
    """What happens to queries, keys and values before attention.

    The first `rotary` channels of queries and keys are rotated, and keys and values are cached. The queries are
    multiplied by `scale` and by log2(e), since `attend_kernel` computes its softmax in base 2.

    Operands: unless `rotary` is 0, cos and sin, each `[rows, rotary]`; the cache; positions, sequences and the page
    table. Results: the cache, updated in place; the queries, in a plane for each key head; and a zero for each row
    and key head, from which `attend_kernel` counts its finished splits.
    """

    heads: Heads
    scale: float
    rotary: int
    makes_cache: bool = False
    """Whether the cache is no operand but a new result, with a page for each entry of the page table."""

    def writers(self, kernel: CpuKernel) -> list[Writer]:
        """Declare the operands and results. Return the writers of queries, keys and values, which take a head each."""
        store = _Store(kernel, self)
        writes = (store.write_query, store.write_key, store.write_value)
        return [_HeadWriter(chunk=self.heads.size, write_head=write) for write in writes]


@dataclass
class _HeadWriter:
    """A `Writer` that passes on a row, a head's index and its vector."""

    chunk: int
    write_head: Callable[[Value, Value, Value], None]
    needs_whole_chunks: bool = True

    def write(self, row: Value, column: Value, values: Value) -> None:
        self.write_head(row, column // self.chunk, values)


class _Store:
    """Emits a `CacheStore`, for one head of one row at a time."""

    def __init__(self, kernel: CpuKernel, settings: CacheStore) -> None:
        heads = settings.heads
        rotary = settings.rotary
        self._code = kernel.code
        self._heads = heads
        self._settings = settings
        self._cos_and_sin: Sequence[Buffer] = [kernel.input_rows(rotary), kernel.input_rows(rotary)] if rotary else []
        given = None if settings.makes_cache else kernel.input(heads.cache, updated=True)
        self._places = RowPlaces(kernel)
        page_sizes = (heads.kv, 2, heads.stored.width)
        self._cache = given or kernel.output((self._places.table_entries, *page_sizes), heads.cache.element)
        self._queries = kernel.output_planes(heads.kv, heads.shared, heads.size)
        self._finished_splits = kernel.output_rows(heads.kv, element=I32)
        self._encoded_key = kernel.scratch(heads.size, element=self._cache.element)

    def write_query(self, row: Value, head: Value, query: Value) -> None:
        shared = self._heads.shared
        scaled = self._rotated(query, row) * (self._settings.scale * LOG2_E)
        self._queries.store([head // shared, row * shared + head % shared, 0], scaled)

    def write_key(self, row: Value, head: Value, key: Value) -> None:
        size = self._heads.size
        page, slot = self._page_and_slot(row)
        self._encoded_key.store([0], self._encode(self._rotated(key, row), page, head, KEYS, slot))
        first = slot // KEY_RUN * (size * KEY_RUN) + slot % KEY_RUN
        with self._code.loop(0, size) as channel:  # A key's channels lie apart in the cache.
            self._cache.store([page, head, KEYS, first + channel * KEY_RUN], self._encoded_key.load([channel]))
        self._finished_splits.store([row, head], self._code.constant(0, I32))

    def write_value(self, row: Value, head: Value, value: Value) -> None:
        page, slot = self._page_and_slot(row)
        self._cache.store([page, head, VALUES, slot * self._heads.size], self._encode(value, page, head, VALUES, slot))

    def _page_and_slot(self, row: Value) -> tuple[Value, Value]:
        position = self._places.position(row)
        return self._places.page(row, position), position % PAGE_SIZE

    def _rotated(self, vector: Value, row: Value) -> Value:
        """Apply the rotary embedding to the first channels of one head."""
        size = self._heads.size
        rotary = self._settings.rotary
        if not rotary:
            return vector
        cos, sin = (angles.load([row, 0], rotary) for angles in self._cos_and_sin)
        front = vector.shuffle(range(rotary))
        first_half, second_half = front.split(rotary // 2)
        rotated = front.fma(cos, concatenate([-second_half, first_half]) * sin)
        if rotary == size:
            return rotated
        return concatenate([rotated, vector.shuffle(range(rotary, size))])

    def _encode(self, vector: Value, page: Value, head: Value, half: int, slot: Value) -> Value:
        """Return a key or a value in the cache's type. In a quantized cache, this also stores its scale."""
        shape = self._heads.stored
        codec = cache_codec(shape)
        if not shape.is_quantized:
            return codec.encode(vector)
        scale = codec.scale_for(largest_magnitude(vector))
        scale_index = slot * SCALE_BYTES + shape.scale_offset
        self._cache.store([page, head, half, scale_index], scale.broadcast(1).bitcast(I8))
        return codec.encode(vector / scale)


def store_kernel(name: str, leading: Shape, store: CacheStore) -> str:
    """Return a kernel for a `CacheStore` that no matmul has taken in.

    Its first operands are the queries, keys and values, each `[rows, its heads * size]`.
    """
    kernel = CpuKernel(name, leading)
    code = kernel.code
    heads = store.heads
    widths = [heads.shared * heads.size, heads.size, heads.size]  # The columns that go with one key head.
    sources = [kernel.input_rows(heads.kv * width) for width in widths]
    writers = store.writers(kernel)
    grid = TaskGrid(parts=heads.kv, most_rows=PAGE_SIZE)
    with kernel.tasks(grid) as task, code.loop(task.first, task.end) as row:
        for source, writer, width in zip(sources, writers, widths, strict=True):
            first = task.part * width
            with code.loop(first, first + width, step=FLOATS_PER_CACHE_LINE) as column:
                source.prefetch([row + _ROWS_PREFETCHED_AHEAD, column])
            copy_columns(source, writer, row, first, first + width)
    return kernel.finish()
