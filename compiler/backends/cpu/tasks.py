"""How a kernel's work is cut into tasks. It is decided at run time, so one vmfb fills 2 cores or 64."""

from dataclasses import dataclass

from qcompile.compiler.mlir.builder import Value

_ROW_STEP, _USUAL_ROWS = 16, 64
_TALL_TASKS_PER_WORKER = 16
_MOST_SLICED_ROWS = 2


@dataclass(frozen=True)
class Task:
    part: Value
    first: Value
    end: Value
    """Its rows are `first` up to `end`."""
    is_slice: Value
    slice: Value


@dataclass(frozen=True)
class Split:
    """A task is one of `parts` for up to `most_rows` rows.

    It has more than the usual rows only if each worker still gets many tasks, so that all end together. Where workers
    would be idle, tasks get fewer rows, or, with hardly any rows, a part is cut into `slices`.
    """

    parts: int
    most_rows: int
    slices: int = 1

    def _rows(self, rows: Value, workers: Value) -> Value:
        share = rows * self.parts // workers
        usual = ((share // _ROW_STEP).max(1) * _ROW_STEP).min(min(self.most_rows, _USUAL_ROWS))
        if self.most_rows <= _USUAL_ROWS:
            return usual
        return (share < self.most_rows * _TALL_TASKS_PER_WORKER).select(usual, self.most_rows)

    def _slices(self, rows: Value, workers: Value) -> Value:
        return ((rows <= _MOST_SLICED_ROWS) & (workers > self.parts)).select(rows.like(self.slices), 1)

    def count(self, rows: Value, workers: Value) -> Value:
        return rows.ceil_div(self._rows(rows, workers)) * self.parts * self._slices(rows, workers)

    def task(self, index: Value, rows: Value, workers: Value) -> Task:
        step, slices = self._rows(rows, workers), self._slices(rows, workers)
        whole = index // slices
        first = whole // self.parts * step
        return Task(whole % self.parts, first, (first + step).min(rows), slices > 1, index % slices)
