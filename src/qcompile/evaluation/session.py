"""Runs each artifact over the text, beside its source model."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from qcompile.compiler.pipelines.driver import find_model
from qcompile.compiler.sources.adapter import find_adapter
from qcompile.errors import InputError, ModelError, located
from qcompile.evaluation.reference import Reference
from qcompile.evaluation.scores import score
from qcompile.files import JsonObject
from qcompile.progress import progress_bar
from qcompile.prompt_file import Entry, read_documents
from qcompile.report import artifact_names, sizes_of
from qcompile.runtime.artifact.manifest import Manifest, read_language_model
from qcompile.runtime.artifact.paging import PAGE_SIZE, cache_bytes
from qcompile.runtime.devices.placement import place
from qcompile.runtime.instance import Instance, choose_threads
from qcompile.runtime.model import Model
from qcompile.runtime.text.prompts import PromptEncoder
from qcompile.windows import WINDOW_TOKENS, cut_windows, joined_text

DEFAULT_WINDOWS = 8

Report = JsonObject
"""The result for one artifact, as `qcompile eval --json` prints it."""


@dataclasses.dataclass(frozen=True)
class _Comparison:
    """One artifact, checked, with the windows to score and the model to compare it with."""

    folder: Path
    manifest: Manifest
    windows: NDArray[np.int64]
    reference: Reference


def text_windows(folder: Path, manifest: Manifest, text: Sequence[Entry], count: int | None) -> NDArray[np.int64]:
    """Cut the text into exactly `count` windows of the artifact's tokens, or else into up to the default number."""
    encoder = PromptEncoder(folder, manifest)
    length = min(WINDOW_TOKENS, manifest.model.context)
    joined = joined_text(text, encoder)
    with located("--text"):
        windows = cut_windows(encoder, [joined], count or DEFAULT_WINDOWS, length)
    if count and len(windows) < count:
        raise InputError(f"the text fills {len(windows)} windows, not {count}. Lower --windows, or give more text")
    return windows


def reference_of(manifest: Manifest, other: str | None = None) -> Reference:
    """Return the artifact's source model with its adapter, unless `other` names another model."""
    source = manifest.source
    adapter = find_adapter(manifest.adapter) if manifest.adapter else None
    if adapter and adapter.digest != manifest.recipe.lora:
        logging.getLogger("qcompile").warning("the adapter %s has changed since the compile", adapter.name)
    if other is not None:
        reference = Reference(find_model(other, None), adapter)
    else:
        try:
            reference = Reference(find_model(source.model, source.revision), adapter)
        except ModelError as error:
            raise ModelError(f"cannot find the source model: {error}. --reference MODEL names it") from error
        if reference.identity.files != source.files:
            logging.getLogger("qcompile").warning("files in %s have changed since the compile", source.model)

    vocabulary = reference.settings.get("vocab_size", manifest.model.vocabulary)
    adapter_may_add_tokens = adapter is not None and other is None
    if vocabulary != manifest.model.vocabulary and not adapter_may_add_tokens:
        raise InputError(f"{reference.identity.model} has another vocabulary than the artifact. Use its source model")
    return reference


def evaluate(
    artifacts: Sequence[Path],
    text: Path,
    count: int | None,
    other: str | None,
    threads: int | None,
    device: str | None,
    layers: bool,
) -> list[Report]:
    """Score each artifact on `count` windows of a text file, and return its report.

    `other` names a reference model other than the artifact's source. `layers` adds a ranking of the matrices.
    """
    threads = choose_threads(threads)
    documents = read_documents(text)
    comparisons = []
    for folder in artifacts:  # Whatever is wrong is said before the long work starts.
        manifest = read_language_model(folder)
        place(folder, manifest, device)
        if layers and manifest.recipe.imported:
            raise InputError(f"{folder} was quantized elsewhere, so its layers have no originals here. Drop --layers")
        windows = text_windows(folder, manifest, documents, count)
        reference = reference_of(manifest, other)
        comparisons.append(_Comparison(folder=folder, manifest=manifest, windows=windows, reference=reference))

    reports = []
    for name, comparison in zip(artifact_names(artifacts), comparisons, strict=True):
        if comparison.manifest.recipe.imported and other is None:
            message = "%s is compared with its own quantized checkpoint. --reference MODEL names the original"
            logging.getLogger("qcompile").warning(message, name)
        report = _report(name, comparison, text, threads, device)
        if layers:
            from qcompile.evaluation.layers import rank_layers  # It needs torch, which saved results do not.

            report["layers"] = rank_layers(
                comparison.folder, comparison.manifest, comparison.reference, comparison.windows
            )
        reports.append(report)
    return reports


def _report(name: str, comparison: _Comparison, text: Path, threads: int, device: str | None) -> Report:
    windows = comparison.windows
    reference_logits = comparison.reference.logits(windows)
    artifact_logits = _artifact_logits(comparison.folder, windows, threads, device)
    scores = score(windows, reference_logits, artifact_logits)
    sizes = sizes_of(comparison.manifest)
    return {
        "name": name,
        "artifact": str(comparison.folder),
        "reference": comparison.reference.identity.model,
        "text": str(text),
        "windows": len(windows),
        "window_tokens": windows.shape[1],
        **dataclasses.asdict(scores),
        "weights_bytes": sizes["weights_bytes"],
        "bits_per_weight": sizes["bits_per_weight"],
        "cache_bytes_per_token": cache_bytes(comparison.manifest.model.caches, 1) // PAGE_SIZE,
    }


def _artifact_logits(
    folder: Path, windows: NDArray[np.int64], threads: int, device: str | None
) -> Iterator[NDArray[np.float32]]:
    instance = Instance(folder, threads=threads, context=windows.shape[1], cache_tokens=None, device=device)
    model = Model(instance)
    with progress_bar("evaluate", len(windows), " windows") as bar:
        for window in windows:
            yield model.logits(window)
            bar.update()
