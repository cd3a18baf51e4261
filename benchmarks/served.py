"""A `qcompile serve` process on a free loopback port, for benchmarks and tests."""

import socket
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Callable
from urllib.parse import urlsplit

import openai
from prometheus_client.parser import text_string_to_metric_families

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"


class Served:
    """Starts the server with these arguments, and stops it at the end of a `with` block."""

    def __init__(self, *arguments: object, key: str = "none", command: tuple = (sys.executable, "-m", "qcompile")):
        words = [*command, "serve", *map(str, arguments), "--port=0", f"--api-key={key}"]
        self.process = subprocess.Popen(words, stderr=subprocess.PIPE, text=True)
        self.key = key
        self.notes = ""
        """What the server has written to stderr."""
        while not (line := self.process.stderr.readline()).startswith("serving on"):
            self.notes += line
            if not line:
                raise RuntimeError(self.notes)
        self._log_reader = threading.Thread(target=self._read_log)  # A full pipe would stop the server.
        self._log_reader.start()
        self.url = line.split()[-1].removesuffix("/v1")
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=600)

    def _read_log(self) -> None:
        for line in self.process.stderr:
            self.notes += line

    def __enter__(self) -> "Served":
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        try:
            self.process.wait(60)
        finally:
            self.process.kill()
            self._log_reader.join(10)

    def send(self, path: str, body: bytes, length: int | None = None) -> socket.socket:
        """Send a POST with this very body, without waiting for the answer. `length` overrides Content-Length."""
        address = urlsplit(self.url)
        connection = socket.create_connection((address.hostname, address.port), timeout=600)
        head = f"POST {path} HTTP/1.1\r\nHost: {address.netloc}\r\nAuthorization: Bearer {self.key}\r\n"
        declared_length = len(body) if length is None else length
        head += f"Content-Length: {declared_length}\r\n\r\n"
        connection.sendall(head.encode() + body)
        return connection

    def metrics(self) -> dict[str, float]:
        """Return each sample of `/metrics` by its name and its labels' values, as in "qcompile_tokens_total cached"."""
        request = urllib.request.Request(f"{self.url}/metrics", headers={"Authorization": f"Bearer {self.key}"})
        with urllib.request.urlopen(request) as response:
            families = list(text_string_to_metric_families(response.read().decode()))
        values = {}
        for family in families:
            for sample in family.samples:
                name = " ".join([sample.name, *sample.labels.values()])
                values[name] = sample.value
        return values

    def wait_until(self, holds: Callable[[dict[str, float]], object], seconds: float = 60) -> dict[str, float]:
        """Poll the metrics until `holds` accepts them, and return them."""
        end = time.monotonic() + seconds
        while not holds(metrics := self.metrics()):
            if time.monotonic() > end:
                raise TimeoutError(metrics)
            time.sleep(0.01)
        return metrics

    def wait_until_idle(self) -> dict[str, float]:
        """Wait until no sequence waits or holds a page of the KV cache, and return the metrics then."""
        return self.wait_until(lambda now: not now["qcompile_kv_pages_used"] + now["qcompile_sequences_waiting"])
