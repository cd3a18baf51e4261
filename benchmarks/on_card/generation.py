"""Times our engine through `generate`, on fresh random prompts and without speculation."""

import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import numpy as np

import qcompile
from on_card.workloads import REPEATS, MeasurementError, Workload
from qcompile.runtime.artifact.manifest import read_manifest
from qcompile.runtime.artifact.paging import PAGE_SIZE, pages_for
from qcompile.runtime.artifact.state_sizes import choose_context

_LEAST_PROMPT_ROWS = 128
"""A step on any device has room for this many rows of prompts, beside the sequences that decode."""


def _head_start(workload: Workload) -> int:
    """Return an upper bound on the steps by which a batch's first sequence can be ahead of its last."""
    if workload.sequences == 1:
        return 0
    return workload.sequences * workload.prompt_tokens // _LEAST_PROMPT_ROWS + 1


def cache_tokens_for(workload: Workload) -> int:
    length = workload.prompt_tokens + workload.decode_steps + _head_start(workload) + 1
    return workload.sequences * (pages_for(length) + 1) * PAGE_SIZE  # The scheduler keeps a page spare for each.


class Timer:
    """An artifact loaded on one device, with a KV cache that is large enough for all these workloads."""

    def __init__(self, artifact: Path, device: str, workloads: Sequence[Workload]) -> None:
        context = choose_context(read_manifest(artifact), None)
        cache_tokens = max(context, *map(cache_tokens_for, workloads))
        self._model = qcompile.load(artifact, cache_tokens=cache_tokens, device=device)
        self._random = np.random.default_rng(0)
        self._warmed_up: set[Workload] = set()

    def facts(self) -> dict[str, str]:
        placement = self._model._instance.placement
        return {"device": placement.device, "gpu": placement.gpu.model, "build": placement.build.options.architecture}

    def tokens_per_s(self, workload: Workload) -> float:
        """Return the median rate of a few runs, after a warm-up the first time."""
        if workload not in self._warmed_up:
            self._once(workload)
            self._warmed_up.add(workload)
        return median(self._once(workload) for _ in range(REPEATS))

    def fresh_prompts(self, workload: Workload) -> list[list[int]]:
        vocabulary = self._model._instance.manifest.model.vocabulary
        return self._random.integers(0, vocabulary, (workload.sequences, workload.prompt_tokens)).tolist()

    def generate(self, workload: Workload, prompts: list[list[int]], lengths: Sequence[int]) -> list[qcompile.Result]:
        requests = [{"prompt": each, "max_new_tokens": length} for each, length in zip(prompts, lengths, strict=True)]
        sampling = {"temperature": 0.8, "top_p": 0.95, "top_k": 0} if workload.uses_top_p else {"temperature": 0}
        results = self._model.generate(requests, ignore_eos=True, speculate=False, repetition_penalty=1, **sampling)
        if [len(result.tokens) for result in results] != list(lengths):
            raise MeasurementError(f"the model's context of {self._model.context} is too short for it")
        return results

    def _once(self, workload: Workload) -> float:
        prompts = self.fresh_prompts(workload)
        if not workload.decode_steps:
            start = time.perf_counter()
            (result,) = self.generate(workload, prompts, [1])
            seconds = time.perf_counter() - start
            # By chance, an earlier prompt may have begun with the same token.
            return (result.prompt_tokens - result.cached_tokens) / seconds

        # The last sequence starts last. The others get more tokens, so that each of its steps has all of them.
        length = workload.decode_steps + 1
        lengths = [length + _head_start(workload)] * (workload.sequences - 1) + [length]
        *others, last = (result.timings for result in self.generate(workload, prompts, lengths))
        if any(other.total_s < last.total_s for other in others):
            raise MeasurementError("the sequences did not all decode together")
        return workload.sequences * last.decode_tokens_per_s
