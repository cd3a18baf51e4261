"""The engine for a CPU build that samples tokens itself, so that most steps' logits never reach Python."""

import time
from collections.abc import Sequence
from typing import Protocol

from qcompile.runtime.engine.batch import Batch, Part, batch_of
from qcompile.runtime.engine.loop import Engine, Picks, Step, StepLimits
from qcompile.runtime.engine.rolling_state import RollingState
from qcompile.runtime.sampling.sampler import Choice, Logits


class PickingStep(Step, Protocol):
    """A model whose steps can end in sampling."""

    def pick(self, batch: Batch, choices: Sequence[Choice]) -> tuple[Picks, Logits]:
        """Run a step. Its first logit rows give tokens by the `choices`, which have no masks, and the rest logits."""
        ...


class PickingEngine(Engine):
    """An engine that leaves to the model the sampling of each job that `samples_plainly`."""

    def __init__(self, model: PickingStep, pages: int, limits: StepLimits, rolling: RollingState | None = None) -> None:
        super().__init__(model, pages, limits=limits, rolling=rolling)
        self._device = model

    def _run(self, parts: list[Part]) -> None:
        picking: list[Part] = []
        fetching: list[Part] = []
        choices: list[Choice] = []
        for part in parts:
            if part.job.samples_plainly and part.wanted_rows:
                picking.append(part)
                choices += part.job.choices(part.end, part.draft_tokens)
            else:
                fetching.append(part)
        batch = batch_of(picking + fetching)
        start = time.perf_counter()
        picks, logits = self._device.pick(batch, choices)
        self._note_time(parts, batch, time.perf_counter() - start)
        self._deliver(picking, picks)
        self._deliver(fetching, logits)
