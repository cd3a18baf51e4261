"""Evaluation reports as tables, or as a chart of error against size."""

import io
from collections.abc import Sequence

from qcompile.evaluation.session import Report
from qcompile.report import megabytes, table


def _with_stderr(report: Report, figure: str, format: str) -> str:
    value = report[figure]
    stderr = report[f"{figure}_stderr"]
    return f"{value:{format}} ± {stderr:{format}}"


def _conditions(report: Report) -> str:
    windows = f"{report['windows']} x {report['window_tokens']} tokens of {report['text']}"
    return f"{windows}, of which {report['tokens']} are scored"


def _scores_table(reports: Sequence[Report]) -> str:
    rows = [["", "weights", "bits per weight", "KV cache a token", "perplexity", "KL divergence", "same top token"]]
    references = {report["reference"]: _with_stderr(report, "reference_perplexity", ".3f") for report in reports}
    for name, perplexity in references.items():
        rows.append([f"{name}, in fp32", "", "", "", perplexity, "", ""])
    for report in reports:
        row = [
            report["name"],
            megabytes(report["weights_bytes"]),
            f"{report['bits_per_weight']:.2f}",
            f"{report['cache_bytes_per_token'] / 1e3:.1f} kB",
            _with_stderr(report, "perplexity", ".3f"),
            _with_stderr(report, "kl_divergence", ".4f"),
            _with_stderr(report, "top_token_agreement", ".1%"),
        ]
        rows.append(row)
    return table(rows)


def _layers_table(report: Report) -> str:
    rows = [[f"layer of {report['name']}", "precision", "size", "estimated KL", "share"]]
    for layer in report["layers"]:
        row = [
            layer["name"],
            layer["precision"],
            megabytes(layer["bytes"]),
            f"{layer['kl_divergence']:.6f}",
            f"{layer['share']:.1%}",
        ]
        rows.append(row)
    return table(rows)


def as_text(reports: Sequence[Report]) -> str:
    """Return the conditions, one table of scores, and a table of layers for each report that ranks them."""
    conditions = dict.fromkeys(_conditions(report) for report in reports)
    layer_tables = [_layers_table(report) for report in reports if report.get("layers")]
    return "\n\n".join([*conditions, _scores_table(reports), *layer_tables])


def as_plot(reports: Sequence[Report], suffix: str) -> bytes:
    """Draw KL divergence against the weights' size, in the image format that a file's `suffix` names."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5 + 0.25 * len(reports)), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "weights (MB)", "ylabel": "KL divergence", "yscale": "log"})
    markers = []
    for report in reports:
        size_mb = report["weights_bytes"] / 1e6
        point = axes.errorbar(size_mb, report["kl_divergence"], yerr=report["kl_divergence_stderr"], fmt="o")
        markers.append(point.lines[0])
    axes.set_title(_conditions(reports[0]), parse_math=False, fontsize="medium")
    axes.grid(alpha=0.3)
    legend = figure.legend(markers, [report["name"] for report in reports], loc="outside lower left")
    for label in legend.get_texts():
        label.set_parse_math(False)
    image = io.BytesIO()
    figure.savefig(image, format=suffix.removeprefix("."))
    return image.getvalue()
