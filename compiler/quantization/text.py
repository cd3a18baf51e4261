"""The tokens to calibrate on: from the user's file, or written by the model itself."""

import logging
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from qcompile.compiler.quantization.kept import kept
from qcompile.errors import InputError, located
from qcompile.progress import progress_bar
from qcompile.prompt_file import Entry
from qcompile.runtime.artifact.manifest import Source
from qcompile.runtime.instance import Instance
from qcompile.runtime.text.prompts import PromptEncoder
from qcompile.windows import cut_windows, joined_text

WINDOWS = 16
_PLAIN_SAMPLING = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "ignore_eos": True}
"""The settings that sample from the model's probabilities as they stand."""


def windows_from(documents: Sequence[Entry], encoder: PromptEncoder, length: int) -> NDArray[np.int64]:
    """Cut the documents into `WINDOWS` equal pieces, and return a window of `length` tokens from each."""
    text = joined_text(documents, encoder)
    boundaries = [index * len(text) // WINDOWS for index in range(WINDOWS + 1)]
    pieces = [text[start:end] for start, end in pairwise(boundaries)]
    with located("--calibration"):
        windows = cut_windows(encoder, pieces, 1, length)
    if len(windows) < WINDOWS // 2:
        message = "the calibration text gives only %d tokens. About %d give better results"
        logging.getLogger("qcompile").warning(message, windows.size, WINDOWS * length)
    return windows


def cached_windows(
    source: Source, adapter: str | None, length: int, write: Callable[[], NDArray[np.int64]]
) -> NDArray[np.int64]:
    """Return the text that this model has written for an earlier compile, or else `write` it and keep it."""
    model = msgspec.structs.replace(source, requested_revision=None)
    return kept("the model's own text", [model, adapter, WINDOWS, length], write)


def written_windows(artifact: Path, length: int) -> NDArray[np.int64]:
    """Have the model in `artifact` write `WINDOWS` windows of `length` tokens, each from a random first token."""
    instance = Instance(artifact, threads=None, context=length, cache_tokens=WINDOWS * length)
    opening = instance.jobs.encoder.opening_tokens
    if length < len(opening) + 2:
        raise InputError(f"a context of {length} tokens is too short to calibrate. Drop the options that need it")
    vocabulary = instance.manifest.model.vocabulary
    first_tokens = np.random.default_rng(0).integers(vocabulary, size=WINDOWS)
    jobs = [
        instance.jobs.generation([*opening, token], _PLAIN_SAMPLING, {"max_new_tokens": length, "seed": seed})
        for seed, token in enumerate(first_tokens)
    ]
    with progress_bar("write text", WINDOWS * length, " tokens") as bar:
        for _ in instance.engine.run(jobs):
            written = sum(len(job.tokens) for job in jobs)
            bar.update(written - bar.n)
    return np.array([job.tokens for job in jobs])
