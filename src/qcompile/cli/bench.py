"""`qcompile bench` and `qcompile profile`."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from qcompile.cli.destinations import check_destination, check_plot
from qcompile.cli.loading import device_option, speculate_option, threads_option
from qcompile.cli.parameters import PATH, one_of
from qcompile.files import write_whole

_TOKENS = click.IntRange(1, 2**24)
_BATCH = click.IntRange(1, 256)


def _was_given(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) != ParameterSource.DEFAULT


@click.command("bench", context_settings={"show_default": True})
@click.argument("artifacts", nargs=-1, required=True, type=PATH)
@click.option("--prompt-tokens", type=_TOKENS, metavar="N", default=256, help="Random tokens in each prompt.")
@click.option("--new-tokens", type=_TOKENS, metavar="N", default=64, help="Tokens in each answer.")
@click.option("--depth", type=click.IntRange(0), metavar="N", default=0, help="Untimed tokens before the prompt.")
@click.option("--batch", type=_BATCH, metavar="N", default=1, help="Sequences at once.")
@threads_option
@device_option
@click.option("--runs", type=click.IntRange(1, 10_000), metavar="N", default=5, help="After one warm-up.")
@click.option("--tag", metavar="TEXT", help="A label for the results.")
@click.option("--prompts", type=PATH, metavar="FILE", help="Real prompts: JSONL with `text`, or one a line.")
@click.option("--suite", type=PATH, metavar="FILE", help="Categories of prompts, in JSON.")
@speculate_option
@click.option("--draft", type=PATH, metavar="ARTIFACT", help="A smaller model, to propose draft tokens.")
@click.option("--force", is_flag=True, help="Measure a suite's finished results again.")
@click.option("--baseline", type=one_of("fp32", "bf16", "fp16", "8bit", "4bit"), help="Also time transformers.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON: an object, or a list for several artifacts.")
@click.option("-o", "--output", "destination", type=PATH, metavar="FILE", help="Also write .json, .csv or .md.")
@click.option("--plot", type=PATH, metavar="FILE", help="Draw the comparison as .png, .svg or .pdf.")
def bench_command(
    artifacts: tuple[Path, ...],
    threads: int | None,
    tag: str | None,
    prompts: Path | None,
    suite: Path | None,
    force: bool,
    baseline: str | None,
    as_json: bool,
    destination: Path | None,
    plot: Path | None,
    **workload_options: Any,
) -> None:
    """Measure the speed, memory and energy of one or more artifacts."""
    from qcompile.bench import output
    from qcompile.bench.session import Session
    from qcompile.bench.suite import FinishedResults, read_suite
    from qcompile.bench.workload import Workload
    from qcompile.prompt_file import read_prompts
    from qcompile.report import results_json
    from qcompile.runtime.artifact.manifest import MANIFEST
    from qcompile.runtime.instance import choose_threads

    wants_random_prompts = _was_given("prompt_tokens") or _was_given("depth")
    if sum(map(bool, (prompts, suite, wants_random_prompts))) > 1:
        raise click.UsageError("the prompts come from --prompts, --suite, or --prompt-tokens and --depth. Give one")
    if workload_options["draft"] and not (workload_options["speculate"] and (prompts or suite)):
        raise click.UsageError("--draft needs speculation, and real prompts. Give --prompts or --suite")
    inputs = [prompts, suite, *(folder / MANIFEST for folder in artifacts)]
    if destination:
        check_destination(destination, output.WRITERS, inputs)
    if plot:
        check_plot(plot, inputs)

    threads = choose_threads(threads)
    entries = read_prompts(prompts) if prompts else ()
    workload = Workload(threads=threads, prompts=entries, **workload_options)
    workloads = read_suite(suite, workload, keep_runs=_was_given("runs")) if suite else {"": workload}
    finished = FinishedResults(suite, force) if suite else None
    reports = Session(workloads, tag, baseline, finished).run(artifacts)

    printed = results_json(reports) if as_json else output.as_text(reports)
    click.echo(printed, nl=False)
    if destination:
        as_file = output.WRITERS[destination.suffix.lower()]
        write_whole(destination, as_file(reports).encode(errors="replace"))
    if plot:
        write_whole(plot, output.as_plot(reports, plot.suffix.lower()))


@click.command("profile", context_settings={"show_default": True})
@click.argument("artifact", type=PATH)
@click.option(
    "--rows", type=click.IntRange(1, 4096), metavar="N", default=1, help="New tokens: 1 decodes, more prefill."
)
@click.option("--batch", type=_BATCH, metavar="N", default=1, help="Sequences at once.")
@click.option("--depth", type=click.IntRange(0), metavar="N", help="Tokens already in the cache.  [default: 256]")
@threads_option
@click.option("--steps", type=click.IntRange(1, 1000), metavar="N", default=10, help="To take the median of.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def profile_command(
    artifact: Path, rows: int, batch: int, depth: int | None, threads: int | None, steps: int, as_json: bool
) -> None:
    """Show where one step's time goes, by kernel."""
    from qcompile.bench.profile import profile

    result = profile(artifact, rows, batch, depth, threads, steps)
    printed = json.dumps(dataclasses.asdict(result), indent=1) if as_json else str(result)
    click.echo(printed)
