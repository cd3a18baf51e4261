"""`qcompile chat`."""

from __future__ import annotations

import contextlib
import io
import logging
import select
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import click

from qcompile.cli.loading import image_option, loading_options, sampling_options, split_options
from qcompile.cli.run import print_stream, summary
from qcompile.errors import InputError

if TYPE_CHECKING:
    from qcompile import Result
    from qcompile.conversation import Conversation

_HELP = (
    "/image FILE adds a picture to the next question, /reset forgets the chat, /stats shows the last answer's speed, "
    "/exit or Ctrl-D ends. Ctrl-C stops an answer."
)
_COMMANDS = ("/exit", "/quit", "/reset", "/stats")
_PASTE_GAP_S = 0.05
"""A pasted line follows the one before it sooner than this, and a typed one does not."""
_log = logging.getLogger("qcompile")


@click.command("chat")
@click.option("-n", "--max-new-tokens", type=int, help="In each answer.  [default: until the context is full]")
@image_option
@sampling_options
@loading_options
def chat_command(images: tuple[str, ...], **options: object) -> None:
    """Talk to a model. Given one that is not compiled, compile it first."""
    from qcompile.conversation import Conversation
    from qcompile.runtime.images.pictures import Picture

    pictures = list(map(Picture.of, images))
    loader, settings = split_options(options)
    model = loader.load()
    conversation = Conversation(model, settings)
    last: Result | None = None
    _log.info(_HELP)
    for line in _turns():
        match line.strip().lower():
            case "/exit" | "/quit":
                break
            case "/reset":
                conversation.messages = []
                pictures.clear()
                last = None
                _log.info("The chat starts anew.")
            case "/stats" if last:
                used = last.prompt_tokens + len(last.tokens)
                click.echo(f"{summary(last)}; context: {used} of {model.context} tokens")
            case "/stats":
                click.echo("There is no answer yet.")
            case command if command.startswith("/image "):
                _, path = line.split(maxsplit=1)
                with _warning_of_bad_input():
                    pictures.append(Picture.of(path.strip().strip("'\"")))  # A terminal quotes a file that is dropped.
            case command if command.startswith("/") and command[1:].isalpha():
                _log.info(_HELP)
            case _:
                with _warning_of_bad_input():
                    last = _answer(conversation, line, pictures)
                pictures.clear()


@contextlib.contextmanager
def _warning_of_bad_input() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        _log.warning("%s", error)


def _turns() -> Iterator[str]:
    """Read the user's turns, but for blank ones. Ctrl-C clears the one being typed."""
    with contextlib.suppress(ImportError):  # With it, `input` edits lines. Not every Python has it.
        import readline  # noqa: F401
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    while True:
        try:
            turn = _typed_or_pasted() if sys.stdin.isatty() else input()
            if turn.strip():
                yield turn
        except KeyboardInterrupt:
            click.echo()
        except EOFError:
            return


def _typed_or_pasted() -> str:
    """Read a line from the terminal, and all the lines that were pasted with it."""
    lines = [input("> ")]
    if lines[0].strip().lower() in _COMMANDS:
        return lines[0]
    while _is_being_pasted():
        lines.append(input())
    return "\n".join(lines).strip("\n")


def _is_being_pasted() -> bool:
    if sys.platform == "win32":  # Its `select` takes only sockets.
        import msvcrt

        time.sleep(_PASTE_GAP_S)
        return msvcrt.kbhit()
    return bool(select.select([sys.stdin], [], [], _PASTE_GAP_S)[0])


def _answer(conversation: Conversation, question: str, pictures: Sequence[object]) -> Result:
    """Print the answer as it is made, until it ends or Ctrl-C stops it."""
    stream, dropped = conversation.ask(question, pictures)
    if dropped:
        turns = f"{dropped} turns were" if dropped > 1 else "turn was"
        _log.warning("the context is full, so the oldest %s dropped", turns)
    was_interrupted = False

    def stop(*_: object) -> None:
        """Stop the answer without an exception, which could strike halfway through a step."""
        nonlocal was_interrupted
        was_interrupted = True
        stream.cancel()

    usual_handler = signal.signal(signal.SIGINT, stop)
    try:
        print_stream(stream)
    finally:
        signal.signal(signal.SIGINT, usual_handler)
    click.echo()
    result = stream.result
    conversation.record(result.text, result.reasoning_content)
    if was_interrupted:
        _log.info("(stopped)")
    elif result.finish_reason == "length":
        _log.warning("the answer was cut at %d tokens. Raise --max-new-tokens or --context", len(result.tokens))
    return result
