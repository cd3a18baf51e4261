"""Measures what decode steps cost on this machine, so that speculation drafts as many tokens as pay."""

from collections import deque
from statistics import median

_SAMPLES = 31
_LEAST_SAMPLES = 5
_STEPS_TO_FORGET = 128
"""A row's cost is forgotten after this many steps of one size, since a high one stops the drafts that measure it."""
_LEAST_ROW_COST = 1 / 16
_MOST_ROW_COST = 1.0


class RecentMedian:
    """The median of the latest samples, which a pause of the process does not move."""

    def __init__(self) -> None:
        self._samples: deque[float] = deque(maxlen=_SAMPLES)
        self._value: float | None = None

    def add(self, sample: float) -> None:
        self._samples.append(sample)
        self._value = None

    @property
    def value(self) -> float | None:
        """The median, or None until there are a few samples."""
        if self._value is None and len(self._samples) >= _LEAST_SAMPLES:
            self._value = median(self._samples)
        return self._value


class StepTimes:
    """The times of the decode steps of a certain number of sequences.

    A row's cost is taken from two steps in a row that differ in their rows. They have nearly the same context, and
    the same share of a busy machine.
    """

    def __init__(self) -> None:
        self.seconds = RecentMedian()
        self.row_cost = RecentMedian()
        """The time that one more row takes, as a share of the smaller step's."""
        self._last: tuple[int, float] | None = None
        self._steps_of_one_size = 0

    def add(self, rows: int, seconds: float) -> None:
        """Note a step with that many rows."""
        self.seconds.add(seconds)
        self._steps_of_one_size += 1
        if self._last and self._last[0] != rows:
            (few_rows, short), (many_rows, long) = sorted([self._last, (rows, seconds)])
            cost = (long / short - 1) / (many_rows - few_rows)
            self.row_cost.add(min(max(cost, _LEAST_ROW_COST), _MOST_ROW_COST))
            self._steps_of_one_size = 0
        elif self._steps_of_one_size == _STEPS_TO_FORGET:
            self.row_cost = RecentMedian()
        self._last = (rows, seconds)
