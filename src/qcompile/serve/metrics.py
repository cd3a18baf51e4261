"""What `/metrics` reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from qcompile.runtime.engine.jobs import Result
from qcompile.runtime.engine.loop import Engine
from qcompile.runtime.engine.scheduler import Scheduler

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class _Preemptions(Collector):
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def collect(self) -> list[CounterMetricFamily]:
        meaning = "Sequences that gave their pages back for a while"
        return [CounterMetricFamily("qcompile_preemptions", meaning, self._scheduler.preemptions)]


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_Preemptions(engine.scheduler))
        self.requests = Counter("qcompile_requests", "Completion requests, by status", ["status"], registry=registry)
        self._tokens = Counter("qcompile_tokens", "Tokens of finished answers", ["kind"], registry=registry)
        self._first, self._whole = (
            Histogram(f"qcompile_{name}_seconds", meaning, registry=registry, buckets=_SECONDS)
            for name, meaning in [("first_token", "Until an answer's first token"), ("answer", "Until its last")]
        )
        pool, scheduler = engine.pool, engine.scheduler
        for name, meaning, value in [
            ("sequences_running", "Sequences that hold pages", lambda: len(scheduler.running)),
            ("sequences_waiting", "Sequences that wait for pages or rows", lambda: len(scheduler.waiting)),
            ("kv_pages", "Pages of 64 tokens in the KV cache", lambda: pool.capacity),
            ("kv_pages_used", "Pages that a sequence holds", lambda: pool.capacity - pool.available),
        ]:
            Gauge(f"qcompile_{name}", meaning, registry=registry).set_function(value)

    def record(self, result: Result) -> None:
        counts = {"prompt": result.prompt_tokens, "cached": result.cached_tokens, "generated": len(result.tokens)}
        for kind, count in (counts | {"guessed": result.guessed_tokens, "accepted": result.accepted_tokens}).items():
            self._tokens.labels(kind).inc(count)
        self._first.observe(result.timings.time_to_first_token_s)
        self._whole.observe(result.timings.total_s)
