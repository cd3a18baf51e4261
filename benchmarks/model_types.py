"""Tries a tiny random model of each of transformers' causal and multimodal LMs, for the table in docs/models.md."""

import json
import logging
import multiprocessing
import re
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import click
import torch
import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
)

import qcompile
from qcompile.compiler.frontends.language.config import load_config
from qcompile.errors import first_line

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "tests/support"))

from families import random_model, tiny_config  # noqa: E402
from tiny import expected_logits, logits_in_chunks, random_tokens, worst_error  # noqa: E402

HEADING = "## Every type\n"
MATCHES = "Matches"
WRONG = "**Wrong logits**"
TOKENS = random_tokens(90)
TOLERANCE = 0.01


def attempt(model_type: str, folder: Path) -> str:
    """Compile a tiny model of this type, and say whether its logits match transformers'. A refusal is raised."""
    try:
        transformers.CONFIG_MAPPING[model_type]().save_pretrained(folder)
        load_config(folder)
        source = random_model(tiny_config(model_type))
        source.save_pretrained(folder)
        expected = expected_logits(source, TOKENS)
    except qcompile.QcompileError:
        raise
    except Exception as error:
        click.echo(f"{model_type}: {first_line(error)}", err=True)
        return "Not tried: this script cannot make a tiny one that transformers runs"
    artifact = qcompile.compile(folder, "fp32", output=folder / "artifact")
    model = qcompile.load(artifact, threads=1)
    errors = (worst_error(logits_in_chunks(model, TOKENS, rows), expected) for rows in (256, 1))
    return MATCHES if all(error < TOLERANCE for error in errors) else WRONG


def result_of(model_type: str, work: Path) -> str:
    """Return a type's result for the table, trying it only if `work` has none saved."""
    saved = work / f"{model_type}.json"
    if not saved.exists():
        with tempfile.TemporaryDirectory() as folder:
            try:
                result = attempt(model_type, Path(folder))
            except qcompile.QcompileError as error:
                result = f"Refused: {error}"
        saved.write_text(json.dumps(result))
    return brief(json.loads(saved.read_text()))


def brief(result: str) -> str:
    """Cut the remedy from a result, and the details that would set one type apart from the next."""
    result = result.replace("this model is not supported: ", "").partition("\n")[0]
    return re.split(r"\. |, with aten| \(| by [\d.]+%|(?<=failed):", result)[0]


def quiet() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("qcompile").setLevel(logging.ERROR)


def write_table(by_result: dict[str, list[str]]) -> None:
    """Replace the end of docs/models.md with a row for each result."""

    def order(result: str) -> tuple[bool, bool, int]:
        """Put the matches first and the untried last, and in between the commonest results first."""
        return result != MATCHES, result.startswith("Not"), -len(by_result[result])

    table = "| Result | Count | Types |\n|---|---|---|\n"
    for result in sorted(by_result, key=order):
        names = by_result[result]
        table += f"| {result} | {len(names)} | {', '.join(names)} |\n"
    page = ROOT / "docs/models.md"
    kept = page.read_text(encoding="utf-8").partition(HEADING)[0]
    page.write_text(f"{kept}{HEADING}\nFor transformers {transformers.__version__}:\n\n{table}", encoding="utf-8")


@click.command(help=__doc__)
@click.option("--work", type=click.Path(path_type=Path), default="artifacts/model-types", help="Results to go on from.")
@click.option("--jobs", default=2, show_default=True)
def main(work: Path, jobs: int) -> None:
    work.mkdir(parents=True, exist_ok=True)
    names = sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES})
    by_result: dict[str, list[str]] = {}
    with ProcessPoolExecutor(jobs, mp_context=multiprocessing.get_context("spawn"), initializer=quiet) as pool:
        for name, result in zip(names, pool.map(partial(result_of, work=work), names), strict=True):
            click.echo(f"{name}: {result}", err=True)
            by_result.setdefault(result, []).append(name)
    write_table(by_result)
    if WRONG in by_result:
        raise SystemExit(f"wrong logits: {', '.join(by_result[WRONG])}")


if __name__ == "__main__":
    main()
