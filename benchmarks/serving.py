"""Speculation, concurrent clients and the prefix cache, through our server and llama.cpp's. See docs/performance.md."""

import inspect
import itertools
import shutil
import socket
import subprocess
import textwrap
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

import click
import openai

from contenders import LlamaCpp, Qcompile, Setup, markdown_table
from paired_rounds import in_turn, ratios, speed_up_cell
from served import Served

CASES = ("edit", "questions", "clients", "turns")
ROUNDS = 5
NEW_TOKENS = 64
CLIENTS = 8
QUESTIONS = [
    "Why is the sky blue?",
    "How do vaccines work?",
    "What caused the First World War?",
    "How do I cook rice?",
    "What is inflation?",
    "Explain photosynthesis.",
    "How can I sleep better?",
    "What is a black hole?",
    "Why do leaves change colour?",
    "How does a bicycle stay upright?",
    "Who was Marie Curie?",
    "What is DNA?",
    "How should I prepare for a job interview?",
    "What should I see in Rome?",
    "How do tides work?",
    "What is the difference between a virus and a bacterium?",
    "How do I start running?",
    "What is democracy?",
    "How does the internet work?",
    "Why do we have seasons?",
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
    first_token_s: float
    decode_s: float


def ask(client: openai.OpenAI, texts: list[str], max_tokens: int = NEW_TOKENS) -> Answer:
    """Stream a greedy answer to a conversation, and time it. The texts are the user's and the model's in turn."""
    roles = itertools.cycle(["user", "assistant"])
    messages = [{"role": next(roles), "content": text} for text in texts]
    options = {"max_tokens": max_tokens, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    pieces = []
    arrivals = []
    start = time.perf_counter()
    for chunk in client.chat.completions.create(model="any", messages=messages, **options):
        if chunk.choices and chunk.choices[0].delta.content:
            pieces.append(chunk.choices[0].delta.content)
            arrivals.append(time.perf_counter())
    return Answer(
        text="".join(pieces),
        tokens=chunk.usage.completion_tokens,
        first_token_s=arrivals[0] - start,
        decode_s=time.perf_counter() - arrivals[0],
    )


@contextmanager
def llama_server(setup: Setup, *flags: object) -> Iterator[openai.OpenAI]:
    """Run llama-server on a free loopback port, and yield a client once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    peer = LlamaCpp(setup)
    url = f"http://127.0.0.1:{port}"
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


def cell(base_rates: Sequence[float], rates: Sequence[float]) -> str:
    """Print the median rate without and with a feature, and the speed-up."""
    return f"{median(base_rates):.3g} → {median(rates):.3g}: {speed_up_cell(ratios(rates, base_rates))}"


def decode_rates(servers: dict[str, openai.OpenAI], rounds: list[list[str]], max_tokens: int) -> dict[str, list[float]]:
    """Return each server's decode rate on each round's prompts.

    Every server answers a prompt before any gets the next. Ours must all say the same.
    """
    rates = {name: [] for name in servers}
    order = list(servers)
    for prompts in rounds:
        answers = {name: [] for name in servers}
        for prompt in prompts:
            order.reverse()
            for name in order:
                answers[name].append(ask(servers[name], [prompt], max_tokens))
            our_texts = {answers[name][-1].text for name in servers if name.startswith("our")}
            if len(our_texts) > 1:
                raise SystemExit(f"speculation changed the answer to {prompt!r}")
        for name in servers:
            decoded_tokens = sum(answer.tokens - 1 for answer in answers[name])
            seconds = sum(answer.decode_s for answer in answers[name])
            rates[name].append(decoded_tokens / seconds)
        click.echo({name: round(rates[name][-1], 1) for name in servers}, err=True)
    return rates


def _throughput(client: openai.OpenAI, prompts: list[str], clients: int) -> tuple[float, list[str]]:
    """Ask with that many clients at once. Return the tokens a second, prefill included, and the answers' texts."""
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        answers = list(pool.map(lambda prompt: ask(client, [prompt], max_tokens=96), prompts))
    seconds = time.perf_counter() - start
    tokens = sum(answer.tokens for answer in answers)
    return tokens / seconds, [answer.text for answer in answers]


def alone_and_together(client: openai.OpenAI, round_index: int) -> tuple[float, float]:
    """Return the throughput of one client, and of several. The one asks two of the same questions in turn."""
    first = round_index * CLIENTS
    questions = [QUESTIONS[(first + offset) % len(QUESTIONS)] for offset in range(CLIENTS)]
    # The number keeps the prompts out of the prefix cache.
    prompts = [f"{round_index + 1}. {question} Answer in detail." for question in questions]
    together, texts_together = _throughput(client, prompts, clients=CLIENTS)
    alone, texts_alone = _throughput(client, prompts[:2], clients=1)
    click.echo(f"{alone:.1f}, {together:.1f}; the same text: {texts_alone == texts_together[:2]}", err=True)
    return alone, together


def turns(client: openai.OpenAI, round_index: int) -> tuple[float, float]:
    """Return the inverse of the time to the first token, for a long first turn and for the turn after it."""
    words = topics["types"].split()[round_index * 50 :]
    document = " ".join(words)[:9000]
    question = f"Text {round_index}:\n{document}\nWhat is this about?"
    first = ask(client, [question], max_tokens=24)
    second = ask(client, [question, first.text, "Can you say that more briefly?"], max_tokens=2)
    click.echo(f"{first.first_token_s:.2f} s, {second.first_token_s:.2f} s", err=True)
    return 1 / first.first_token_s, 1 / second.first_token_s


def paired(measure: Callable[[openai.OpenAI, int], tuple[float, float]], *clients: openai.OpenAI) -> list[str]:
    """Return a cell for each server. `measure` gives one round's rate without a feature, and with it."""
    base_rates = {client: [] for client in clients}
    rates = {client: [] for client in clients}
    for round_index in range(ROUNDS):
        for client in in_turn(clients, round_index):
            base_rate, rate = measure(client, round_index)
            base_rates[client].append(base_rate)
            rates[client].append(rate)
    return [cell(base_rates[client], rates[client]) for client in clients]


def measure_case(case: str, target: Setup, draft: Setup, cpu: str, stack: ExitStack) -> list[list[str]]:
    """Return a case's rows of the table. Its servers run until `stack` closes."""

    def ours(*flags: object) -> openai.OpenAI:
        server = Served(Qcompile(target, cpu=cpu).artifact, f"--threads={target.threads}", *flags)
        return stack.enter_context(server).client

    def theirs(*flags: object, slots: int = 1) -> openai.OpenAI:
        return stack.enter_context(llama_server(target, "-np", slots, *flags))

    has_peer = target.llama_cpp is not None
    if case == "clients":
        peers = [theirs(slots=CLIENTS)] if has_peer else []
        return [[case, *paired(alone_and_together, ours(), *peers)]]
    if case == "turns":
        peers = [theirs()] if has_peer else []
        return [[case, *paired(turns, ours(), *peers)]]

    servers = {"our plain": ours("--no-speculate"), "our lookup": ours()}
    if has_peer:
        lookup = ["--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", 3, "--spec-ngram-simple-size-m", 8]
        servers |= {"their plain": theirs(), "their lookup": theirs(*lookup)}
    if case == "edit":
        methods = ["lookup"]
        rounds = [
            [f"{task}. Give the whole function.\n```python\n{inspect.getsource(function)}```"]
            for function, task in EDITS
        ]
        rates = decode_rates(servers, rounds, max_tokens=160)
    else:
        methods = ["lookup", "draft"]
        servers["our draft"] = ours("--draft", Qcompile(draft, cpu=cpu).artifact)
        if has_peer:
            servers["their draft"] = theirs("--spec-type", "draft-simple", "-md", LlamaCpp(draft).gguf)
        rounds = [QUESTIONS[round_index::ROUNDS] for round_index in range(ROUNDS)]
        rates = decode_rates(servers, rounds, max_tokens=NEW_TOKENS)

    sides = ["our", "their"] if has_peer else ["our"]
    rows = []
    for method in methods:
        cells = [cell(rates[f"{side} plain"], rates[f"{side} {method}"]) for side in sides]
        rows.append([f"{case}, {method}", *cells])
    return rows


@click.command(help=__doc__)
@click.argument("cases", nargs=-1, type=click.Choice(CASES))
@click.option("--llama-cpp", type=click.Path(exists=True, path_type=Path), help="Its source, built.")
@click.option("--target-cpu", default="host", show_default=True)
@click.option("--work", type=click.Path(path_type=Path), default="artifacts/benchmarks", show_default=True)
@click.option("--threads", default=2, show_default=True)
def main(cases: tuple[str, ...], llama_cpp: Path | None, target_cpu: str, work: Path, threads: int) -> None:
    work.mkdir(parents=True, exist_ok=True)
    target = Setup(model="smollm2-1.7b", work=work.resolve(), threads=threads, llama_cpp=llama_cpp)
    draft = Setup(model="smollm2-135m", work=work.resolve(), threads=threads, llama_cpp=llama_cpp)
    rows = [["case", "qcompile", "llama.cpp Q4_0"] if llama_cpp else ["case", "qcompile"]]
    for case in cases or CASES:
        with ExitStack() as stack:
            rows += measure_case(case, target, draft, target_cpu, stack)
    click.echo(markdown_table(rows))


if __name__ == "__main__":
    main()
