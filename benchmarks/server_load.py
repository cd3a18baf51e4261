"""Sends a server mixed good and bad requests from many clients, and checks that it stays whole."""

import collections
import http.client
import json
import random
from concurrent.futures import ThreadPoolExecutor

import click

import heavy_neighbours
from served import CHAT, COMPLETIONS, Served

SCHEMA = {
    "type": "object",
    "properties": {"days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["days"],
}
TOOL = {"type": "function", "function": {"name": "forecast", "parameters": SCHEMA}}
WORDS = "why how river stone light market engine winter paper garden 河 é 🙂"
ODD_VALUES = [None, True, -1, 0, 1e308, 2**70, "", "\x00", [], [[]], [None], {}, {"type": 1}, [{"role": "user"}]]
KINDS = {"plain": 6, "stream": 6, "format": 2, "tools": 2, "leaves": 3, "cut": 1, "large": 1, "broken": 2, "odd": 4}
"""The relative frequency of each kind of request."""
EXPECTED = {"leaves": {None}, "cut": {None}, "large": {413}, "broken": {400}, "odd": {200, 400}}
"""The statuses that each kind may get, with None for a client that leaves. Any other kind must get 200."""
MOST_GROWTH = 1.05


def good_request(kind: str, rng: random.Random) -> tuple[str, dict]:
    """Return the route and the body of a random valid request."""
    text = " ".join(rng.choices(WORDS.split(), k=rng.choice([3, 10, 60])))
    body = {
        "max_tokens": rng.choice([1, 4, 16, 40]),
        "temperature": rng.choice([0, 1]),
        "n": rng.choice([1, 1, 2]),
        "stream": kind in ("stream", "leaves") and rng.random() < 0.8,
        "seed": rng.randrange(100),
    }
    if kind == "format":
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    if kind == "tools":
        body |= {"tools": [TOOL], "tool_choice": rng.choice(["auto", "required"])}
    elif rng.random() < 0.3:
        return COMPLETIONS, body | {"prompt": text, "logprobs": rng.choice([None, 2]), "stop": ["."]}
    return CHAT, body | {"messages": [{"role": "user", "content": text}], "logprobs": rng.random() < 0.2}


def attempt(server: Served, seed: int) -> tuple[str, int | None]:
    """Send one random request. Return its kind, and its status, or None if the client left."""
    rng = random.Random(seed)
    (kind,) = rng.choices(list(KINDS), list(KINDS.values()))
    path, fields = good_request(kind, rng)
    if kind == "odd":
        odd_value = rng.choice(ODD_VALUES)
        name = rng.choice([*fields, "tools", "logit_bias", "response_format", "regex"])
        fields[name] = odd_value
        fields["max_tokens"] = 4
    if kind == "leaves":
        fields |= {"max_tokens": 1000, "ignore_eos": True}
    body = json.dumps(fields).encode()
    length = len(body) if kind == "cut" else None
    if kind in ("cut", "broken"):
        body = body[: rng.randrange(len(body))]
    if kind == "large":
        body += b" " * 2**21
    with server.send(path, body, length) as connection:
        if kind in ("cut", "leaves"):
            if kind == "leaves" and fields["stream"]:
                connection.makefile("rb").read(rng.choice([1, 600]))
            return kind, None
        response = http.client.HTTPResponse(connection)
        response.begin()
        content = response.read()
    is_whole = content.endswith(b"data: [DONE]\n\n") if content.startswith(b"data:") else json.loads(content)
    if not is_whole or b'data: {"error"' in content:
        return kind, 500
    return kind, response.status


def load(server: Served, requests: int, clients: int) -> tuple[collections.Counter, list[float]]:
    """Send the requests, and return the count of each outcome and the resident MB after each fifth.

    It raises if a page of the KV cache stays taken.
    """
    outcomes = collections.Counter()
    memory = []
    with ThreadPoolExecutor(clients) as pool:
        for part in range(5):
            outcomes.update(pool.map(lambda seed: attempt(server, seed), range(part, requests, 5)))
            idle = server.wait_until_idle()
            memory.append(idle["process_resident_memory_bytes"] / 1e6)
    return outcomes, memory


def surprises(outcomes: collections.Counter) -> list[tuple[str, int | None]]:
    """Return the outcomes whose status is not expected of their kind."""
    return [(kind, status) for kind, status in outcomes if status not in EXPECTED.get(kind, {200})]


def time_beside_heavy_requests(artifact_or_model: str, seconds: float) -> None:
    rng = random.Random(0)
    missed = []
    with Served(artifact_or_model) as server:
        for name, heavy in heavy_neighbours.HEAVY.items():
            outcome = heavy_neighbours.beside(server, heavy, seconds, rng)
            click.echo(f"{name}: {outcome}")
            if not outcome.holds:
                missed.append(name)
    if missed:
        limits = f"{heavy_neighbours.MOST_HEALTH_SECONDS} s or {heavy_neighbours.MOST_SLOWDOWN}x"
        raise SystemExit(f"over {limits} beside: {'; '.join(missed)}")


@click.command(help=__doc__)
@click.argument("artifact_or_model", default="smollm2-135m")
@click.option("--requests", default=2000, show_default=True)
@click.option("--clients", default=32, show_default=True)
@click.option("--beside-heavy", is_flag=True, help="Instead, time /health and a 16-token request beside heavy ones.")
@click.option("--seconds", default=15.0, show_default=True, help="For each kind of heavy request.")
def main(artifact_or_model: str, requests: int, clients: int, beside_heavy: bool, seconds: float) -> None:
    if beside_heavy:
        time_beside_heavy_requests(artifact_or_model, seconds)
        return
    with Served(artifact_or_model) as server:
        outcomes, memory = load(server, requests, clients)
        click.echo(f"preemptions: {server.metrics()['qcompile_preemptions_total']:.0f}; no page is still taken")
    for (kind, status), count in sorted(outcomes.items(), key=str):
        click.echo(f"{kind}, {status or 'left'}: {count}")
    click.echo("resident MB after each fifth: " + ", ".join(f"{each:.0f}" for each in memory))
    if surprises(outcomes) or "Traceback" in server.notes or memory[-1] > MOST_GROWTH * memory[0]:
        raise SystemExit(f"unexpected: {surprises(outcomes) or 'a traceback, or growing memory'}\n{server.notes}")


if __name__ == "__main__":
    main()
