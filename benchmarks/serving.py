"""Speculation, concurrent clients and the prefix cache, through our server and llama.cpp's. See docs/performance.md."""

import inspect
import shutil
import socket
import subprocess
import textwrap
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

import click
import openai

from contenders import LlamaCpp, Qcompile, Setup, markdown_table
from served import Served

ROUNDS, NEW_TOKENS, CLIENTS = 5, 64, 8
QUESTIONS = [
    *("Why is the sky blue?", "How do vaccines work?", "What caused the First World War?", "How do I cook rice?"),
    *("What is inflation?", "Explain photosynthesis.", "How can I sleep better?", "What is a black hole?"),
    *("Why do leaves change colour?", "How does a bicycle stay upright?", "Who was Marie Curie?", "What is DNA?"),
    *("How should I prepare for a job interview?", "What should I see in Rome?", "How do tides work?"),
    *("What is the difference between a virus and a bacterium?", "How do I start running?", "What is democracy?"),
    *("How does the internet work?", "Why do we have seasons?"),
]
EDITS = [
    (textwrap.shorten, "Rename the variable w to wrapper"),
    (textwrap.indent, "Rename the argument prefix to margin"),
    (shutil.copyfileobj, "Rename the variable buf to block"),
    (median, "Rename the variable n to count"),
    (inspect.cleandoc, "Rename the variable margin to depth"),
]


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: int
    first_s: float
    decode_s: float


