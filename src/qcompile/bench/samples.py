"""Raw measurements, and the figures that are reported from them."""

import operator
import statistics
from collections.abc import Sequence
from functools import reduce

import msgspec
import numpy as np

from qcompile.files import JsonObject

NOT_AVAILABLE = "not available"
RESULT_VERSION = 1


class Run(msgspec.Struct):
    """The timed parts of one pass over the prompts. Parts add up with `+`."""

    prompt_tokens: int = 0
    prefill_s: float = 0.0
    decoded_tokens: int = 0
    """The tokens after each answer's first, which the prefill gives."""
    decode_s: float = 0.0
    decode_bytes: int = 0
    """The bytes of weights and KV cache that the decode steps had to read."""
    joules: float = 0.0
    first_token_s: list[float] = []
    """The time to each request's first token."""
    request_s: list[float] = []
    """The time to each request's last token."""
    step_s: list[float] = []
    """The time of each decode step."""

    def __add__(self, other: "Run") -> "Run":
        sums = {name: getattr(self, name) + getattr(other, name) for name in self.__struct_fields__}
        return Run(**sums)

    @property
    def new_tokens(self) -> int:
        """The number of generated tokens, with each answer's first."""
        return self.decoded_tokens + len(self.request_s)


class Samples(msgspec.Struct):
    """Everything measured for one plan. A suite saves this as JSON, so its fields are a released format."""

    runs: list[Run]
    load_s: float
    size_bytes: int
    peak_ram_bytes: int
    device_memory_bytes: int | None
    bandwidth_bytes_per_s: float
    energy_source: str | None
    format_version: int = RESULT_VERSION


def pooled(parts: Sequence[Samples]) -> Samples:
    """Merge the samples of several categories, as if each run had gone through all of them."""
    sources = {part.energy_source for part in parts}
    return Samples(
        runs=[reduce(operator.add, runs) for runs in zip(*(part.runs for part in parts), strict=True)],
        load_s=statistics.median(part.load_s for part in parts),
        size_bytes=parts[0].size_bytes,
        peak_ram_bytes=max(part.peak_ram_bytes for part in parts),
        device_memory_bytes=max(part.device_memory_bytes or 0 for part in parts) or None,
        bandwidth_bytes_per_s=statistics.median(part.bandwidth_bytes_per_s for part in parts),
        energy_source=sources.pop() if len(sources) == 1 else None,
    )


def _median(values: Sequence[float]) -> float | None:
    return statistics.median(values) if values else None


def _spread(values: Sequence[float]) -> dict[str, float | None]:
    deviation = statistics.stdev(values) if len(values) > 1 else None
    return {"min": min(values, default=None), "max": max(values, default=None), "stdev": deviation}


def _latency(seconds: Sequence[float]) -> dict[str, float | None]:
    if not seconds:
        return {"mean": None, "p50": None, "p95": None}
    return {"mean": statistics.fmean(seconds), "p50": _median(seconds), "p95": float(np.percentile(seconds, 95))}


def _energy(source: str | None, total: Run, runs: int) -> JsonObject:
    if not source:
        return {"source": NOT_AVAILABLE, "joules": None, "mean_watts": None, "joules_per_million_tokens": None}
    return {
        "source": source,
        "joules": total.joules / runs,
        "mean_watts": total.joules / (total.prefill_s + total.decode_s),
        "joules_per_million_tokens": total.joules / total.new_tokens * 1e6,
    }


def figures(samples: Samples) -> JsonObject:
    """Compute a report's figures. Rates are medians over the runs, and what could not be measured is None."""
    total = reduce(operator.add, samples.runs)
    runs = len(samples.runs)
    decoding_runs = [run for run in samples.runs if run.decode_s]
    prefill_rates = [run.prompt_tokens / run.prefill_s for run in samples.runs]
    decode_rates = [run.decoded_tokens / run.decode_s for run in decoding_runs]
    bytes_per_s = _median([run.decode_bytes / run.decode_s for run in decoding_runs if run.decode_bytes])
    return {
        "runs": runs,
        "prompt_tokens": total.prompt_tokens // runs,
        "new_tokens": total.new_tokens // runs,
        "load_time_s": samples.load_s,
        "time_to_first_token_s": _median(total.first_token_s),
        "prefill_tokens_per_s": _median(prefill_rates),
        "prefill_spread": _spread(prefill_rates),
        "decode_tokens_per_s": _median(decode_rates),
        "decode_spread": _spread(decode_rates),
        "latency_s": _latency(total.request_s),
        "token_latency_s": _latency(total.step_s),
        "size_bytes": samples.size_bytes,
        "peak_ram_bytes": samples.peak_ram_bytes,
        "device_memory_bytes": samples.device_memory_bytes,
        "decode_gb_per_s": bytes_per_s and bytes_per_s / 1e9,
        "bandwidth_gb_per_s": samples.bandwidth_bytes_per_s / 1e9,
        "bandwidth_share": bytes_per_s and bytes_per_s / samples.bandwidth_bytes_per_s,
        "energy": _energy(samples.energy_source, total, runs),
    }
