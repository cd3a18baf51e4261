"""Times qcompile and its peers in alternating rounds. docs/performance.md has the method and the set-up."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import median
from typing import TypedDict

import click
from matplotlib.figure import Figure

from contenders import (
    RANDOM_7B,
    Contender,
    IkLlamaCpp,
    LlamaCpp,
    PythonPeer,
    Qcompile,
    QcompileOnGguf,
    Setup,
    Speeds,
    markdown_table,
)
from paired_rounds import in_turn, ratios, speed_up_cell
from qcompile.bench.machine import hardware

PHASES = ("prefill", "decode")


@dataclass(frozen=True)
class Case:
    """One model, and the engines that are compared on it."""

    title: str
    model: str
    contenders: Callable[[Setup], list[Contender]]
    """Makes the engines to compare, with ours first."""
    depth: int = 0
    measures_error: bool = True


class Result(TypedDict):
    """One contender's figures in one case, as they are saved."""

    name: str
    bytes: int
    kl: float | None
    rounds: list[Speeds]


def _gguf_peers(setup: Setup, build: str = "build") -> list[Contender]:
    forks = [IkLlamaCpp(setup, build=build)] if setup.ik_llama_cpp else []
    return [LlamaCpp(setup, build=build), *forks]


def _all_peers(setup: Setup) -> list[Contender]:
    others = [PythonPeer(setup, name) for name in ("openvino", "onnxruntime") if setup.peer_python]
    return [Qcompile(setup), *_gguf_peers(setup), *others]


def _avx2_builds(setup: Setup) -> list[Contender]:
    return [Qcompile(setup, cpu="avx2"), *_gguf_peers(setup, build="build-avx2")]


CASES = {
    "135m": Case(title="SmolLM2-135M", model="smollm2-135m", contenders=_all_peers),
    "1.7b": Case(title="SmolLM2-1.7B", model="smollm2-1.7b", contenders=_all_peers),
    "int8": Case(
        title="SmolLM2-1.7B, 8 bits",
        model="smollm2-1.7b",
        contenders=lambda setup: [Qcompile(setup, precision="int8"), LlamaCpp(setup, format="Q8_0")],
    ),
    "gguf": Case(
        title="SmolLM2-1.7B, one GGUF file",
        model="smollm2-1.7b",
        contenders=lambda setup: [QcompileOnGguf(setup, "Q4_K_M"), LlamaCpp(setup, format="Q4_K_M")],
        measures_error=False,
    ),
    "int3": Case(
        title="SmolLM2-1.7B, 3 bits",
        model="smollm2-1.7b",
        contenders=lambda setup: [Qcompile(setup, precision="int3"), Qcompile(setup)],
        measures_error=False,
    ),
    "deep": Case(
        title="SmolLM2-360M, 4,096 deep",
        model="smollm2-360m",
        contenders=lambda setup: [Qcompile(setup), LlamaCpp(setup)],
        depth=4096,
    ),
    "avx2": Case(
        title="SmolLM2-1.7B, AVX2",
        model="smollm2-1.7b",
        contenders=_avx2_builds,
        measures_error=False,
    ),
    "135m-avx2": Case(
        title="SmolLM2-135M, AVX2",
        model="smollm2-135m",
        contenders=_avx2_builds,
        measures_error=False,
    ),
    "7b": Case(
        title="LLaMA-7B's shape",
        model=RANDOM_7B,
        contenders=lambda setup: [Qcompile(setup), *_gguf_peers(setup)],
        measures_error=False,
    ),
    "amx": Case(
        title="SmolLM2-1.7B, with AMX and without",
        model="smollm2-1.7b",
        contenders=lambda setup: [Qcompile(setup, cpu="amx"), Qcompile(setup, cpu="avx512-vnni")],
        measures_error=False,
    ),
    "batch": Case(
        title="SmolLM2-1.7B, batch",
        model="smollm2-1.7b",
        contenders=lambda setup: [Qcompile(setup, batch=8), Qcompile(setup)],
        measures_error=False,
    ),
}

_USUAL_CASES = [name for name in CASES if name not in ("7b", "amx")]


def measure(case: Case, setup: Setup, rounds: int) -> list[Result]:
    """Time each contender once a round, and then measure its KL divergence if there is a text."""
    contenders = case.contenders(setup)
    results = [Result(name=contender.name, bytes=contender.size(), kl=None, rounds=[]) for contender in contenders]
    pairs = list(zip(contenders, results, strict=True))
    for round_index in range(rounds):
        for contender, result in in_turn(pairs, round_index):
            speeds = contender.speeds(case.depth)
            result["rounds"].append(speeds)
            click.echo(f"{case.title}, round {round_index + 1}, {contender.name}: {speeds}", err=True)
    if setup.text and case.measures_error:
        for contender, result in pairs:
            result["kl"] = contender.divergence()
    return results


