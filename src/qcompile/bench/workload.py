"""What to measure: synthetic tokens, a file of prompts, or one category of a suite."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from qcompile.errors import InputError, located
from qcompile.files import JsonObject
from qcompile.prompt_file import Entry
from qcompile.runtime.artifact.manifest import Manifest, read_language_model
from qcompile.runtime.artifact.paging import PAGE_SIZE, pages_for
from qcompile.runtime.engine.job_maker import JobMaker
from qcompile.runtime.engine.jobs import Generation
from qcompile.runtime.instance import shared_vocabulary

Request = tuple[list[int], JsonObject]
"""A prompt's token ids, and its sampling settings."""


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
        """Make a new job for each request, in lists of at most `batch`."""
        jobs = [maker.generation(tokens, settings) for tokens, settings in self.requests]
        for job in jobs:
            job.shareable = 0  # Every run has the same prompts, and must prefill them.
        return [jobs[first : first + self.batch] for first in range(0, len(jobs), self.batch)]


@dataclass(frozen=True)
class Workload:
    """The prompts and sizes to measure, for any artifact."""

    prompt_tokens: int
    new_tokens: int
    depth: int
    """The number of tokens in each sequence's KV cache before the timing starts."""
    batch: int
    threads: int
    runs: int
    seed: int = 0
    prompts: Sequence[Entry] = ()
    """Real prompts. Without any, the prompts are random tokens, and the answers greedy and of full length."""
    settings: JsonObject = field(default_factory=dict)
    device: str | None = None
    speculate: bool = True
    """Whether to speculate on real prompts. Answers to random tokens repeat, so drafts would flatter the model."""
    draft: Path | None = None

    def plan(self, folder: Path, manifest: Manifest) -> BenchmarkPlan:
        """Check this workload against an artifact, and turn its prompts into tokens."""
        longest = manifest.model.longest_context
        if self.draft:
            shared_vocabulary(folder, manifest, self.draft, read_language_model(self.draft))
        if self.prompts:
            maker = JobMaker(folder, manifest, longest)
            requests = [self._real_request(maker, entry) for entry in self.prompts]
            needed = max(len(tokens) + settings["max_new_tokens"] for tokens, settings in requests)
            context = min(longest, needed)
        else:
            context = self.depth + self.prompt_tokens + self.new_tokens
            if context > longest:
                raise InputError(
                    f"{folder} takes {longest} tokens, and --depth, --prompt-tokens and --new-tokens add up to "
                    f"{context}. Lower them"
                )
            requests = self._random_requests(manifest.model.vocabulary)
        return BenchmarkPlan(
            folder=folder,
            requests=requests,
            depth=self.depth,
            batch=min(self.batch, len(requests)),
            threads=self.threads,
            runs=self.runs,
            context=context,
            device=self.device,
            draft=self.draft,
        )

    def _random_requests(self, vocabulary: int) -> list[Request]:
        shape = (self.batch, self.depth + self.prompt_tokens)
        prompts = np.random.default_rng(self.seed).integers(0, vocabulary, shape).tolist()
        settings = {
            "max_new_tokens": self.new_tokens,
            "ignore_eos": True,
            "temperature": 0,
            "repetition_penalty": 1,
            "speculate": False,
        }
        return [(tokens, settings) for tokens in prompts]

    def _real_request(self, maker: JobMaker, entry: Entry) -> Request:
        """Tokenize a prompt. Its own settings override its category's, and those the command line's."""
        settings = {"max_new_tokens": self.new_tokens, "seed": self.seed, "speculate": self.speculate}
        overrides = self.settings | entry.settings
        settings |= {name: value for name, value in overrides.items() if value is not None}
        with located(entry.place):
            job = maker.generation(entry.prompt, settings)
            if job.done:
                raise InputError("max_new_tokens is 0, so there is nothing to measure. Raise it")
        return job.tokens, settings | {"system": None, "raw": None}  # The tokens already reflect these two.
