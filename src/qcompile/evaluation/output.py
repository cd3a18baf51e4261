"""Evaluation reports as tables, or as a chart of error against size."""

import io
from collections.abc import Sequence

from qcompile.evaluation.session import Report
from qcompile.report import megabytes, table


def _spread(report: Report, figure: str, format: str) -> str:
    return f"{report[figure]:{format}} ± {report[figure + '_stderr']:{format}}"


def _conditions(report: Report) -> str:
    windows = f"{report['windows']} x {report['window_tokens']} tokens of {report['text']}"
    return f"{windows}, of which {report['tokens']} are scored"


def as_text(reports: Sequence[Report]) -> str:
    rows = [["", "weights", "bits per weight", "KV cache a token", "perplexity", "KL divergence", "same top token"]]
    references = {each["reference"]: _spread(each, "reference_perplexity", ".3f") for each in reports}
    rows += [[f"{name}, in fp32", "", "", "", perplexity, "", ""] for name, perplexity in references.items()]
    for each in reports:
        sizes = megabytes(each["weights_bytes"]), f"{each['bits_per_weight']:.2f}"
        figures = (("perplexity", ".3f"), ("kl_divergence", ".4f"), ("top_token_agreement", ".1%"))
        cache = f"{each['cache_bytes_per_token'] / 1e3:.1f} kB"
        rows.append([each["name"], *sizes, cache, *(_spread(each, *figure) for figure in figures)])
    sections = [*dict.fromkeys(map(_conditions, reports)), table(rows)]
    for each in reports:
        layers = [
            [it["name"], it["precision"], megabytes(it["bytes"]), f"{it['kl_divergence']:.6f}", f"{it['share']:.1%}"]
            for it in each.get("layers", [])
        ]
        if layers:
            sections.append(
                table([[f"layer of {each['name']}", "precision", "size", "estimated KL", "share"], *layers])
            )
    return "\n\n".join(sections)


def as_plot(reports: Sequence[Report], suffix: str) -> bytes:
    from matplotlib.figure import Figure

    figure, image = Figure(figsize=(8, 4.5 + 0.25 * len(reports)), layout="constrained"), io.BytesIO()
    axes = figure.subplots(subplot_kw={"xlabel": "weights (MB)", "ylabel": "KL divergence", "yscale": "log"})
    points = [
        axes.errorbar(each["weights_bytes"] / 1e6, each["kl_divergence"], each["kl_divergence_stderr"], fmt="o").lines[
            0
        ]
        for each in reports
    ]
    axes.set_title(_conditions(reports[0]), parse_math=False, fontsize="medium")
    axes.grid(alpha=0.3)
    for label in figure.legend(points, [each["name"] for each in reports], loc="outside lower left").get_texts():
        label.set_parse_math(False)
    figure.savefig(image, format=suffix.removeprefix("."))
    return image.getvalue()
