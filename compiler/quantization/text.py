"""The tokens to calibrate on: from the user's file, or written by the model itself."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from qcompile.errors import InputError, located
from qcompile.progress import progress_bar
from qcompile.prompt_file import Entry
from qcompile.runtime.instance import Instance
from qcompile.runtime.text.prompts import PromptEncoder
from qcompile.windows import cut_windows, joined_text

WINDOWS = 16


def windows_from(documents: Sequence[Entry], encoder: PromptEncoder, length: int) -> NDArray[np.int64]:
    """One window from each sixteenth of the text."""
    text = joined_text(documents, encoder)
    pieces = [text[at * len(text) // WINDOWS : (at + 1) * len(text) // WINDOWS] for at in range(WINDOWS)]
    with located("--calibration"):
        windows = cut_windows(encoder, pieces, 1, length)
    if len(windows) < WINDOWS // 2:
        message = "the calibration text gives only %d tokens. About %d give better results"
        logging.getLogger("qcompile").warning(message, windows.size, WINDOWS * length)
    return windows


def written_windows(artifact: Path, length: int) -> NDArray[np.int64]:
    """Each window goes on from a token of its own, sampled as the model's probabilities stand."""
    instance = Instance(artifact, None, length, WINDOWS * length)
    start, vocabulary = instance.jobs.encoder.opening_tokens, instance.manifest.model.vocabulary
    if length < len(start) + 2:
        raise InputError(f"a context of {length} tokens is too short to calibrate. Drop the options that need it")
    settings = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "ignore_eos": True}
    jobs = [
        instance.jobs.generation([*start, token], settings, {"max_new_tokens": length, "seed": seed})
        for seed, token in enumerate(np.random.default_rng(0).integers(vocabulary, size=WINDOWS))
    ]
    with progress_bar("write text", WINDOWS * length, " tokens") as bar:
        for _ in instance.engine.run(jobs):
            bar.update(sum(len(job.tokens) for job in jobs) - bar.n)
    return np.array([job.tokens for job in jobs])
