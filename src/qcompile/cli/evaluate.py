"""`qcompile eval`."""

from pathlib import Path

import click

from qcompile.cli.destinations import check_plot
from qcompile.cli.loading import device_option, threads_option
from qcompile.cli.parameters import PATH
from qcompile.errors import compiler_needed
from qcompile.files import write_whole


@click.command("eval")
@click.argument("artifacts", nargs=-1, required=True, type=PATH)
@click.option("--text", required=True, type=PATH, metavar="FILE", help="Plain text, or JSONL with `text`.")
@click.option("--windows", type=click.IntRange(1, 10_000), metavar="N", help="Of 512 tokens.  [default: up to 8]")
@click.option("--layers", is_flag=True, help="Also rank the layers by the error that they add.")
@click.option("--reference", metavar="MODEL", help="What to compare with.  [default: each artifact's source]")
@threads_option
@device_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON: an object, or a list for several artifacts.")
@click.option("--plot", type=PATH, metavar="FILE", help="Draw error against size as .png, .svg or .pdf.")
def eval_command(
    artifacts: tuple[Path, ...],
    text: Path,
    windows: int | None,
    layers: bool,
    reference: str | None,
    threads: int | None,
    device: str | None,
    as_json: bool,
    plot: Path | None,
) -> None:
    """Measure how far one or more artifacts are from their source model."""
    from qcompile import report

    if plot:
        check_plot(plot, [text])
    with compiler_needed("evaluating"):
        from qcompile.evaluation import output
        from qcompile.evaluation.session import evaluate

        reports = evaluate(artifacts, text, windows, reference, threads, device, layers)
    printed = report.results_json(reports) if as_json else output.as_text(reports) + "\n"
    click.echo(printed, nl=False)
    if plot:
        write_whole(plot, output.as_plot(reports, plot.suffix.lower()))
