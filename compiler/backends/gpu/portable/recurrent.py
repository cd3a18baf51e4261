"""The kernels of the recurrent ops, for every GPU. A slot is `[history, channels]` or `[key_size, columns]`."""

import math
from functools import reduce

from qcompile.compiler.backends.gpu.common.kernel import THREADS, FlatArray, GpuKernel
from qcompile.compiler.backends.gpu.common.platforms import Platform
from qcompile.compiler.backends.gpu.portable.matvec import dot
from qcompile.compiler.mlir.builder import F32, INDEX, Index, Value
from qcompile.compiler.mlir.functions import activate, plain_exp
from qcompile.compiler.mlir.tensors import TensorType
from qcompile.compiler.ops.recurrent import LENGTH_EPSILON, CausalConvolution, Scan
from qcompile.compiler.weights.layout import ceil_div
from qcompile.runtime.artifact.step import END_ROW, FIRST_ROW, SLOT_COLUMNS, SOURCE_SLOT, TARGET_SLOT

_LEADING = (1, None)
_MOST_CHANNELS_PER_THREAD = 32
"""How much of a column's state a thread keeps in its registers. Other threads take the rest."""
_MOST_COLUMNS = 32


def _slot_column(slots: FlatArray, row: Value, column: int) -> Value:
    return slots[row * len(SLOT_COLUMNS) + column].to(INDEX)


def _source_state(state: FlatArray, size: int, source: Value, index: Value) -> Value:
    return (source > -1).select(state[source.max(0) * size + index], 0.0)


def convolution_kernel(name: str, platform: Platform, op: CausalConvolution[TensorType]) -> str:
    """Return a kernel with the op's operands. Its results are the state, updated in place, and the rows.

    A thread has one channel of one row. Only a run of one row writes the slot that it reads, so no thread reads what
    another writes.
    """
    kernel = GpuKernel(name, platform, _LEADING)
    code = kernel.code
    source_width = op.rows.size(-1)
    rows = kernel.input_rows(source_width)
    weight = kernel.input(op.weight)
    state = kernel.input(op.state, updated=True)
    slots = kernel.input(op.slots)
    bias = kernel.input(op.bias) if op.bias else None
    result = kernel.output_rows(op.channels)
    channel = kernel.workgroup(0) * THREADS + kernel.thread
    row = kernel.workgroup(1)

    with code.when(channel < op.channels):
        first, source, target = (_slot_column(slots, row, each) for each in (FIRST_ROW, SOURCE_SLOT, TARGET_SLOT))
        window = []
        for age in range(op.history + 1):
            rows_back = op.history - age
            in_run = rows[(row.max(first + rows_back) - rows_back) * source_width + channel + op.rows_start]
            place = (row - first + age).min(op.history - 1) * op.channels + channel
            window.append((first + rows_back <= row).select(in_run, _source_state(state, op.state_size, source, place)))
        taps = [weight[channel + tap * op.channels] for tap in range(op.taps)]
        total = dot(window[:: op.dilation], taps, bias[channel] if bias else code.constant(0.0, F32))
        result[row * op.channels + channel] = activate(op.activation, total) if op.activation else total
        with code.when(target > -1):
            for age, value in enumerate(window[1:]):
                state[target * op.state_size + channel + age * op.channels] = value
    return kernel.finish(ceil_div(op.channels, THREADS), kernel.host_rows())


