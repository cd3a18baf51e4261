"""The size and error of each recipe, beside llama.cpp's formats. docs/quantization.md has the method."""

from functools import partial
from pathlib import Path

import click

from contenders import LlamaCpp, Qcompile, Setup, markdown_table

RECIPES = [
    partial(LlamaCpp, format="Q4_0"),
    Qcompile,
    partial(Qcompile, flags="--method awq"),
    partial(Qcompile, flags="--method gptq"),
    partial(LlamaCpp, format="Q4_K_M"),
    partial(Qcompile, flags="--method gptq --bits-per-weight 4.93"),
    partial(LlamaCpp, format="Q8_0"),
    partial(Qcompile, precision="int8"),
    partial(Qcompile, precision="int8", flags="--kv-cache int8"),
]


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
    rows = [["recipe", "MB", *(f"KL, {text.name}" for text in texts)]]
    for recipe in RECIPES:
        by_text = [recipe(setup) for setup in setups]
        size = f"{by_text[0].size() / 1e6:.0f}"
        divergences = [f"{contender.divergence():.4f}" for contender in by_text]
        rows.append([by_text[0].name, size, *divergences])
        click.echo(rows[-1], err=True)
    click.echo(markdown_table(rows))


if __name__ == "__main__":
    main()
