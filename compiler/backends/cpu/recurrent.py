"""The kernels of the recurrent ops. A task takes a block of columns through all the rows of one run, in order.

Each column has its own vector lane, so no result depends on the block, the chunk or the thread.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce

from qcompile.compiler.backends.cpu.activations import FLOAT_CHUNK
from qcompile.compiler.backends.cpu.cache import FLOATS_PER_CACHE_LINE
from qcompile.compiler.backends.cpu.isa import InstructionSet
from qcompile.compiler.backends.cpu.kernel import Buffer, CpuKernel
from qcompile.compiler.backends.cpu.tasks import TaskGrid
from qcompile.compiler.backends.cpu.vector_math import exp, sum_of_lanes
from qcompile.compiler.mlir.builder import F32, INDEX, Value
from qcompile.compiler.mlir.functions import activate
from qcompile.compiler.mlir.tensors import TensorType
from qcompile.compiler.ops.recurrent import LENGTH_EPSILON, CausalConvolution, Scan
from qcompile.runtime.artifact.step import END_ROW, FIRST_ROW, SOURCE_SLOT, TARGET_SLOT

_LEADING = (1, None)
_REGISTERS_IN_A_BLOCK = 4
_CONVOLVED_AT_ONCE = 512
"""The most channels of a convolution's task. Fewer would take a row's cache lines too far apart to be prefetched."""
_ROWS_PREFETCHED_AHEAD = 2
_STATE_PREFETCHED_AHEAD = 1024
"""In floats."""


@dataclass(frozen=True)
class _Run:
    """A task's block of columns, for the rows of one sequence."""

    block: Value
    first: Value
    end: Value
    source: Value
    """The slot that it starts from, or a negative number for zeros."""