class _Scan:
    """Writes the kernel of `scan_kernel`.

    A workgroup takes some columns of one head through all the rows of a run. A thread keeps a *part* of one column's
    state in its registers: some of the key's channels. The parts' sums meet in workgroup memory, once for each row,
    since the result can be had from the state before the row::

        query @ (S + outer(key, written)) = query @ S + (query @ key) * written
    """

    def __init__(self, name: str, platform: Platform, op: Scan[TensorType]) -> None:
        """Declare the operands, the results and the workgroup memory."""
        self._op = op
        self._channels = max(count for count in range(1, _MOST_CHANNELS_PER_THREAD + 1) if op.key_size % count == 0)
        self._parts = op.key_size // self._channels
        self.columns = math.gcd(op.value_size, _MOST_COLUMNS)
        while self.columns % 2 == 0 and self.columns * self._parts > THREADS:
            self.columns //= 2
        self.kernel = kernel = GpuKernel(name, platform, _LEADING, threads=self.columns * self._parts)
        self._code = kernel.code
        self._query, self._key, self._value, self._log_decay, self._strength = (
            kernel.input_rows(rows.size(-1)) for rows in (op.query, op.key, op.value, op.log_decay, op.strength)
        )
        self._state = kernel.input(op.state, updated=True)
        self._slots = kernel.input(op.slots)
        self._skip = kernel.input(op.skip) if op.skip else None
        self._rates = kernel.input(op.rates) if op.rates else None
        self._result = kernel.output_rows(op.width)

        self._column = kernel.workgroup(0) * self.columns + kernel.thread % self.columns
        self._head = self._column // op.value_size
        self._first_channel = kernel.thread // self.columns * self._channels
        self._sum_count = 5 if op.is_delta_rule else 2
        # Rows take turns at two halves, so that one barrier a row is enough.
        self._sums = kernel.shared(2 * self._sum_count * kernel.threads) if self._parts > 1 else None

    def emit(self) -> None:
        """Emit the kernel's body. Only the workgroups of a run's first row have work."""
        code = self._code
        size = self._op.state_size
        first = self.kernel.workgroup(1)
        places = [(self._first_channel + offset) * self._op.width + self._column for offset in range(self._channels)]
        with code.when(_slot_column(self._slots, first, FIRST_ROW).equals(first)):
            source = _slot_column(self._slots, first, SOURCE_SLOT)
            rates = [self._rates[place] for place in places] if self._rates else []
            state = [_source_state(self._state, size, source, place) for place in places]
            with code.loop(first, _slot_column(self._slots, first, END_ROW), carry=state) as row:
                state[:] = self._step(row, self._decayed(state, row, rates))
                target = _slot_column(self._slots, row, TARGET_SLOT)
                with code.when(target > -1):
                    for place, value in zip(places, state, strict=True):
                        self._state[target * size + place] = value

    def _decayed(self, state: list[Value], row: Value, rates: list[Value]) -> list[Value]:
        op = self._op
        if op.rates:
            step = _in_row(self._log_decay, row, self._column)
            decays = [plain_exp(step * rate) for rate in rates]
        elif op.decays_by_key:
            decays = [plain_exp(each) for each in self._own_channels(self._log_decay, row, self._head * op.key_size)]
        else:
            decays = [plain_exp(_in_row(self._log_decay, row, self._head))] * len(state)
        return [value * decay for value, decay in zip(state, decays, strict=True)]

    def _step(self, row: Value, state: list[Value]) -> list[Value]:
        """Write a row's result, and return the state after it. `state` has decayed already."""
        op = self._op
        head_start = self._head // (op.heads // op.key_heads) * op.key_size
        query = self._own_channels(self._query, row, head_start + op.query_start)
        key = self._own_channels(self._key, row, head_start + op.key_start)
        written = _in_row(self._value, row, self._column + op.value_start)
        strength = _in_row(self._strength, row, self._column if op.rates else self._head)

        pairs = [(query, state), (query, key), (key, state), (query, query), (key, key)][: self._sum_count]
        zero = self._code.constant(0.0, F32)
        read, overlap, *others = self._over_parts([dot(left, right, zero) for left, right in pairs], row)
        query_factor = zero.like(1.0)
        if op.is_delta_rule:
            recalled, *squares = others
            query_factor, key_factor = ((each + LENGTH_EPSILON).apply("math.rsqrt") for each in squares)
            written = (written - recalled * key_factor) * key_factor
        if self._skip:
            read = self._skip[self._column].fma(written, read)
        written *= strength
        with self._code.when(self.kernel.thread < self.columns):
            self._result[row * op.width + self._column] = overlap.fma(written, read) * query_factor * op.query_scale
        return [channel.fma(written, value) for channel, value in zip(key, state, strict=True)]

    def _own_channels(self, vectors: FlatArray, row: Value, start: Value) -> list[Value]:
        return [_in_row(vectors, row, start + self._first_channel + offset) for offset in range(self._channels)]

    def _over_parts(self, own_sums: list[Value], row: Value) -> list[Value]:
        """Add up each of the sums over all the threads of this column."""
        kernel = self.kernel
        if not self._sums:
            return own_sums
        starts = [(row % 2 * self._sum_count + index) * kernel.threads for index in range(self._sum_count)]
        for start, value in zip(starts, own_sums, strict=True):
            self._sums[start + kernel.thread] = value
        kernel.barrier()
        threads = [kernel.thread % self.columns + part * self.columns for part in range(self._parts)]
        return [reduce(Value.__add__, [self._sums[start + thread] for thread in threads]) for start in starts]


def _in_row(rows: FlatArray, row: Value, column: Index) -> Value:
    return rows[row * rows.shape[-1] + column]


def scan_kernel(name: str, platform: Platform, op: Scan[TensorType]) -> str:
    """Return a kernel with the op's operands. Its results are the state, updated in place, and the rows."""
    scan = _Scan(name, platform, op)
    scan.emit()
    return scan.kernel.finish(op.width // scan.columns, scan.kernel.host_rows())
