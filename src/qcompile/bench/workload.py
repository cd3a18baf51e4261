"""What to measure: synthetic tokens, a file of prompts, or one category of a suite."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from qcompile.errors import InputError, located
from qcompile.prompt_file import Entry
from qcompile.runtime.artifact.manifest import Manifest, read_language_model
from qcompile.runtime.artifact.paging import PAGE_SIZE, pages_for
from qcompile.runtime.engine.job_maker import JobMaker
from qcompile.runtime.engine.jobs import Generation
from qcompile.runtime.instance import shared_vocabulary

Request = tuple[list[int], dict[str, Any]]
"""Token ids, and their settings."""


@dataclass(frozen=True)
class BenchmarkPlan:
    """A workload as one artifact sees it, checked and ready to send to another process."""

    folder: Path
    requests: list[Request]
    depth: int
    batch: int
    threads: int
    runs: int
    context: int
    device: str | None
    draft: Path | None

    @property
    def speculates(self) -> bool:
        return any(settings["speculate"] for _, settings in self.requests)

    @property
    def cache_tokens(self) -> int:
        return self.batch * pages_for(self.context) * PAGE_SIZE

    def batches(self, maker: JobMaker) -> list[list[Generation]]:
        jobs = [maker.generation(tokens, settings) for tokens, settings in self.requests]
        for job in jobs:
            job.shareable = 0  # Every run has the same prompts, and must prefill them.
        return [jobs[first : first + self.batch] for first in range(0, len(jobs), self.batch)]


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int
    new_tokens: int
    depth: int
    batch: int
    threads: int
    runs: int
    seed: int = 0
    prompts: Sequence[Entry] = ()
    """If there are none, the prompts are random tokens, and the answers greedy and of full length."""
    settings: dict[str, Any] = field(default_factory=dict)
    device: str | None = None
    speculate: bool = True
    """On real prompts. The answers to random tokens repeat themselves, so guessing them would flatter the model."""
    draft: Path | None = None

    def plan(self, folder: Path, manifest: Manifest) -> BenchmarkPlan:
        longest = manifest.model.longest_context
        if self.draft:
            shared_vocabulary(folder, manifest, self.draft, read_language_model(self.draft))
        if self.prompts:
            maker = JobMaker(folder, manifest, longest)
            requests = [self._real(maker, entry) for entry in self.prompts]
            context = min(longest, max(len(tokens) + settings["max_new_tokens"] for tokens, settings in requests))
        else:
            context = self.depth + self.prompt_tokens + self.new_tokens
            if context > longest:
                raise InputError(
                    f"{folder} takes {longest} tokens, and --depth, --prompt-tokens and --new-tokens add up to "
                    f"{context}. Lower them"
                )
            shape = (self.batch, self.depth + self.prompt_tokens)
            prompts = np.random.default_rng(self.seed).integers(0, manifest.model.vocabulary, shape).tolist()
            plain = {"max_new_tokens": self.new_tokens, "ignore_eos": True, "temperature": 0, "repetition_penalty": 1}
            requests = [(tokens, plain | {"speculate": False}) for tokens in prompts]
        batch = min(self.batch, len(requests))
        return BenchmarkPlan(
            folder, requests, self.depth, batch, self.threads, self.runs, context, self.device, self.draft
        )

    def _real(self, maker: JobMaker, entry: Entry) -> Request:
        settings = {"max_new_tokens": self.new_tokens, "seed": self.seed, "speculate": self.speculate}
        settings |= {name: value for name, value in (self.settings | entry.settings).items() if value is not None}
        with located(entry.place):
            job = maker.generation(entry.prompt, settings)
            if job.done:
                raise InputError("max_new_tokens is 0, so there is nothing to measure. Raise it")
        return job.tokens, settings | {"system": None, "raw": None}  # These two are in the tokens now.
