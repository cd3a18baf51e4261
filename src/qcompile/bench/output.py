"""Benchmark reports as a table, JSON, CSV, Markdown or a chart."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from qcompile.bench.samples import NOT_AVAILABLE
from qcompile.bench.session import Report
from qcompile.files import JsonObject
from qcompile.report import results_json, table

Row = JsonObject
"""The figures of one artifact or baseline on one category, with nested names joined: `energy_joules`."""
Grid = list[list[str]]
"""The cells of a table. The first line holds the headings."""

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True)
class _Line:
    """One line of the table: a label, and the figures that fill its template."""

    label: str
    template: str
    keys: Sequence[str]
    scale: float = 1
    """The factor from the figures' unit to the template's."""

    def cell(self, row: Row) -> str:
        values = [row[key] for key in self.keys]
        if None in values:
            return NOT_AVAILABLE
        return self.template.format(*(value * self.scale for value in values))


def _rate_line(phase: str) -> _Line:
    keys = [f"{phase}_tokens_per_s", f"{phase}_spread_min", f"{phase}_spread_max"]
    return _Line(f"{phase} tokens/s (min to max)", "{:.1f} ({:.1f} to {:.1f})", keys)


def _latency_line(label: str, key: str) -> _Line:
    keys = [f"{key}_mean", f"{key}_p50", f"{key}_p95"]
    return _Line(f"{label} (mean, p50, p95)", "{:.1f}, {:.1f}, {:.1f} ms", keys, scale=1e3)


_LINES = [
    _Line("prompt + new tokens", "{:.0f} + {:.0f}", ["prompt_tokens", "new_tokens"]),
    _Line("load time", "{:.2f} s", ["load_time_s"]),
    _Line("time to first token", "{:.1f} ms", ["time_to_first_token_s"], scale=1e3),
    _rate_line("prefill"),
    _rate_line("decode"),
    _latency_line("request latency", "latency_s"),
    _latency_line("token latency", "token_latency_s"),
    _Line("size on disk", "{:.1f} MB", ["size_bytes"], scale=1e-6),
    _Line("peak RAM", "{:.1f} MB", ["peak_ram_bytes"], scale=1e-6),
    _Line("device memory (weights, cache)", "{:.1f} MB", ["device_memory_bytes"], scale=1e-6),
    _Line("decode reads, of the bandwidth", "{:.1f} of {:.1f} GB/s", ["decode_gb_per_s", "bandwidth_gb_per_s"]),
    _Line(
        "energy",
        "{:.1f} J a run, {:.1f} W, {:.0f} J per million tokens",
        ["energy_joules", "energy_mean_watts", "energy_joules_per_million_tokens"],
    ),
]


def _rows(reports: Sequence[Report]) -> list[Row]:
    """Return one flat row for each artifact or baseline, and category."""
    # Artifacts of one source model share one baseline report, which is listed once.
    baselines = {id(report["baseline"]): report["baseline"] for report in reports if "baseline" in report}
    rows = []
    for report in [*reports, *baselines.values()]:
        categories = report.get("categories", {"": {}})
        for category, figures in categories.items():
            leading_columns = {"name": report["name"], "category": category}
            rows.append(_flattened(leading_columns | report | figures))
    return rows


def _flattened(report: Report) -> Row:
    row = {}
    for name, value in report.items():
        if not isinstance(value, dict):
            row[name] = value
        elif name not in ("baseline", "categories"):
            row |= {f"{name}_{inner_name}": inner_value for inner_name, inner_value in value.items()}
    return row


def _title(row: Row) -> str:
    return ": ".join(part for part in (row["name"], row["category"]) if part)


def _speculation(row: Row) -> str:
    """Say where the draft tokens came from."""
    if row["draft"]:
        return f"draft {row['draft']}"
    return "prompt lookup" if row["speculation"] else "off"


def _grid(rows: Sequence[Row]) -> Grid:
    """Lay out a table with one column for each row of figures."""
    grid = [
        ["", *(_title(row) for row in rows)],
        ["device", *(row["device"] for row in rows)],
        ["speculation", *(_speculation(row) for row in rows)],
    ]
    for line in _LINES:
        grid.append([line.label, *(line.cell(row) for row in rows)])
    return grid


def _grids(reports: Sequence[Report]) -> list[Grid]:
    """Return one table for each category, with the artifacts side by side."""
    by_category: dict[str, list[Row]] = {}
    for row in _rows(reports):
        by_category.setdefault(row["category"], []).append(row)
    return [_grid(rows) for rows in by_category.values()]


def _conditions(reports: Sequence[Report]) -> str:
    """Return the heading: the processors, and the settings that all the reports share."""
    first = reports[0]
    processors = dict.fromkeys(report["hardware"]["gpu"] or report["hardware"]["cpu"] for report in reports)
    settings = [f"{name} {first[name]}" for name in ("threads", "batch", "depth", "runs")]
    parts = [" and ".join(processors), ", ".join(settings)]
    if first["tag"]:
        parts.append(f"tag {first['tag']}")
    return "; ".join(parts)


def as_text(reports: Sequence[Report]) -> str:
    tables = [table(grid) for grid in _grids(reports)]
    return "\n\n".join([_conditions(reports), *tables]) + "\n"


def _escape_formula(value: object) -> object:
    """Put a quote before text that a spreadsheet would run as a formula."""
    if isinstance(value, str) and value.startswith(_FORMULA_STARTS):
        return f"'{value}"
    return value


def as_csv(reports: Sequence[Report]) -> str:
    rows = _rows(reports)
    columns = dict.fromkeys(name for row in rows for name in row)
    text = io.StringIO()
    writer = csv.DictWriter(text, list(columns))
    writer.writeheader()
    for row in rows:
        writer.writerow({name: _escape_formula(value) for name, value in row.items()})
    return text.getvalue()


def _escape_markdown(text: str) -> str:
    one_line = " ".join(text.split())
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", one_line)


def _markdown_table(grid: Grid) -> str:
    headings, *body = grid
    rule = ["---"] * len(headings)
    lines = []
    for cells in [headings, rule, *body]:
        escaped = " | ".join(_escape_markdown(cell) for cell in cells)
        lines.append(f"| {escaped} |")
    return "\n".join(lines)


def as_markdown(reports: Sequence[Report]) -> str:
    heading = _escape_markdown(_conditions(reports))
    tables = [_markdown_table(grid) for grid in _grids(reports)]
    return "\n\n".join([heading, *tables]) + "\n"


WRITERS: dict[str, Callable[[Sequence[Report]], str]] = {".json": results_json, ".csv": as_csv, ".md": as_markdown}
"""The writer of each kind of output file, by its suffix."""


def as_plot(reports: Sequence[Report], suffix: str) -> bytes:
    """Draw the prefill and decode rates as bars, in the image format that a file's `suffix` names."""
    from matplotlib.figure import Figure

    rows = _rows(reports)
    positions = range(len(rows))
    figure = Figure(figsize=(11, 1.5 + 0.45 * len(rows)), layout="constrained")
    figure.suptitle(_conditions(reports), parse_math=False, fontsize="medium")
    for axes, phase in zip(figure.subplots(1, 2, sharey=True), ("prefill", "decode"), strict=True):
        medians = np.array([row[f"{phase}_tokens_per_s"] or 0 for row in rows])
        slowest = np.array([row[f"{phase}_spread_min"] or 0 for row in rows])
        fastest = np.array([row[f"{phase}_spread_max"] or 0 for row in rows])
        bars = axes.barh(positions, medians, xerr=[medians - slowest, fastest - medians])
        axes.bar_label(bars, fmt="%.1f", padding=3)
        axes.set_yticks(positions, [_title(row) for row in rows], parse_math=False)
        axes.set(xlabel=f"{phase} tokens/s (median, min to max)", ylim=(len(rows) - 0.5, -0.5), xmargin=0.2)
    image = io.BytesIO()
    figure.savefig(image, format=suffix.removeprefix("."))
    return image.getvalue()
