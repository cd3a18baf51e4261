"""Divides a step's rows among requests, so that a heavy one slows a light one down only a little.

A request is all the jobs of one call: a batch, or the choices of one HTTP request. It is light while it decodes a few
sequences or feeds a short prompt, and its grammar is not slow. Otherwise it is heavy.
"""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

SHORT_PROMPT = 128
"""The longest prompt of a light request, in rows at the start of a context. Later rows count for more."""
_CHUNK_MULTIPLE = 32


class Demand(NamedTuple):
    """What a request could feed in this step."""

    rows: int
    sequences: int
    position: int
    """The position of its furthest sequence."""
    mask_cost: float
    """The largest `mask_cost` among its jobs."""


@dataclass(frozen=True)
class Fairness:
    """The policy that divides a step's rows, with the costs that it assumes."""

    shared_rows: int = 5
    """What a heavy request may add to the step of a single light one. It should about double that step's time."""
    attention_span: float = math.inf
    """The position at which a row's attention takes as long as its matrix products."""
    expects_newcomers: bool = False
    """Whether a step of late rows is kept as short as one of early rows, since a new request must wait for its end."""

    def shares(self, demands: Mapping[Hashable, Demand], rows: int) -> dict[Hashable, int]:
        """Return how many of a step's `rows` each request gets. What one does not need, the others share equally."""
        heavy = {request for request, demand in demands.items() if self.is_heavy(demand)}
        has_light = len(heavy) < len(demands)
        # With more requests the total throughput matters more, and a step is long anyway.
        heavy_budget = self.shared_rows * math.comb(len(demands), 2)
        shares = {}
        lightest_first = sorted(demands, key=lambda request: (request in heavy, demands[request].rows))
        for index, request in enumerate(lightest_first):
            demand = demands[request]
            equal_share = math.ceil(rows / (len(demands) - index))
            share = min(demand.rows, equal_share)
            if request in heavy and has_light:
                affordable_rows = math.ceil(heavy_budget / len(heavy) / self._row_cost(demand))
                share = min(share, affordable_rows)
            elif self.expects_newcomers:
                chunks = math.ceil(rows / self._row_cost(demand) / _CHUNK_MULTIPLE)
                share = min(share, chunks * _CHUNK_MULTIPLE)
            shares[request] = share
            rows -= share
        return shares

    def is_heavy(self, demand: Demand) -> bool:
        """Whether a request has a slow grammar, a long prompt or many sequences."""
        has_slow_grammar = demand.rows * demand.mask_cost > self.shared_rows
        if has_slow_grammar:
            return True
        is_long = demand.rows * self._row_cost(demand) > SHORT_PROMPT
        is_wide = demand.sequences > self.shared_rows
        return demand.rows > self.shared_rows and (is_long or is_wide)

    def _row_cost(self, demand: Demand) -> float:
        """Return the time of one of the request's rows, in rows at the start of a context."""
        return 1 + demand.position / self.attention_span + demand.mask_cost


def attention_span(parameters: int, layers: int) -> float:
    """Estimate `Fairness.attention_span` for a CPU, as twice the hidden size.

    A layer of a usual model has 12 times the square of the hidden size in parameters.
    """
    hidden_size = math.sqrt(parameters / (12 * max(1, layers)))
    return 2 * hidden_size
