"""The `qcompile` command. These modules only parse and print, and import the rest when a command runs."""

import difflib
import logging
import re
from pathlib import Path

import click

from qcompile.aliases import ALIASES
from qcompile.cli.bench import bench_command, profile_command
from qcompile.cli.chat import chat_command
from qcompile.cli.compile import compile_command, rebuild_command
from qcompile.cli.devices import devices_command
from qcompile.cli.embed import embed_command, rerank_command
from qcompile.cli.evaluate import eval_command
from qcompile.cli.inspect import inspect_command
from qcompile.cli.run import run_command
from qcompile.cli.serve import serve_command
from qcompile.cli.store import list_command, remove_command
from qcompile.errors import QcompileError
from qcompile.version import __version__

_PLAIN_HUB_ID = "ctrl"
"""The one model that compiles and has neither an owner nor a digit in its id."""


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        click.echo(prefix + record.getMessage(), err=True)


class _Commands(click.Group):
    """The group of commands. `compile` is the default one, and our errors are printed without a traceback."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and args[0] not in (*self.commands, "-h", "--help", "--version"):
            self._refuse_unknown_command(ctx, args[0])
            args = ["compile", *args]
        return super().parse_args(ctx, args)

    def _refuse_unknown_command(self, ctx: click.Context, word: str) -> None:
        """Refuse a plain word, which is meant as a command. A hub id has an owner or, like gpt2, a digit."""
        is_known_model = word.lower() in (*ALIASES, _PLAIN_HUB_ID)
        if is_known_model or not re.fullmatch(r"\w[\w-]*", word) or Path(word).exists():
            return
        if re.search(r"\d", word) and word.lower().rstrip("0123456789") not in self.commands:
            return
        similar = difflib.get_close_matches(word.lower(), list(self.commands), n=1)
        hint = f"Did you mean `{similar[0]}`?" if similar else f"The commands are {', '.join(sorted(self.commands))}."
        ctx.fail(f"there is no command or folder {word!r}. {hint} For a hub model, run `qcompile compile {word}`")

    def invoke(self, ctx: click.Context) -> object:
        log = logging.getLogger("qcompile")
        handler = _StderrHandler()
        level = log.level
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        log.propagate = False  # A library that we import adds a handler to the root logger.
        try:
            return super().invoke(ctx)
        except QcompileError as error:
            raise click.ClickException(str(error)) from error
        except BrokenPipeError:
            raise  # click ends quietly when a pager or `head` stops reading.
        except OSError as error:
            raise click.ClickException(f"{error.filename or 'a file'}: {error.strerror or error}") from error
        finally:
            log.removeHandler(handler)
            log.setLevel(level)
            log.propagate = True


@click.group(
    cls=_Commands,
    commands=[
        compile_command,
        run_command,
        chat_command,
        serve_command,
        embed_command,
        rerank_command,
        list_command,
        remove_command,
        inspect_command,
        rebuild_command,
        devices_command,
        eval_command,
        bench_command,
        profile_command,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="qcompile")
def main() -> None:
    """Compile a quantized language model ahead of time, and generate text from it.

    `qcompile MODEL` is short for `qcompile compile MODEL`.
    """
