"""The time and memory that compiling, loading and sampling take. docs/performance.md has the method."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import mean, median
from unittest import mock

import click
import psutil

import qcompile
from llama_7b import write_llama_7b
from qcompile.files import JsonObject
from qcompile.runtime.engine.batch import Batch
from qcompile.runtime.engine.jobs import Generation
from qcompile.runtime.runners.cpu import CpuStep
from qcompile.runtime.sampling.sampler import Choice


def watch(*arguments: object) -> tuple[float, int]:
    """Run a `qcompile` command. Return its seconds, and the peak resident memory of it and its children together."""
    start = time.perf_counter()
    peak = 0
    process = psutil.Popen([sys.executable, "-m", "qcompile", *map(str, arguments)], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        try:
            family = [process, *process.children(recursive=True)]
            resident = sum(member.memory_info().rss for member in family)
        except psutil.NoSuchProcess:
            continue
        peak = max(peak, resident)
        time.sleep(0.05)
    if process.returncode:
        raise SystemExit(process.returncode)
    return time.perf_counter() - start, peak


def bench(artifact: Path, threads: int) -> JsonObject:
    command = [sys.executable, "-m", "qcompile", "bench", artifact, f"--threads={threads}", "--runs=3", "--json"]
    return json.loads(subprocess.check_output(command))


def load_seconds(artifact: Path) -> float:
    """Time `qcompile.load` in a fresh process, imports included."""
    program = "import sys, time; t = time.perf_counter(); import qcompile; qcompile.load(sys.argv[1]); "
    program += "print(time.perf_counter() - t)"
    command = [sys.executable, "-c", program, artifact]
    return median(float(subprocess.check_output(command)) for _ in range(5))


def sampling_share(artifact: Path, threads: int) -> float:
    """Measure the part of decoding that goes to sampling with top-p, and to detokenizing."""
    model = qcompile.load(artifact, threads)
    settings = {"temperature": 0.8, "top_p": 0.95, "ignore_eos": True, "speculate": False}
    shares = []
    for seed in range(5):
        answer = partial(model.generate, "Write a story about a lighthouse.", 256, seed=seed, **settings)
        with timing(Generation, "choices") as choosing, timing(Generation, "receive_pick") as receiving:
            step_seconds = 1 / answer().timings.decode_tokens_per_s
        in_python = mean(choosing[1:]) + mean(receiving[1:])
        shares.append((in_python + pick_seconds(answer)) / step_seconds)
    return median(shares)


@contextmanager
def timing(owner: type, method: str) -> Iterator[list[float]]:
    """Yield the list to which each call of a method adds its seconds."""
    untimed = getattr(owner, method)
    seconds = []

    def timed(*arguments: object) -> object:
        start = time.perf_counter()
        result = untimed(*arguments)
        seconds.append(time.perf_counter() - start)
        return result

    with mock.patch.object(owner, method, timed):
        yield seconds


def pick_seconds(answer: Callable[[], object]) -> float:
    """Return how much longer a step takes for its sampling. Each of an answer's steps runs with it and without."""
    pick = CpuStep.pick
    differences = []

    def both_ways(step: CpuStep, batch: Batch, choices: Sequence[Choice]) -> object:
        seconds = {}
        for samples in (True, False) if len(differences) % 2 else (False, True):
            start = time.perf_counter()
            step._replay(step._prepare(batch), choices if samples else ())
            seconds[samples] = time.perf_counter() - start
        differences.append(seconds[True] - seconds[False])
        return pick(step, batch, choices)

    with mock.patch.object(CpuStep, "pick", both_ways):
        answer()
    return median(differences)


@click.command(help=__doc__)
@click.argument("model", type=click.Choice(["smollm2-135m", "llama-7b-shape"]))
@click.option("--work", type=click.Path(path_type=Path), default="artifacts/benchmarks", show_default=True)
@click.option("--threads", default=2, show_default=True)
def main(model: str, work: Path, threads: int) -> None:
    artifact = work / f"{model}-int4-host"
    has_random_weights = model == "llama-7b-shape"
    source = work / model if has_random_weights else model
    if has_random_weights:
        write_llama_7b(source)
    seconds, memory = watch(source, "-o", artifact, "--force")
    click.echo(f"compile: {seconds:.1f} s, peak {memory / 2**30:.2f} GiB")
    repeat_seconds = [watch(source, "-o", artifact)[0] for _ in range(5)]
    click.echo(f"the same command again: {median(repeat_seconds):.2f} s")
    click.echo(f"load: {load_seconds(artifact):.2f} s")
    report = bench(artifact, threads)
    held = report["device_memory_bytes"] / 1e6
    peak = report["peak_ram_bytes"] / 1e6
    click.echo(f"run: peak {peak:.0f} MB, which is the weights and the KV cache {peak - held:+.0f} MB")
    click.echo(f"prefill {report['prefill_tokens_per_s']:.1f}, decode {report['decode_tokens_per_s']:.1f} tokens/s")
    if not has_random_weights:
        click.echo(f"sampling and detokenizing: {sampling_share(artifact, threads):.1%} of a decode step")


if __name__ == "__main__":
    main()
