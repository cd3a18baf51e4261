"""Benchmark reports as a table, JSON, CSV, Markdown or a chart."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from qcompile.bench.samples import NOT_AVAILABLE
from qcompile.bench.session import Report
from qcompile.report import results_json, table

Row = dict[str, Any]

# A label, its formats, and the figures that fill them, each with the factor to its unit.
_LINES: list[tuple[str, str, Sequence[str], float]] = [
    ("prompt + new tokens", "{:.0f} + {:.0f}", ["prompt_tokens", "new_tokens"], 1),
    ("load time", "{:.2f} s", ["load_time_s"], 1),
    ("time to first token", "{:.1f} ms", ["time_to_first_token_s"], 1e3),
    *(
        (
            f"{phase} tokens/s (min to max)",
            "{:.1f} ({:.1f} to {:.1f})",
            [f"{phase}_tokens_per_s", f"{phase}_spread_min", f"{phase}_spread_max"],
            1,
        )
        for phase in ("prefill", "decode")
    ),
    *(
        (f"{label} (mean, p50, p95)", "{:.1f}, {:.1f}, {:.1f} ms", [f"{key}_mean", f"{key}_p50", f"{key}_p95"], 1e3)
        for label, key in [("request latency", "latency_s"), ("token latency", "token_latency_s")]
    ),
    ("size on disk", "{:.1f} MB", ["size_bytes"], 1e-6),
    ("peak RAM", "{:.1f} MB", ["peak_ram_bytes"], 1e-6),
    ("device memory (weights, cache)", "{:.1f} MB", ["device_memory_bytes"], 1e-6),
    ("decode reads, of the bandwidth", "{:.1f} of {:.1f} GB/s", ["decode_gb_per_s", "bandwidth_gb_per_s"], 1),
    (
        "energy",
        "{:.1f} J a run, {:.1f} W, {:.0f} J per million tokens",
        ["energy_joules", "energy_mean_watts", "energy_joules_per_million_tokens"],
        1,
    ),
]


def _rows(reports: Sequence[Report]) -> list[Row]:
    """One flat row for each artifact or baseline, and category."""
    baselines = {id(each["baseline"]): each["baseline"] for each in reports if "baseline" in each}
    return [
        dict(_flat({"name": report["name"], "category": category} | report | own))
        for report in [*reports, *baselines.values()]
        for category, own in report.get("categories", {"": {}}).items()
    ]


def _flat(report: Report) -> Iterator[tuple[str, Any]]:
    for name, value in report.items():
        if not isinstance(value, dict):
            yield name, value
        elif name not in ("baseline", "categories"):
            yield from ((f"{name}_{inner}", each) for inner, each in value.items())


def _title(row: Row) -> str:
    return ": ".join(filter(None, [row["name"], row["category"]]))


def _grid(rows: Sequence[Row]) -> list[list[str]]:
    def cell(row: Row, format: str, keys: Sequence[str], factor: float) -> str:
        known = all(row[key] is not None for key in keys)
        return format.format(*(row[key] * factor for key in keys)) if known else NOT_AVAILABLE

    lines = ([line[0], *(cell(row, *line[1:]) for row in rows)] for line in _LINES)
    guessers = (
        f"draft {row['draft']}" if row["draft"] else "prompt lookup" if row["speculation"] else "off" for row in rows
    )
    return [["", *map(_title, rows)], ["device", *(row["device"] for row in rows)], ["speculation", *guessers], *lines]


def _conditions(reports: Sequence[Report]) -> str:
    report, processors = (
        reports[0],
        dict.fromkeys(each["hardware"]["gpu"] or each["hardware"]["cpu"] for each in reports),
    )
    numbers = ", ".join(f"{name} {report[name]}" for name in ("threads", "batch", "depth", "runs"))
    return f"{' and '.join(processors)}; {numbers}" + (f"; tag {report['tag']}" if report["tag"] else "")


def _grids(reports: Sequence[Report]) -> list[list[list[str]]]:
    """One for each category, with the artifacts side by side."""
    rows = _rows(reports)
    categories = dict.fromkeys(row["category"] for row in rows)
    return [_grid([row for row in rows if row["category"] == category]) for category in categories]


def as_text(reports: Sequence[Report]) -> str:
    return "\n\n".join([_conditions(reports), *map(table, _grids(reports))]) + "\n"


def as_csv(reports: Sequence[Report]) -> str:
    def inert(value: object) -> object:
        """A spreadsheet would run such text as a formula."""
        return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value

    rows, text = _rows(reports), io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(name for row in rows for name in row)))
    writer.writeheader()
    writer.writerows({name: inert(value) for name, value in row.items()} for row in rows)
    return text.getvalue()


def as_markdown(reports: Sequence[Report]) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(text.split()))

    def markdown(grid: list[list[str]]) -> str:
        lines = [grid[0], ["---"] * len(grid[0]), *grid[1:]]
        return "\n".join(f"| {' | '.join(map(escaped, line))} |" for line in lines)

    return "\n\n".join([escaped(_conditions(reports)), *map(markdown, _grids(reports))]) + "\n"


WRITERS: dict[str, Callable[[Sequence[Report]], str]] = {".json": results_json, ".csv": as_csv, ".md": as_markdown}


def as_plot(reports: Sequence[Report], suffix: str) -> bytes:
    from matplotlib.figure import Figure

    rows, image = _rows(reports), io.BytesIO()
    figure = Figure(figsize=(11, 1.5 + 0.45 * len(rows)), layout="constrained")
    figure.suptitle(_conditions(reports), parse_math=False, fontsize="medium")
    for axes, phase in zip(figure.subplots(1, 2, sharey=True), ("prefill", "decode"), strict=True):
        middle, low, high = (
            [row[f"{phase}_{key}"] or 0 for row in rows] for key in ("tokens_per_s", "spread_min", "spread_max")
        )
        whiskers = [[b - a for a, b in zip(*pair, strict=True)] for pair in ((low, middle), (middle, high))]
        axes.bar_label(axes.barh(range(len(rows)), middle, xerr=whiskers), fmt="%.1f", padding=3)
        axes.set_yticks(range(len(rows)), list(map(_title, rows)), parse_math=False)
        axes.set(xlabel=f"{phase} tokens/s (median, min to max)", ylim=(len(rows) - 0.5, -0.5), xmargin=0.2)
    figure.savefig(image, format=suffix.removeprefix("."))
    return image.getvalue()
