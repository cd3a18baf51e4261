"""The paged KV cache as the CPU kernels address it, and the kernel that writes it.

`runtime/artifact/paging.py` has the layout. A *slot* here is a position's place in its page.
"""

from collections.abc import Sequence

from qcompile.compiler.backends.common.dispatch_groups import Heads
from qcompile.compiler.backends.cpu.kernel import Buffer, CpuKernel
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

    def position(self, row: Value) -> Value:
        """Load a row's position in its sequence."""
        return self._positions.load([row]).to(INDEX)

    def sequence(self, row: Value) -> Value:
        """Load the number of a row's sequence, as an i32."""
        return self._sequences.load([row])

    def page(self, row: Value, position: Value) -> Value:
        """Load the page that holds that position of a row's sequence."""
        return self._page_table.load([self.sequence(row), position // PAGE_SIZE]).to(INDEX)


class _Store:
    """Writes the kernel of `store_kernel`. A task has one key head, with its query heads, for some rows."""

    def __init__(self, kernel: CpuKernel, heads: Heads, scale: float, rotary: int) -> None:
        """Declare the operands, the results and the scratch memory."""
        self._kernel = kernel
        self._code = kernel.code
        self._heads = heads
        self._scale = scale
        self._rotary = rotary
        self._queries = kernel.input_rows(heads.queries * heads.size)
        self._keys = kernel.input_rows(heads.kv * heads.size)
        self._values = kernel.input_rows(heads.kv * heads.size)
        self._cos_and_sin: Sequence[Buffer] = [kernel.input_rows(rotary), kernel.input_rows(rotary)] if rotary else []
        self._cache = kernel.input(heads.cache, updated=True)
        self._places = RowPlaces(kernel)
        self._scaled_queries = kernel.output_rows(heads.queries, heads.size)
        self._encoded_key = kernel.scratch(heads.size, element=self._cache.element)

    def emit(self) -> None:
        """Emit the kernel's body."""
        code = self._code
        heads = self._heads
        with self._kernel.tasks(parts=heads.kv, most_rows=PAGE_SIZE) as task, code.loop(task.first, task.end) as row:
            head = task.part
            position = self._places.position(row)
            page = self._places.page(row, position)
            slot = position % PAGE_SIZE
            self._prefetch_operands(row, head)
            self._prefetch_key_place((row + 1).min(task.end - 1), head)

            value = self._values.load([row, head * heads.size], heads.size)
            encoded_value = self._encode(value, page, head, VALUES, slot)
            self._cache.store([page, head, VALUES, slot * heads.size], encoded_value)

            # A key's channels lie apart in the cache, so they are copied one by one.
            key = self._load_rotated(self._keys, row, head)
            self._encoded_key.store([0], self._encode(key, page, head, KEYS, slot))
            with code.loop(0, heads.size) as channel:
                self._cache.store([page, head, KEYS, self._key_index(slot, channel)], self._encoded_key.load([channel]))

            with code.loop(head * heads.shared, (head + 1) * heads.shared) as query_head:
                query = self._load_rotated(self._queries, row, query_head)
                self._scaled_queries.store([row, query_head, 0], query * (self._scale * LOG2_E))

    def _key_index(self, slot: Value, channel: Value) -> Value:
        """Return where one channel of one position lies among a page's keys."""
        return (slot // KEY_RUN * self._heads.size + channel) * KEY_RUN + slot % KEY_RUN

    def _prefetch_operands(self, row: Value, head: Value) -> None:
        """Prefetch this key head's queries, key and value in a later row."""
        size = self._heads.size
        for source, head_count in ((self._queries, self._heads.shared), (self._keys, 1), (self._values, 1)):
            start = head * head_count * size
            end = (head + 1) * head_count * size
            with self._code.loop(start, end, step=FLOATS_PER_CACHE_LINE) as channel:
                source.prefetch([row + _ROWS_PREFETCHED_AHEAD, channel])

    def _prefetch_key_place(self, row: Value, head: Value) -> None:
        """Prefetch the cache lines that a row's key will be written to."""
        position = self._places.position(row)
        page = self._places.page(row, position)
        channels_per_line = CACHE_LINE_BITS // self._cache.element.bits // KEY_RUN
        with self._code.loop(0, self._heads.size, step=channels_per_line) as channel:
            self._cache.prefetch([page, head, KEYS, self._key_index(position % PAGE_SIZE, channel)])

    def _load_rotated(self, source: Buffer, row: Value, head: Value) -> Value:
        """Load one head of a query or a key, and apply the rotary embedding to its first channels."""
        size = self._heads.size
        rotary = self._rotary
        vector = source.load([row, head * size], size)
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


def store_kernel(name: str, leading: Shape, heads: Heads, scale: float, rotary: int) -> str:
    """Return a kernel that rotates the first `rotary` channels of queries and keys, and caches keys and values.

    Operands: queries, keys and values, each `[rows, its heads * size]`; unless `rotary` is 0, cos and sin, each
    `[rows, rotary]`; the cache; positions, sequences and the page table.
    Results: the cache, updated in place; and the queries, `[rows, heads, size]`. They are multiplied by `scale` and by
    log2(e), since `attend_kernel` computes its softmax in base 2.
    """
    kernel = CpuKernel(name, leading)
    _Store(kernel, heads, scale, rotary).emit()
    return kernel.finish()
