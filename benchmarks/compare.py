"""Times qcompile and its peers in alternating rounds. docs/performance.md has the method and the set-up."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import click
from matplotlib.figure import Figure

from contenders import Contender, LlamaCpp, PythonPeer, Qcompile, Setup, markdown_table
from qcompile.bench.machine import hardware

PHASES = ("prefill", "decode")


@dataclass(frozen=True)
class Case:
    title: str
    model: str
    contenders: Callable[[Setup], list[Contender]]
    """Ours first."""
    depth: int = 0
    has_error: bool = True


def _all_peers(setup: Setup) -> list[Contender]:
    others = [PythonPeer(setup, name) for name in ("openvino", "onnxruntime") if setup.peer_python]
    return [Qcompile(setup), LlamaCpp(setup), *others]


CASES = {
    "135m": Case("SmolLM2-135M", "smollm2-135m", _all_peers),
    "1.7b": Case("SmolLM2-1.7B", "smollm2-1.7b", _all_peers),
    "int8": Case("SmolLM2-1.7B, 8 bits", "smollm2-1.7b", lambda it: [Qcompile(it, "int8"), LlamaCpp(it, "Q8_0")]),
    "deep": Case("SmolLM2-360M, 4,096 deep", "smollm2-360m", lambda it: [Qcompile(it), LlamaCpp(it)], depth=4096),
    "avx2": Case(
        "SmolLM2-1.7B, AVX2",
        "smollm2-1.7b",
        lambda it: [Qcompile(it, cpu="avx2"), LlamaCpp(it, build="build-avx2")],
        has_error=False,
    ),
    "batch": Case(
        "SmolLM2-1.7B, batch", "smollm2-1.7b", lambda it: [Qcompile(it, batch=8), Qcompile(it)], has_error=False
    ),
}


def measure(case: Case, setup: Setup, rounds: int) -> list[dict[str, Any]]:
    contenders = case.contenders(setup)
    results = [{"name": each.name, "bytes": each.size(), "kl": None, "rounds": []} for each in contenders]
    pairs = list(zip(contenders, results, strict=True))
    for number in range(rounds):
        for contender, result in pairs[:: -1 if number % 2 else 1]:
            result["rounds"].append(contender.speeds(case.depth))
            click.echo(f"{case.title}, round {number + 1}, {contender.name}: {result['rounds'][-1]}", err=True)
    if setup.text and case.has_error:
        for contender, result in pairs:
            result["kl"] = contender.divergence()
    return results


def _middle(result: dict[str, Any], figure: str) -> float:
    return median(each[figure] for each in result["rounds"])


def _ratio(ours: dict[str, Any], theirs: dict[str, Any], phase: str) -> str:
    ratios = [mine[phase] / other[phase] for mine, other in zip(ours["rounds"], theirs["rounds"], strict=True)]
    return f"**{median(ratios):.2f}x** ({min(ratios):.2f} to {max(ratios):.2f})"


def markdown(measured: dict[str, list[dict[str, Any]]]) -> str:
    rows = [["case", "engine", "MB", "KL", "prefill", "decode", "our lead, prefill", "our lead, decode"]]
    for title, (ours, *peers) in measured.items():
        for result in (ours, *peers):
            row = [title if result is ours else "", result["name"], f"{result['bytes'] / 1e6:.0f}"]
            row += [f"{result['kl']:.4f}" if result["kl"] else "", *(f"{_middle(result, each):.1f}" for each in PHASES)]
            if result is ours:
                row += ["", f"{_middle(ours, 'bandwidth_share'):.0%} of the bandwidth"]
            else:
                row += [_ratio(ours, result, phase) for phase in PHASES]
            rows.append(row)
    return markdown_table(rows)


def draw(measured: dict[str, list[dict[str, Any]]], path: Path) -> None:
    heights = [len(results) + 0.6 for results in measured.values()]
    figure = Figure(figsize=(9, 0.36 * sum(heights) + 1), layout="constrained")
    figure.suptitle(f"Tokens a second on {hardware()['cpu']}")
    grid = figure.subplots(len(measured), 2, sharey="row", squeeze=False, height_ratios=heights)
    for row, (title, results) in zip(grid, measured.items(), strict=True):
        names = [result["name"] for result in reversed(results)]
        colours = ["#1f6fb2" if name.startswith("qcompile") else "#a9b0b8" for name in names]
        for axes, phase in zip(row, PHASES, strict=True):
            bars = axes.barh(names, [_middle(result, phase) for result in reversed(results)], color=colours)
            axes.bar_label(bars, fmt="%.0f", padding=3)
            axes.set_title(f"{title}: {phase}", loc="left", fontsize="medium")
            axes.set(xticks=[], xmargin=0.15, frame_on=False)
    figure.savefig(path)


@click.command(help=__doc__)
@click.argument("cases", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--llama-cpp", type=click.Path(exists=True, path_type=Path), required=True, help="Its source, built.")
@click.option("--peer-python", type=click.Path(exists=True, path_type=Path), help="One with OpenVINO and ONNX Runtime.")
@click.option("--text", type=click.Path(exists=True, path_type=Path), help="Also measure the error, on this text.")
@click.option("--work", type=click.Path(path_type=Path), default="artifacts/benchmarks", show_default=True)
@click.option("--threads", default=2, show_default=True)
@click.option("--rounds", default=5, show_default=True, type=click.IntRange(1))
def main(
    cases: tuple[str, ...],
    llama_cpp: Path,
    peer_python: Path | None,
    text: Path | None,
    work: Path,
    threads: int,
    rounds: int,
) -> None:
    """The table and the chart show the latest result of each case that was ever measured in `work`."""
    work.mkdir(parents=True, exist_ok=True)
    files = {name: work / f"result-{name}.json" for name in CASES}
    for name in cases or CASES:
        setup = Setup(CASES[name].model, work.resolve(), threads, llama_cpp.resolve(), peer_python, text)
        files[name].write_text(json.dumps(measure(CASES[name], setup, rounds), indent=1))
    measured = {CASES[name].title: json.loads(file.read_text()) for name, file in files.items() if file.exists()}
    click.echo(markdown(measured))
    draw(measured, work / "speed.png")


if __name__ == "__main__":
    main()
