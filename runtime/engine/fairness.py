"""Divides a step's rows among requests, so that a heavy one slows a light one down only a little.

A request is all the jobs of one call: a batch, or the choices of one HTTP request. It is light while it decodes a few
sequences or feeds a short prompt, and its grammar is not slow. Otherwise it is heavy.
"""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

SHORT_PROMPT = 128
"""In rows at the start of a context."""
_CHUNK_MULTIPLE = 32


class Demand(NamedTuple):
    """What a request could feed in this step."""

    rows: int
    sequences: int
    position: int
    """Of its furthest sequence."""
    mask_cost: float
    """The largest of its jobs'."""


@dataclass(frozen=True)
class Fairness:
    shared_rows: int = 5
    """What a heavy request may add to the step of a single light one. It should about double that step's time."""
    attention_span: float = math.inf
    """The position at which a row's attention takes as long as its matrix products."""
    expects_newcomers: bool = False
    """Whether a step of late rows is kept as short as one of early rows, since a new request must wait for its end."""

    def shares(self, demands: Mapping[Hashable, Demand], rows: int) -> dict[Hashable, int]:
        """How many of a step's rows each request gets. What one does not need goes to the others in equal parts."""
        heavy = {request for request, demand in demands.items() if self.is_heavy(demand)}
        # With more requests the total rate matters more, and a step is long anyway.
        pairs = math.comb(len(demands), 2)
        shares = {}
        by_need = sorted(demands, key=lambda request: (request in heavy, demands[request].rows))
        for index, request in enumerate(by_need):
            demand = demands[request]
            share = min(demand.rows, math.ceil(rows / (len(demands) - index)))
            if request in heavy and len(heavy) < len(demands):
                share = min(share, math.ceil(self.shared_rows * pairs / len(heavy) / self._row_cost(demand)))
            elif self.expects_newcomers:
                chunks = math.ceil(rows / self._row_cost(demand) / _CHUNK_MULTIPLE)
                share = min(share, chunks * _CHUNK_MULTIPLE)
            shares[request] = share
            rows -= share
        return shares

    def is_heavy(self, demand: Demand) -> bool:
        if demand.rows * demand.mask_cost > self.shared_rows:
            return True
        is_long = demand.rows * self._row_cost(demand) > SHORT_PROMPT
        return demand.rows > self.shared_rows and (is_long or demand.sequences > self.shared_rows)

    def _row_cost(self, demand: Demand) -> float:
        return 1 + demand.position / self.attention_span + demand.mask_cost


def attention_span(parameters: int, layers: int) -> float:
    """An estimate for a CPU: twice the hidden size of a usual model, whose layers have 12 times its square."""
    return 2 * math.sqrt(parameters / (12 * max(1, layers)))
