"""Times `/health` and a short request while another client keeps a server busy with heavy ones."""

import contextlib
import http.client
import json
import random
import socket
import statistics
import threading
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from served import CHAT, COMPLETIONS, Served

MOST_HEALTH_SECONDS = 0.5
MOST_SLOWDOWN = 4
HELLO = [{"role": "user", "content": "Hello"}]
Heavy = Callable[[Served, random.Random], tuple[str, dict]]
"""Makes a route and a body. Each is new, so that no cache makes it light."""


def large_enum(server: Served, rng: random.Random) -> tuple[str, dict]:
    schema = {"enum": [rng.randbytes(8).hex() for _ in range(20_000)]}
    answer_format = {"type": "json_schema", "json_schema": {"name": "word", "schema": schema}}
    return CHAT, {"messages": HELLO, "n": 128, "max_tokens": 4, "temperature": 1, "response_format": answer_format}


def many_logprobs(server: Served, rng: random.Random) -> tuple[str, dict]:
    route, body = many_choices(server, rng)
    return route, body | {"max_tokens": 16, "logprobs": True, "top_logprobs": 20}


def many_choices(server: Served, rng: random.Random) -> tuple[str, dict]:
    return CHAT, {"messages": HELLO, "n": 128, "max_tokens": 1000, "temperature": 1, "ignore_eos": True}


def long_prefill(server: Served, rng: random.Random) -> tuple[str, dict]:
    context = server.client.models.list().data[0].max_model_len
    return COMPLETIONS, {"prompt": rng.choices(range(100, 250), k=context - 8), "max_tokens": 4}


def long_stop_strings(server: Served, rng: random.Random) -> tuple[str, dict]:
    """Ask for an answer that repeats one token, so that it always looks like the start of each stop string."""
    body = {"messages": HELLO, "logit_bias": {"500": 100}, "temperature": 0}
    answer = server.client.chat.completions.create(model="any", max_tokens=2, **body)
    start = (answer.choices[0].message.content * 1000)[:1000]
    return CHAT, body | {"n": 16, "max_tokens": 1000, "stop": [f"{start}{number}" for number in range(64)]}


HEAVY: dict[str, Heavy] = {
    "n=128, a 400 KB enum": large_enum,
    "n=128, top_logprobs=20": many_logprobs,
    "n=128, 1,000 tokens": many_choices,
    "a prompt that fills the context": long_prefill,
    "n=16, 64 long stop strings": long_stop_strings,
}


@dataclass(frozen=True)
class Outcome:
    """How the server treated light requests beside one kind of heavy request."""

    health_seconds: float
    """The longest time that `/health` took."""
    slowdowns: list[float]
    """Each short request's time, over the usual time alone."""
    resident_mb: float

    @property
    def holds(self) -> bool:
        return self.health_seconds <= MOST_HEALTH_SECONDS and max(self.slowdowns) <= MOST_SLOWDOWN

    def __str__(self) -> str:
        return (
            f"/health within {self.health_seconds:.2f} s; {len(self.slowdowns)} short requests took "
            f"{statistics.median(self.slowdowns):.1f}x their time alone, and at most {max(self.slowdowns):.1f}x; "
            f"{self.resident_mb:.0f} MB resident"
        )


def _read_answer(connection: socket.socket) -> None:
    response = http.client.HTTPResponse(connection)
    response.begin()
    if response.status != 200:
        raise RuntimeError(f"status {response.status}: {response.read(300)!r}")
    while response.read(2**20):
        pass


def short_request_seconds(server: Served, rng: random.Random) -> float:
    messages = [{"role": "user", "content": f"{rng.randrange(1000, 10_000)} is a number. Tell me a story about it."}]
    body = {"messages": messages, "max_tokens": 16, "ignore_eos": True, "temperature": 1, "seed": rng.randrange(1000)}
    start = time.perf_counter()
    with server.send(CHAT, json.dumps(body).encode()) as connection:
        _read_answer(connection)
    return time.perf_counter() - start


def _longest_health_check(server: Served, ended: threading.Event) -> float:
    longest = 0.0
    while not ended.wait(0.1):
        start = time.perf_counter()
        with urllib.request.urlopen(f"{server.url}/health", timeout=60) as response:
            response.read()
        longest = max(longest, time.perf_counter() - start)
    return longest


def _send_one_after_another(server: Served, heavy: Heavy, ended: threading.Event) -> None:
    """Send heavy requests until `ended` is set, and then hang up on the last."""
    rng = random.Random(1)
    with ThreadPoolExecutor(1) as reader:
        while not ended.is_set():
            path, body = heavy(server, rng)
            with server.send(path, json.dumps(body).encode()) as connection:
                answer = reader.submit(_read_answer, connection)
                while not answer.done():
                    if ended.wait(0.02):
                        with contextlib.suppress(OSError):
                            connection.shutdown(socket.SHUT_RDWR)
                        return
                answer.result()


def beside(server: Served, heavy: Heavy, seconds: float, rng: random.Random) -> Outcome:
    """Time short requests and `/health` for `seconds`, while another client sends heavy requests.

    Short requests come at random moments, so that some meet a step that the heavy one has to itself.
    """
    alone = statistics.median(short_request_seconds(server, rng) for _ in range(7))
    ended = threading.Event()
    slowdowns: list[float] = []
    with ThreadPoolExecutor(2) as clients:
        health = clients.submit(_longest_health_check, server, ended)
        sending = clients.submit(_send_one_after_another, server, heavy, ended)
        try:
            end = time.monotonic() + seconds
            while not slowdowns or time.monotonic() < end:
                time.sleep(rng.uniform(0.3, 1.3))
                slowdowns.append(short_request_seconds(server, rng) / alone)
            resident = server.metrics()["process_resident_memory_bytes"]
        finally:
            ended.set()
        sending.result()
    server.wait_until_idle()
    return Outcome(health_seconds=health.result(), slowdowns=slowdowns, resident_mb=resident / 1e6)
