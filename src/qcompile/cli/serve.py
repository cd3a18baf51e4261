"""`qcompile serve`."""

import re
from pathlib import Path

import click

from qcompile.cli.loading import loading_options, split_options, thinking_options
from qcompile.cli.parameters import option_group


def _checked_origins(_context: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> list[str]:
    """Return the origins as browsers write them, since any other spelling would never match."""
    origins = [origin.lower().removesuffix("/") for origin in given]
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*,\s]+", origin):
            raise click.BadParameter(f"{origin!r} is not an origin. Give one such as http://localhost:3000, or *")
    return [re.sub(r"^(http://.+):80$|^(https://.+):443$", r"\1\2", origin) for origin in origins]


@click.command("serve")
@click.option("--host", default="127.0.0.1", show_default=True, help="0.0.0.0 opens it to the network.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 picks a free one.")
@click.option("--api-key", envvar="QCOMPILE_API_KEY", show_envvar=True, help="Clients must send it as a bearer token.")
@click.option(
    "--max-queue",
    type=click.IntRange(1),
    default=256,
    show_default=True,
    metavar="N",
    help="Answers that may be running or waiting.",
)
@click.option(
    "--allow-origin",
    "origins",
    multiple=True,
    callback=_checked_origins,
    metavar="ORIGIN",
    help="Let web pages from there call the server (CORS). Repeat it for more, or give * for all.",
)
@option_group(*thinking_options)
@loading_options
def serve_command(
    host: str, port: int, api_key: str | None, max_queue: int, origins: list[str], **options: object
) -> None:
    """Serve a model with OpenAI's API. Given one that is not compiled, compile it first."""
    from qcompile.serve.app import make_app
    from qcompile.serve.listener import bind, serve

    if api_key is not None and not api_key.strip():
        raise click.UsageError("--api-key is empty. Give a key, or drop the option")
    loader, settings = split_options(options)
    with bind(host, port) as listener:
        path = Path(loader.artifact_or_model)
        name = path.resolve().name if path.exists() else loader.artifact_or_model
        app = make_app(loader.load(), name, defaults=settings, api_key=api_key, max_queue=max_queue, origins=origins)
        serve(app, listener, has_key=bool(api_key))