def ask(client: openai.OpenAI, texts: list[str], most: int = NEW_TOKENS) -> Answer:
    """The texts are the user's and the model's in turn."""
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    options = {"max_tokens": most, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    start, pieces = time.perf_counter(), []
    for chunk in client.chat.completions.create(model="any", messages=messages, **options):
        if chunk.choices and chunk.choices[0].delta.content:
            pieces.append((chunk.choices[0].delta.content, time.perf_counter()))
    text, first = "".join(text for text, _ in pieces), pieces[0][1]
    return Answer(text, chunk.usage.completion_tokens, first - start, time.perf_counter() - first)


@contextmanager
def llama_server(setup: Setup, *flags: object) -> Iterator[openai.OpenAI]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    peer, url = LlamaCpp(setup), f"http://127.0.0.1:{port}"
    command = [peer.tool("llama-server"), "-m", peer.gguf, "-t", setup.threads, "-c", 4096, "--port", port, *flags]
    with setup.path(f"server-{port}.log").open("w") as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
    try:
        while process.poll() is None:
            with suppress(OSError), urllib.request.urlopen(f"{url}/health"):
                break
            time.sleep(0.2)
        yield openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
    finally:
        process.kill()


def cell(base: list[float], rates: list[float]) -> str:
    ratios = [one / other for one, other in zip(rates, base, strict=True)]
    return (
        f"{median(base):.3g} → {median(rates):.3g}: **{median(ratios):.2f}x** ({min(ratios):.2f} to {max(ratios):.2f})"
    )


def decode_rates(servers: dict[str, openai.OpenAI], rounds: list[list[str]], most: int) -> dict[str, list[float]]:
    """Every server answers a prompt before any gets the next. Ours must all say the same."""
    rates, turn = {name: [] for name in servers}, list(servers)
    for prompts in rounds:
        answers = {name: [] for name in servers}
        for prompt in prompts:
            turn.reverse()
            for name in turn:
                answers[name].append(ask(servers[name], [prompt], most))
            if len({own[-1].text for name, own in answers.items() if name.startswith("our")}) > 1:
                raise SystemExit(f"speculation changed the answer to {prompt!r}")
        for name, own in answers.items():
            rates[name].append(sum(each.tokens - 1 for each in own) / sum(each.decode_s for each in own))
        click.echo({name: round(own[-1], 1) for name, own in rates.items()}, err=True)
    return rates


def alone_and_together(client: openai.OpenAI, round: int) -> tuple[float, float]:
    """Tokens a second, with the prefill. The first asks two of the same questions, one after the other."""
    questions = [QUESTIONS[(round * CLIENTS + at) % len(QUESTIONS)] for at in range(CLIENTS)]
    prompts = [[f"{round + 1}. {question} Answer in detail."] for question in questions]  # None is in a cache yet.

    def timed(clients: int, own: list[list[str]]) -> tuple[float, list[str]]:
        start = time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            answers = list(pool.map(lambda texts: ask(client, texts, 96), own))
        return sum(each.tokens for each in answers) / (time.perf_counter() - start), [each.text for each in answers]

    (together, texts), (alone, own_texts) = timed(CLIENTS, prompts), timed(1, prompts[:2])
    click.echo(f"{alone:.1f}, {together:.1f}; the same text: {own_texts == texts[:2]}", err=True)
    return alone, together


def turns(client: openai.OpenAI, round: int) -> tuple[float, float]:
    """How soon each turn's first token comes, as a rate."""
    question = f"Text {round}:\n" + " ".join(topics["types"].split()[round * 50 :])[:9000] + "\nWhat is this about?"
    first = ask(client, [question], 24)
    second = ask(client, [question, first.text, "Can you say that more briefly?"], 2)
    click.echo(f"{first.first_s:.2f} s, {second.first_s:.2f} s", err=True)
    return 1 / first.first_s, 1 / second.first_s


def paired(measure: Callable, *clients: openai.OpenAI) -> list[str]:
    found = {client: [] for client in clients}
    for round in range(ROUNDS):
        for client in clients[:: -1 if round % 2 else 1]:
            found[client].append(measure(client, round))
    return [cell(*zip(*own, strict=True)) for own in found.values()]


@click.command(help=__doc__)
@click.argument("cases", nargs=-1, type=click.Choice(["edit", "questions", "clients", "turns"]))
@click.option("--llama-cpp", type=click.Path(exists=True, path_type=Path), required=True, help="Its source, built.")
@click.option("--work", type=click.Path(path_type=Path), default="artifacts/benchmarks", show_default=True)
@click.option("--threads", default=2, show_default=True)
def main(cases: tuple[str, ...], llama_cpp: Path, work: Path, threads: int) -> None:
    work.mkdir(parents=True, exist_ok=True)
    large, small = (
        Setup(f"smollm2-{size}", work.resolve(), threads, llama_cpp, None, None) for size in ("1.7b", "135m")
    )
    rows = [["case", "qcompile", "llama.cpp Q4_0"]]
    for case in cases or ("edit", "questions", "clients", "turns"):
        with ExitStack() as stack:

            def ours(*flags: object) -> openai.OpenAI:
                return stack.enter_context(Served(Qcompile(large).artifact, f"--threads={threads}", *flags)).client

            def theirs(*flags: object, slots: int = 1) -> openai.OpenAI:
                return stack.enter_context(llama_server(large, "-np", slots, *flags))

            if case == "clients":
                rows.append([case, *paired(alone_and_together, ours(), theirs(slots=CLIENTS))])
                continue
            if case == "turns":
                rows.append([case, *paired(turns, ours(), theirs())])
                continue
            servers = {"our plain": ours("--no-speculate"), "our lookup": ours(), "their plain": theirs()}
            lookup = ["--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", 3, "--spec-ngram-simple-size-m", 8]
            servers["their lookup"] = theirs(*lookup)
            if case == "edit":
                edits = [
                    [f"{task}. Give the whole function.\n```python\n{inspect.getsource(each)}```"]
                    for each, task in EDITS
                ]
                rates = decode_rates(servers, edits, 160)
            else:
                servers["our draft"] = ours("--draft", Qcompile(small).artifact)
                servers["their draft"] = theirs("--spec-type", "draft-simple", "-md", LlamaCpp(small).gguf)
                rates = decode_rates(servers, [QUESTIONS[at::ROUNDS] for at in range(ROUNDS)], NEW_TOKENS)
            for way in ("lookup", "draft")[: len(servers) // 2 - 1]:
                cells = (cell(rates[f"{who} plain"], rates[f"{who} {way}"]) for who in ("our", "their"))
                rows.append([f"{case}, {way}", *cells])
    click.echo(markdown_table(rows))


if __name__ == "__main__":
    main()
