"""A `qcompile serve` process on a free loopback port, for benchmarks and tests."""

import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable
from urllib.parse import urlsplit

import openai
from prometheus_client.parser import text_string_to_metric_families


class Served:
    def __init__(self, *arguments: object, key: str = "none", command: tuple = (sys.executable, "-m", "qcompile")):
        words = [*command, "serve", *map(str, arguments), "--port=0", f"--api-key={key}"]
        self.process, self.key, self.notes = subprocess.Popen(words, stderr=subprocess.PIPE, text=True), key, ""
        while not (line := self.process.stderr.readline()).startswith("serving on"):
            self.notes += line
            if not line:
                raise RuntimeError(self.notes)
        self.url = line.split()[-1].removesuffix("/v1")
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=600)

    def __enter__(self) -> "Served":
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        try:
            self.notes += self.process.communicate(timeout=60)[1]
        finally:
            self.process.kill()

    def send(self, path: str, body: bytes, length: int | None = None) -> socket.socket:
        """A POST as it stands, without waiting for the answer."""
        address = urlsplit(self.url)
        connection = socket.create_connection((address.hostname, address.port), timeout=600)
        head = f"POST {path} HTTP/1.1\r\nHost: {address.netloc}\r\nAuthorization: Bearer {self.key}\r\n"
        connection.sendall(f"{head}Content-Length: {len(body) if length is None else length}\r\n\r\n".encode() + body)
        return connection

    def metrics(self) -> dict[str, float]:
        """Such as "qcompile_tokens_total cached": a sample's name, and its labels' values."""
        request = urllib.request.Request(f"{self.url}/metrics", headers={"Authorization": f"Bearer {self.key}"})
        with urllib.request.urlopen(request) as response:
            families = list(text_string_to_metric_families(response.read().decode()))
        return {" ".join([each.name, *each.labels.values()]): each.value for own in families for each in own.samples}

    def wait_until(self, holds: Callable[[dict[str, float]], object], seconds: float = 60) -> dict[str, float]:
        end = time.monotonic() + seconds
        while not holds(found := self.metrics()):
            if time.monotonic() > end:
                raise TimeoutError(found)
            time.sleep(0.01)
        return found
