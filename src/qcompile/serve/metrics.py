"""What `/metrics` reports."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from qcompile.runtime.engine.jobs import Result
from qcompile.runtime.serving_loop import ServingLoop

_BUCKET_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class _Preemptions(Collector):
    """A counter that the engine keeps."""

    def __init__(self, loop: ServingLoop) -> None:
        self._loop = loop

    def collect(self) -> list[CounterMetricFamily]:
        meaning = "Sequences that gave their pages back for a while"
        return [CounterMetricFamily("qcompile_preemptions", meaning, self._loop.stats().preemptions)]


class Metrics:
    """One server's Prometheus metrics."""

    def __init__(self, loop: ServingLoop) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_Preemptions(loop))
        self.requests = Counter("qcompile_requests", "Completion requests, by status", ["status"], registry=registry)
        self._tokens = Counter("qcompile_tokens", "Tokens of finished answers", ["kind"], registry=registry)
        self._first_token_seconds = self._histogram("first_token_seconds", "Until an answer's first token")
        self._answer_seconds = self._histogram("answer_seconds", "Until its last")
        stats = loop.stats
        self._gauge("sequences_running", "Sequences that hold pages", lambda: stats().sequences_running)
        self._gauge("sequences_waiting", "Sequences that wait for pages or rows", lambda: stats().sequences_waiting)
        self._gauge("kv_pages", "Pages of 64 tokens in the KV cache", lambda: stats().kv_pages)
        self._gauge("kv_pages_used", "Pages that a sequence holds", lambda: stats().kv_pages_used)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"qcompile_{name}", meaning, registry=self.registry, buckets=_BUCKET_SECONDS)

    def _gauge(self, name: str, meaning: str, read: Callable[[], int]) -> None:
        Gauge(f"qcompile_{name}", meaning, registry=self.registry).set_function(read)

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
