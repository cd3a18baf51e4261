"""How a kernel's work is cut into tasks. It is decided at run time, so one vmfb fills 2 cores or 64."""

from dataclasses import dataclass

from qcompile.compiler.mlir.builder import Index, Value

FEW_ROWS = 8
"""Up to this many rows, a matmul mostly waits on memory."""

_ROW_STEP = 16
"""A task's height is a multiple of this, unless the kernel allows fewer rows."""
_USUAL_ROWS = 64
_TALL_TASKS_PER_WORKER = 16
"""Tasks get more than the usual rows only if each worker is left with this many, so that all end together."""
_MOST_SLICED_ROWS = 2
_UNEVEN_TASKS_PER_WORKER = 4
"""With fewer than this, tasks of uneven cost are sliced."""
_MOST_SHARES_PER_WORKER = 32
_SHARES_PER_WORKER_WITH_FEW_ROWS = 6
_LEAST_STREAMED_BYTES = 256 << 10
"""The least weights in a share. Prefetches run past a share's end, and fetch what another worker reads too."""


@dataclass(frozen=True, kw_only=True)
class Task:
    """One part of the work, for the rows from `first` up to `end`."""

    part: Value
    first: Value
    end: Value
    is_slice: Value
    """Whether it is only a slice of that part."""
    slice: Value
    """The index of that slice."""


@dataclass(frozen=True, kw_only=True)
class TaskGrid:
    """Cuts a kernel's work into tasks, by parts and by rows.

    Where workers would be idle, tasks get fewer rows, or, with hardly any rows, each part is cut into slices.
    """

    parts: Index = 1
    """How many pieces the work on one row has, such as blocks of columns or heads."""
    most_rows: int
    """The most rows that a task may have."""
    slices: int = 1
    """How many slices a part can be cut into."""
    uneven: bool = False
    """Whether tasks differ much in cost. Then the last rows and the first slices should be the costliest."""
    streamed_bytes: int = 0
    """How many bytes of weights one row's parts read together."""
    rows_share_weights: bool = True
    """Whether all rows read the same such bytes."""

    def count(self, rows: Value, workers: Value) -> Value:
        """Emit the number of tasks."""
        return self._unsliced_count(rows, workers) * self._slices_per_part(rows, workers)

    def shares(self, rows: Value, workers: Value) -> Value:
        """Emit the number of shares that the tasks are dealt into. A worker takes a share whenever it is free."""
        per_worker = workers.like(_SHARES_PER_WORKER_WITH_FEW_ROWS)
        if self.streamed_bytes:
            streams = workers.like(1) if self.rows_share_weights else rows
            worthwhile = streams * self.streamed_bytes // _LEAST_STREAMED_BYTES // workers
            per_worker = worthwhile.max(1).min(_MOST_SHARES_PER_WORKER)
        per_worker = (rows <= FEW_ROWS).select(per_worker, _MOST_SHARES_PER_WORKER)
        return self.count(rows, workers).min(per_worker * workers)

    def task(self, index: Value, rows: Value, workers: Value) -> Task:
        """Emit the task with that index. Parts vary faster than rows. Slices vary fastest, or slowest if `uneven`."""
        height = self._rows_per_task(rows, workers)
        slices = self._slices_per_part(rows, workers)
        if self.uneven:
            unsliced_count = self._unsliced_count(rows, workers)
            unsliced_index = unsliced_count - 1 - index % unsliced_count  # The costliest start first.
            slice = index // unsliced_count
        else:
            unsliced_index = index // slices
            slice = index % slices
        first = unsliced_index // self.parts * height
        return Task(
            part=unsliced_index % self.parts,
            first=first,
            end=(first + height).min(rows),
            is_slice=slices > 1,
            slice=slice,
        )

    def _unsliced_count(self, rows: Value, workers: Value) -> Value:
        return rows.ceil_div(self._rows_per_task(rows, workers)) * self.parts

    def _rows_per_task(self, rows: Value, workers: Value) -> Value:
        rows_per_worker = rows * self.parts // workers
        in_whole_steps = (rows_per_worker // _ROW_STEP).max(1) * _ROW_STEP
        usual = in_whole_steps.min(min(self.most_rows, _USUAL_ROWS))
        if self.most_rows <= _USUAL_ROWS:
            return usual
        too_few_tall_tasks = rows_per_worker < self.most_rows * _TALL_TASKS_PER_WORKER
        return too_few_tall_tasks.select(usual, self.most_rows)

    def _slices_per_part(self, rows: Value, workers: Value) -> Value:
        if self.uneven:
            is_sliced = self._unsliced_count(rows, workers) < workers * _UNEVEN_TASKS_PER_WORKER
        else:
            is_sliced = (rows <= _MOST_SLICED_ROWS) & (workers > self.parts)
        return is_sliced.select(rows.like(self.slices), 1)
