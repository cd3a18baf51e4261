"""`qcompile serve`."""

from pathlib import Path
from typing import Any

import click

from qcompile.cli.loading import loading_options, split_options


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
@loading_options
def serve_command(host: str, port: int, api_key: str | None, max_queue: int, **options: Any) -> None:
    """Serve a model with OpenAI's API. Given one that is not compiled, compile it first."""
    from qcompile.serve.app import make_app
    from qcompile.serve.listener import bind, serve

    if api_key is not None and not api_key.strip():
        raise click.UsageError("--api-key is empty. Give a key, or drop the option")
    load, settings = split_options(options)
    with bind(host, port) as listener:
        name = options["artifact_or_model"]
        app = make_app(load(), Path(name).resolve().name if Path(name).exists() else name, settings, api_key, max_queue)
        serve(app, listener, has_key=bool(api_key))
