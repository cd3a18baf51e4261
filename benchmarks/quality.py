"""The size and error of each recipe, beside llama.cpp's formats. docs/quantization.md has the method."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import click
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter

from contenders import LlamaCpp, Qcompile, Setup, markdown_table


def _with_imatrix(format: str) -> Callable[[Setup], LlamaCpp]:
    return partial(LlamaCpp, format=format, has_imatrix=True)


def _and_ours_of_its_size(format: str) -> list[Callable[[Setup], LlamaCpp | Qcompile]]:
    theirs = _with_imatrix(format)
    return [theirs, lambda setup: Qcompile(setup, flags=f"--method best --size {theirs(setup).size() // 10**6}MB")]


RECIPES = [
    *_and_ours_of_its_size("Q2_K"),
    *_and_ours_of_its_size("Q3_K_M"),
    _with_imatrix("IQ4_XS"),
    partial(Qcompile, flags="--method best"),
    partial(LlamaCpp, format="Q4_0"),
    Qcompile,
    _with_imatrix("Q4_K_M"),
    *_and_ours_of_its_size("Q5_K_M"),
    *_and_ours_of_its_size("Q6_K"),
    partial(Qcompile, precision="int8"),
    partial(Qcompile, precision="int8", flags="--kv-cache int8"),
    partial(LlamaCpp, format="Q8_0"),
]


@dataclass(frozen=True)
class Measured:
    """One recipe's size, and its KL divergence on each text."""

    name: str
    megabytes: float
    divergences: Sequence[float]


def draw(results: Sequence[Measured], title: str, path: Path) -> None:
    """Save a chart of the error on the first text against size, with a line through each engine's best recipes."""
    figure = Figure(figsize=(7.5, 4.5), layout="constrained")
    axes = figure.subplots()
    above = {"xytext": (5, 3)}
    below = {"xytext": (-5, -3), "ha": "right", "va": "top"}
    for engine, colour, side in (("llama.cpp", "#7d858e", above), ("qcompile", "#1f6fb2", below)):
        own = sorted((each for each in results if each.name.startswith(engine)), key=lambda each: each.megabytes)
        front: list[tuple[float, float]] = []
        for result in own:
            point = (result.megabytes, result.divergences[0])
            if not front or point[1] < front[-1][1]:
                front.append(point)
            axes.plot(*point, "o", color=colour)
            if "--size" not in result.name:
                label = result.name.removeprefix(engine).replace("int4 --method", "").strip()
                axes.annotate(label, point, textcoords="offset points", color=colour, size="small", **side)
        axes.plot(*zip(*front, strict=True), color=colour, label=engine)
    axes.set(title=title, xlabel="MB", ylabel="KL divergence from the float model", yscale="log", xmargin=0.08)
    axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.legend(frameon=False)
    figure.savefig(path)


@click.command(help=__doc__)
@click.argument("texts", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--model", default="smollm2-1.7b", show_default=True, help="An alias.")
@click.option("--llama-cpp", type=click.Path(exists=True, path_type=Path), required=True, help="Its source, built.")
@click.option("--work", type=click.Path(path_type=Path), default="artifacts/benchmarks", show_default=True)
@click.option("--threads", default=2, show_default=True)
def main(texts: tuple[Path, ...], model: str, llama_cpp: Path, work: Path, threads: int) -> None:
    work.mkdir(parents=True, exist_ok=True)
    setups = [
        Setup(model=model, work=work.resolve(), threads=threads, llama_cpp=llama_cpp.resolve(), text=text)
        for text in texts
    ]
    results = []
    for recipe in RECIPES:
        by_text = [recipe(setup) for setup in setups]
        divergences = [contender.divergence() for contender in by_text]
        results.append(Measured(by_text[0].name, by_text[0].size() / 1e6, divergences))
        click.echo(results[-1], err=True)

    rows = [["recipe", "MB", *(f"KL, {text.name}" for text in texts)]]
    rows += [[each.name, f"{each.megabytes:.0f}", *(f"{kl:.4f}" for kl in each.divergences)] for each in results]
    click.echo(markdown_table(rows))
    draw(results, f"{model} on {texts[0].stem}", work / "error.png")


if __name__ == "__main__":
    main()