@contextmanager
def _each_run(kernel: CpuKernel, slots: Buffer, blocks: int) -> Iterator[_Run]:
    """Share the runs' blocks among the workers, and yield one. A run's blocks are dealt evenly to its rows."""
    with kernel.tasks(TaskGrid(parts=blocks, most_rows=1)) as task:
        first, end, source = (slots.load([task.first, each]).to(INDEX) for each in (FIRST_ROW, END_ROW, SOURCE_SLOT))
        index = (task.first - first) * blocks + task.part
        with kernel.code.when((index % (end - first)).equals(0)):
            yield _Run(block=index // (end - first), first=first, end=end, source=source)


@contextmanager
def _if_target(slots: Buffer, row: Value) -> Iterator[Value]:
    """Emit the block for a row whose state is to be written, and yield that slot."""
    target = slots.load([row, TARGET_SLOT]).to(INDEX)
    with slots.code.when(target > -1):
        yield target


def _source_state(state: Buffer, run: _Run, index: Value, lanes: int) -> Value:
    return (run.source > -1).select(state.load([run.source.max(0), index], lanes), 0.0)


def convolution_kernel(name: str, op: CausalConvolution[TensorType]) -> str:
    """Return a kernel with the op's operands. Its results are the state, updated in place, and the rows."""
    kernel = CpuKernel(name, _LEADING)
    code = kernel.code
    source = kernel.input_rows(op.rows.size(-1))
    weight = kernel.input(op.weight)
    state = kernel.input(op.state, updated=True)
    slots = kernel.input(op.slots)
    bias = kernel.input(op.bias) if op.bias else None
    result = kernel.output_rows(op.channels)
    lanes = math.gcd(op.channels, FLOAT_CHUNK // 2)
    width = max(size for size in range(lanes, _CONVOLVED_AT_ONCE + 1, lanes) if op.channels % size == 0)
    earlier = kernel.scratch(op.history, width)
    """The task's last rows, oldest first."""

    with _each_run(kernel, slots, op.channels // width) as run:
        first_channel = run.block * width
        with code.loop(0, op.history) as age, code.loop(0, width, step=lanes) as offset:
            earlier.store([age, offset], _source_state(state, run, age * op.channels + first_channel + offset, lanes))
        with code.loop(run.first, run.end) as row:
            with code.loop(0, width, step=lanes) as offset:
                channel = first_channel + offset
                for line in range(0, lanes, FLOATS_PER_CACHE_LINE):
                    source.prefetch([row + _ROWS_PREFETCHED_AHEAD, channel + (op.rows_start + line)])
                    result.prefetch([row + _ROWS_PREFETCHED_AHEAD, channel + line])
                window = [earlier.load([age, offset], lanes) for age in range(op.history)]
                window.append(source.load([row, channel + op.rows_start], lanes))
                total = bias.load([channel], lanes) if bias else code.constant(0.0, F32 * lanes)
                for tap, values in enumerate(window[:: op.dilation]):
                    total = values.fma(weight.load([tap, channel], lanes), total)
                result.store([row, channel], activate(op.activation, total, exp) if op.activation else total)
                for place, values in enumerate(window[1:]):
                    earlier.store([place, offset], values)
            with (
                _if_target(slots, row) as target,
                code.loop(0, op.history) as age,
                code.loop(0, width, lanes) as offset,
            ):
                state.store([target, age * op.channels + first_channel + offset], earlier.load([age, offset], lanes))
    return kernel.finish()


@dataclass(frozen=True)
class _Block:
    """A block's state as one row reads and writes it. Both functions take one of the key's channels."""

    load: Callable[[Value], Value]
    store: Callable[[Value, Value], None]
    prefetch: Callable[[Value, int], None] = lambda channel, sweep: None
    """Is called for each channel, in each of the row's sweeps over the block."""


class _Scan:
    """Writes the kernel of `scan_kernel`. A slot holds the blocks one after another, each as `[key_size, lanes]`."""

    def __init__(self, kernel: CpuKernel, isa: InstructionSet, op: Scan[TensorType]) -> None:
        """Declare the operands, the results and the scratch memory."""
        self._kernel = kernel
        self._code = kernel.code
        self._op = op
        self._query, self._key, self._value, self._log_decay, self._strength = (
            kernel.input_rows(rows.size(-1)) for rows in (op.query, op.key, op.value, op.log_decay, op.strength)
        )
        self._state = kernel.input(op.state, updated=True)
        self._slots = kernel.input(op.slots)
        self._skip = kernel.input(op.skip) if op.skip else None
        self._rates = kernel.input(op.rates) if op.rates else None
        self._result = kernel.output_rows(op.width)
        self._lanes = math.gcd(op.value_size, _REGISTERS_IN_A_BLOCK * isa.lanes)
        self._key_lanes = math.gcd(op.key_size, 2 * FLOATS_PER_CACHE_LINE)
        self._matrix = kernel.scratch(op.key_size, self._lanes)
        """The block's state, which stays in L1 for the whole run."""
        self._key_decays = kernel.scratch(op.key_size) if op.decays_by_key else None

    def emit(self) -> None:
        """Emit the kernel's body."""
        with _each_run(self._kernel, self._slots, self._op.width // self._lanes) as run:
            target = self._slots.load([run.first, TARGET_SLOT]).to(INDEX)
            is_decoding = (run.end - run.first).equals(1) & (run.source > -1) & (target > -1)
            with self._code.when(is_decoding):
                self._step(run.first, run.block * self._lanes, self._block_in_slots(run, target))
            with self._code.when(is_decoding.equals(0)):
                self._run_in_scratch(run)

    def _block_in_slots(self, run: _Run, target: Value) -> _Block:
        """One row waits on memory. So it works on the slots themselves, and fetches the next block all the while."""
        lanes = self._lanes
        size = self._op.key_size * lanes
        start = run.block * size
        sweeps = 2 if self._op.is_delta_rule else 1

        def prefetch(channel: Value, sweep: int) -> None:
            first = start + channel * lanes // sweeps + (size + sweep * size // sweeps)
            for line in range(0, lanes // sweeps, FLOATS_PER_CACHE_LINE):
                self._state.prefetch([run.source, first + line], from_memory=True)

        return _Block(
            load=lambda channel: self._state.load([run.source, start + channel * lanes], lanes),
            store=lambda channel, values: self._state.store([target, start + channel * lanes], values),
            prefetch=prefetch,
        )

    def _run_in_scratch(self, run: _Run) -> None:
        """Take any run through a copy of the block, and write that out after each row that has a target."""
        code = self._code
        op = self._op
        lanes = self._lanes
        block = _Block(
            load=lambda channel: self._matrix.load([channel, 0], lanes),
            store=lambda channel, values: self._matrix.store([channel, 0], values),
        )
        start = run.block * (op.key_size * lanes)
        with code.loop(0, op.key_size) as channel:
            index = start + channel * lanes
            for line in range(0, lanes, FLOATS_PER_CACHE_LINE):
                ahead = index + (_STATE_PREFETCHED_AHEAD + line)
                self._state.prefetch([run.source.max(0), ahead], from_memory=True)
            block.store(channel, _source_state(self._state, run, index, lanes))
        with code.loop(run.first, run.end) as row:
            self._step(row, run.block * lanes, block)
            with _if_target(self._slots, row) as target, code.loop(0, op.key_size) as channel:
                self._state.store([target, start + channel * lanes], block.load(channel))

    def _step(self, row: Value, column: Value, block: _Block) -> None:
        """Take one row into the block's state, and write its result."""
        code = self._code
        op = self._op
        lanes = self._lanes
        head = column // op.value_size
        first_channel = head // (op.heads // op.key_heads) * op.key_size
        query_start = first_channel + op.query_start
        key_start = first_channel + op.key_start
        self._prefetch(row + _ROWS_PREFETCHED_AHEAD, column, query_start, key_start)
        decay = self._decay(row, head, column)

        value = self._value.load([row, column + op.value_start], lanes)
        written = value
        if op.is_delta_rule:
            key_factor = self._inverse_length(self._key, row, key_start)
            written = (written - self._recalled(row, key_start, decay, block) * key_factor) * key_factor
        written *= self._strength.load([row, column], lanes) if op.rates else self._strength.load([row, head])

        read = [value * self._skip.load([column], lanes) if self._skip else value.like(0.0)]
        with code.loop(0, op.key_size, carry=read, unroll=2) as channel:
            added = written * self._key.load([row, key_start + channel])
            block.prefetch(channel, int(op.is_delta_rule))
            updated = block.load(channel).fma(self._decay_of(channel, column, decay), added)
            block.store(channel, updated)
            read[0] = updated.fma(self._query.load([row, query_start + channel]), read[0])
        if op.is_delta_rule:
            read[0] *= self._inverse_length(self._query, row, query_start) * op.query_scale
        self._result.store([row, column], read[0])

    def _prefetch(self, row: Value, column: Value, query_start: Value, key_start: Value) -> None:
        """Fetch a later row's inputs. They lie a whole row apart, where the CPU would not look."""
        for offset in range(0, self._op.key_size, FLOATS_PER_CACHE_LINE):
            self._query.prefetch([row, query_start + offset])
            self._key.prefetch([row, key_start + offset])
        for offset in range(0, self._lanes, FLOATS_PER_CACHE_LINE):
            self._value.prefetch([row, column + (self._op.value_start + offset)])
            self._result.prefetch([row, column + offset])

    def _decay(self, row: Value, head: Value, column: Value) -> Value:
        """Compute what `_decay_of` needs for a row: the head's decay, or with rates the columns' time steps."""
        op = self._op
        if op.rates:
            return self._log_decay.load([row, column], self._lanes)
        if not self._key_decays:
            return exp(self._log_decay.load([row, head]))
        for first in range(0, op.key_size, self._key_lanes):
            log_decays = self._log_decay.load([row, head * op.key_size + first], self._key_lanes)
            self._key_decays.store([first], exp(log_decays))
        return self._code.constant(1.0, F32)

    def _decay_of(self, channel: Value, column: Value, decay: Value) -> Value:
        """Return the factor for one row of the block's state."""
        if self._rates:
            return exp(decay * self._rates.load([channel, column], self._lanes))
        return self._key_decays.load([channel]) if self._key_decays else decay

    def _recalled(self, row: Value, key_start: Value, decay: Value, block: _Block) -> Value:
        """Return the key times the decayed state. Two sums take turns, so that neither waits for its last addition."""
        step = math.gcd(self._op.key_size, 2)
        sums = [self._code.constant(0.0, F32 * self._lanes)] * step
        with self._code.loop(0, self._op.key_size, step=step, carry=sums) as first:
            for offset in range(step):
                key = self._key.load([row, key_start + first + offset])
                if self._key_decays:
                    key *= self._key_decays.load([first + offset])
                block.prefetch(first + offset, 0)
                sums[offset] = block.load(first + offset).fma(key, sums[offset])
        return reduce(Value.__add__, sums) * decay

    def _inverse_length(self, vectors: Buffer, row: Value, start: Value) -> Value:
        squares = self._code.constant(0.0, F32 * self._key_lanes)
        for first in range(0, self._op.key_size, self._key_lanes):
            part = vectors.load([row, start + first], self._key_lanes)
            squares = part.fma(part, squares)
        length = (sum_of_lanes(squares) + LENGTH_EPSILON).apply("math.sqrt")
        return length.like(1.0) / length


def scan_kernel(name: str, isa: InstructionSet, op: Scan[TensorType]) -> str:
    """Return a kernel with the op's operands. Its results are the state, updated in place, and the rows."""
    kernel = CpuKernel(name, _LEADING)
    _Scan(kernel, isa, op).emit()
    return kernel.finish()
