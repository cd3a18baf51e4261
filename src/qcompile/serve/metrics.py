"""What `/metrics` reports."""

import weakref

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from qcompile.runtime.engine.jobs import Result
from qcompile.runtime.serving_loop import ServingLoop

_BUCKET_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class _Preemptions(Collector):
    """A counter that the engine keeps."""

    def __init__(self, loops: weakref.WeakSet[ServingLoop]) -> None:
        self._loops = loops

    def collect(self) -> list[CounterMetricFamily]:
        meaning = "Sequences that gave their pages back for a while"
        return [CounterMetricFamily("qcompile_preemptions", meaning, _total(self._loops, "preemptions"))]


def _total(loops: weakref.WeakSet[ServingLoop], statistic: str) -> int:
    return sum(getattr(loop.stats(), statistic) for loop in loops)


class Metrics:
    """One server's Prometheus metrics. Those of the engine are summed over the models that are loaded."""

    def __init__(self) -> None:
        self._loops = weakref.WeakSet[ServingLoop]()
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_Preemptions(self._loops))
        self.requests = Counter("qcompile_requests", "POST requests, by status", ["status"], registry=registry)
        self._tokens = Counter("qcompile_tokens", "Tokens of finished answers", ["kind"], registry=registry)
        self._first_token_seconds = self._histogram("first_token_seconds", "Until an answer's first token")
        self._answer_seconds = self._histogram("answer_seconds", "Until its last")
        self._gauge("sequences_running", "Sequences that hold pages")
        self._gauge("sequences_waiting", "Sequences that wait for pages or rows")
        self._gauge("kv_pages", "Pages of 64 tokens in the KV cache")
        self._gauge("kv_pages_used", "Pages that a sequence holds")

    def watch(self, loop: ServingLoop) -> None:
        """Count a model's engine for as long as it is loaded."""
        self._loops.add(loop)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"qcompile_{name}", meaning, registry=self.registry, buckets=_BUCKET_SECONDS)

    def _gauge(self, name: str, meaning: str) -> None:
        Gauge(f"qcompile_{name}", meaning, registry=self.registry).set_function(lambda: _total(self._loops, name))

    def record_prompt(self, tokens: int) -> None:
        """Count the tokens that were embedded or scored."""
        self._tokens.labels("prompt").inc(tokens)

    def record(self, result: Result) -> None:
        """Count a finished answer."""
        counts = {
            "prompt": result.prompt_tokens,
            "cached": result.cached_tokens,
            "generated": len(result.tokens),
            "guessed": result.guessed_tokens,
            "accepted": result.accepted_tokens,
        }
        for kind, count in counts.items():
            self._tokens.labels(kind).inc(count)
        self._first_token_seconds.observe(result.timings.time_to_first_token_s)
        self._answer_seconds.observe(result.timings.total_s)
