"""Checks the values of kernels and of whole models, on each build that the device can run."""

import lzma
import pickle
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import click
import msgspec
import numpy as np

import qcompile
from gpu_runner import run_script
from qcompile.runtime.artifact.manifest import Build, BuildOptions, read_manifest
from qcompile.runtime.devices.gpus import Gpu
from qcompile.runtime.devices.placement import parse_device, place

EXPECTED = "expected.pickle"
CASE_INDEX = "index.json"
ROWS_IN_A_STEP = (256, 40, 11, 1)
TOP_K = 4

Check = tuple[str, Callable[[], None]]
"""A name, and a function that raises if a value is wrong."""


@dataclass(frozen=True)
class Answer:
    """A reference's greedy answer."""

    prompt: list[int]
    tokens: list[int]
    logits: np.ndarray
    """The logits that each token was picked from."""


@dataclass(frozen=True)
class Expected:
    """What a model must give. It is stored in the model's artifact."""

    tokens: list[int]
    logits: np.ndarray
    tolerance: float
    """The limit on the relative L2 error in a row of logits."""
    answers: list[Answer]
    question: str | None = None
    """The text of the first answer's prompt, if the model has a tokenizer."""


@dataclass(frozen=True)
class RunnableBuild:
    name: str
    gpu: Gpu
    artifact: Path
    """A copy of the artifact with only this build, so that `load` cannot pick another."""


def build_name(options: BuildOptions) -> str:
    return f"{options.target}-{options.architecture}"


def runnable_builds(artifact: Path, devices: Sequence[str]) -> Iterator[RunnableBuild]:
    """Yield the GPU builds that the devices can run.

    Each device must run one build at least. If none is named, one GPU of any kind must.
    """
    manifest = read_manifest(artifact)
    for device in devices or [None]:
        target = parse_device(device)[0] if device else None
        builds = [each for each in manifest.builds if not each.options.cpu and target in (None, each.options.target)]
        has_run = False
        for build in builds:
            name = build_name(build.options)
            with tempfile.TemporaryDirectory() as scratch:
                folder = _with_one_build(artifact, build, Path(scratch))
                try:
                    gpu = place(folder, read_manifest(folder), device).gpu
                except qcompile.DeviceError as error:
                    click.echo(f"{name} is left out: {error}")
                    continue
                click.echo(f"{name} on {gpu.name} ({gpu.model})")
                has_run = True
                yield RunnableBuild(name=name, gpu=gpu, artifact=folder)
        if not has_run:
            raise click.ClickException(f"no GPU build runs on {device or 'this machine'}. Choose cuda or vulkan")


def _with_one_build(artifact: Path, build: Build, folder: Path) -> Path:
    msgspec.structs.replace(read_manifest(artifact), builds=[build]).write(folder)
    for file in artifact.iterdir():
        if not (folder / file.name).exists():
            (folder / file.name).symlink_to(file.resolve())
    return folder


def kernel_checks(cases: Path, build: RunnableBuild) -> Iterator[Check]:
    """Yield a check for each packed kernel case that was compiled for this build."""

    def check(file: str) -> None:
        by_build = pickle.loads(lzma.decompress((cases / file).read_bytes()))
        vmfb, script = by_build[build.name]
        run_script(build.gpu.open(), vmfb, script)

    for case in msgspec.json.decode((cases / CASE_INDEX).read_bytes()):
        if build.name in case["builds"]:
            yield case["name"], partial(check, case["file"])


def model_checks(build: RunnableBuild) -> Iterator[Check]:
    """Yield the checks of a whole model against the `Expected` in its artifact."""
    expected = pickle.loads((build.artifact / EXPECTED).read_bytes())
    load = cache(partial(qcompile.load, build.artifact, device=build.gpu.name))

    def on_model(check: Callable[..., None], *arguments: object) -> Callable[[], None]:
        return lambda: check(load(), expected, *arguments)

    for rows in ROWS_IN_A_STEP:
        yield f"model: logits in steps of {rows}", on_model(_check_logits, rows)
    for answer in expected.answers:
        yield f"model: a greedy answer to {len(answer.prompt)} tokens", on_model(_check_greedy, [answer])
    if len(expected.answers) > 1:
        yield "model: greedy answers in a batch", on_model(_check_greedy, expected.answers)
    yield "model: a seeded answer", on_model(_check_seeded)
    if expected.question:
        yield "model: a question", on_model(_check_question)