def _by_round(result: Result, figure: str) -> list[float]:
    return [speeds[figure] for speeds in result["rounds"]]


def _median(result: Result, figure: str) -> float:
    return median(_by_round(result, figure))


def _engine_cells(result: Result) -> list[str]:
    divergence = f"{result['kl']:.4f}" if result["kl"] else ""
    rates = [f"{_median(result, phase):.1f}" for phase in PHASES]
    return [result["name"], f"{result['bytes'] / 1e6:.0f}", divergence, *rates]


def markdown(measured: dict[str, list[Result]]) -> str:
    """Print the results of each case, by its title, as one table."""
    rows = [["case", "engine", "MB", "KL", "prefill", "decode", "speed-up, prefill", "speed-up, decode"]]
    for title, (ours, *peers) in measured.items():
        bandwidth = f"{_median(ours, 'bandwidth_share'):.0%} of the bandwidth"
        rows.append([title, *_engine_cells(ours), "", bandwidth])
        for peer in peers:
            row = ["", *_engine_cells(peer)]
            for phase in PHASES:
                speed_ups = ratios(_by_round(ours, phase), _by_round(peer, phase))
                row.append(speed_up_cell(speed_ups))
            rows.append(row)
    return markdown_table(rows)


def draw(measured: dict[str, list[Result]], path: Path) -> None:
    """Save a bar chart with a row for each case, and a column for each phase."""
    heights = [len(results) + 0.6 for results in measured.values()]
    figure = Figure(figsize=(9, 0.36 * sum(heights) + 1), layout="constrained")
    figure.suptitle(f"Tokens a second on {hardware()['cpu']}")
    grid = figure.subplots(len(measured), 2, sharey="row", squeeze=False, height_ratios=heights)
    for row, (title, results) in zip(grid, measured.items(), strict=True):
        names = [result["name"] for result in reversed(results)]
        colours = ["#1f6fb2" if name.startswith("qcompile") else "#a9b0b8" for name in names]
        for axes, phase in zip(row, PHASES, strict=True):
            rates = [_median(result, phase) for result in reversed(results)]
            bars = axes.barh(names, rates, color=colours)
            axes.bar_label(bars, fmt="%.0f", padding=3)
            axes.set_title(f"{title}: {phase}", loc="left", fontsize="medium")
            axes.set(xticks=[], xmargin=0.15, frame_on=False)
    figure.savefig(path)


def _saved_results(work: Path) -> dict[str, list[Result]]:
    """Return the latest results of each case and thread count that was ever measured in `work`, by their title."""
    measured = {}
    for name, case in CASES.items():
        for file in sorted(work.glob(f"result-{name}-[0-9][0-9][0-9]-threads.json")):
            threads = int(file.stem.split("-")[-2])
            measured[f"{case.title}, {threads} threads"] = json.loads(file.read_text())
    return measured


@click.command(help=__doc__)
@click.argument("cases", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--llama-cpp", type=click.Path(exists=True, path_type=Path), required=True, help="Its source, built.")
@click.option("--ik-llama-cpp", type=click.Path(exists=True, path_type=Path), help="Its source, built.")
@click.option("--peer-python", type=click.Path(exists=True, path_type=Path), help="One with OpenVINO and ONNX Runtime.")
@click.option("--text", type=click.Path(exists=True, path_type=Path), help="Also measure the error, on this text.")
@click.option("--work", type=click.Path(path_type=Path), default="artifacts/benchmarks", show_default=True)
@click.option("--threads", multiple=True, default=[2], show_default=True, help="Repeat it to try several counts.")
@click.option("--rounds", default=5, show_default=True, type=click.IntRange(1))
def main(
    cases: tuple[str, ...],
    llama_cpp: Path,
    ik_llama_cpp: Path | None,
    peer_python: Path | None,
    text: Path | None,
    work: Path,
    threads: tuple[int, ...],
    rounds: int,
) -> None:
    """Measure the cases, then show the latest result of each case that was ever measured in `work`."""
    work.mkdir(parents=True, exist_ok=True)
    for name, thread_count in product(cases or _USUAL_CASES, threads):
        case = CASES[name]
        setup = Setup(
            model=case.model,
            work=work.resolve(),
            threads=thread_count,
            llama_cpp=llama_cpp.resolve(),
            ik_llama_cpp=ik_llama_cpp,
            peer_python=peer_python,
            text=text,
        )
        results = measure(case, setup, rounds)
        (work / f"result-{name}-{thread_count:03}-threads.json").write_text(json.dumps(results, indent=1))
    measured = _saved_results(work)
    click.echo(markdown(measured))
    draw(measured, work / "speed.png")


if __name__ == "__main__":
    main()