def _check_logits(model: qcompile.Model, expected: Expected, rows: int) -> None:
    engine = model._instance.engine
    usual_rows = engine.rows_per_step
    engine.rows_per_step = rows
    try:
        logits = model.logits(expected.tokens)
    finally:
        engine.rows_per_step = usual_rows
    reference = expected.logits.astype(np.float32)
    row_errors = np.linalg.norm(logits - reference, axis=-1) / np.linalg.norm(reference, axis=-1)
    error = row_errors.max()
    click.echo(f"worst error {error:.3%} ", nl=False)
    assert error < expected.tolerance, f"the limit is {expected.tolerance:.1%}"


def _near_tie(logits: np.ndarray, tolerance: float) -> float:
    """Return the gap between two logits that errors within the tolerance could close."""
    return 2 * tolerance * float(np.sqrt(np.square(logits, dtype=np.float32).mean()))


def _assert_follows(tokens: Sequence[int], answer: Answer, tolerance: float) -> None:
    """Check that `tokens` are the reference's, up to the first near tie. What follows one cannot be compared."""
    for token, wanted, logits in zip(tokens, answer.tokens, answer.logits, strict=True):
        if token != wanted:
            assert logits[wanted] - logits[token] < _near_tie(logits, tolerance), f"{tokens} is not {answer.tokens}"
            return


def _check_greedy(model: qcompile.Model, expected: Expected, answers: Sequence[Answer]) -> None:
    requests = [{"prompt": each.prompt, "max_new_tokens": len(each.tokens)} for each in answers]
    results = model.generate(requests, temperature=0, repetition_penalty=1, ignore_eos=True, speculate=False)
    for result, answer in zip(results, answers, strict=True):
        _assert_follows(result.tokens, answer, expected.tolerance)


def _check_seeded(model: qcompile.Model, expected: Expected) -> None:
    """Check that a seeded answer repeats, and that each token is among the likeliest by the device's own logits."""
    prompt = expected.answers[0].prompt
    settings = {"temperature": 2, "top_k": TOP_K, "top_p": 0.99, "repetition_penalty": 1, "seed": 1}
    model.generate(prompt, 1)  # Both runs then find it in the prefix cache, and so take the same steps.
    tokens = model.generate(prompt, 8, ignore_eos=True, **settings).tokens
    again = model.generate(prompt, 8, ignore_eos=True, **settings).tokens
    assert tokens == again, f"one seed gave {tokens} and {again}"
    rows = model.logits(prompt + tokens)[len(prompt) - 1 : -1]
    for token, logits in zip(tokens, rows, strict=True):
        least = np.sort(logits)[-TOP_K] - _near_tie(logits, expected.tolerance)
        assert logits[token] >= least, f"token {token} is not among the top {TOP_K}"
    assert tokens != rows.argmax(-1).tolist(), "it is the greedy answer"


def _check_question(model: qcompile.Model, expected: Expected) -> None:
    answer = expected.answers[0]
    result = model.generate(expected.question, len(answer.tokens), temperature=0, repetition_penalty=1, ignore_eos=True)
    click.echo(f"{expected.question!r}: {result.text!r} ", nl=False)
    _assert_follows(result.tokens, answer, expected.tolerance)


def run_checks(checks: Iterator[tuple[RunnableBuild, Check]], only: Sequence[str]) -> None:
    """Run the checks whose build and name contain any text in `only`, or all. A failure does not stop the others."""
    count = 0
    failed = []
    for build, (name, check) in checks:
        label = f"{build.name} {name}"
        if only and not any(text in label for text in only):
            continue
        count += 1
        click.echo(f"  {name} ... ", nl=False)  # If it hangs or crashes, this shows where.
        try:
            check()
        except Exception as error:  # IREE and the driver have errors of many kinds.
            failed.append(label)
            click.echo("FAILED\n" + "".join(traceback.format_exception_only(error)).strip()[:600])
        else:
            click.echo("ok")
    if not count:
        raise click.ClickException(f"no check's name contains {' or '.join(map(repr, only))}. Drop --only to see them")
    if failed:
        raise click.ClickException(f"{len(failed)} of {count} checks failed: {'; '.join(failed)}")
    click.echo(f"all {count} checks passed")
