"""`qcompile serve`."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from qcompile.cli.loading import (
    ModelLoader,
    check_cluster_options,
    cluster_options,
    loading_options,
    split_options,
    thinking_options,
)
from qcompile.cli.parameters import option_group
from qcompile.sizes import parse_size

if TYPE_CHECKING:
    from qcompile.serve.models import Offer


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
@click.option(
    "--memory",
    metavar="SIZE",
    callback=lambda _context, _option, size: parse_size(size, "--memory") if size else None,
    help="For several models: the most that those loaded may take.  [default: 80% of the machine's]",
)
@click.option("--log-requests/--no-log-requests", default=True, help="A line on standard error for each request.")
@option_group(*thinking_options)
@loading_options
@click.argument("more_models", nargs=-1)
@cluster_options
def serve_command(
    host: str,
    port: int,
    api_key: str | None,
    max_queue: int,
    origins: list[str],
    memory: int | None,
    log_requests: bool,
    more_models: tuple[str, ...],
    cluster: str | None,
    replicas: int | None,
    **options: object,
) -> None:
    """Serve one or more models with OpenAI's API, each as NAME=MODEL if you like. Those not compiled are, first."""
    from qcompile.serve.app import ServerOptions, make_app
    from qcompile.serve.listener import bind, serve

    if api_key is not None and not api_key.strip():
        raise click.UsageError("--api-key is empty. Give a key, or drop the option")
    loader, settings = split_options(options)
    if more_models and loader.draft:
        raise click.UsageError("--draft goes with one model. Drop it, or the other models")
    check_cluster_options(cluster, replicas)
    server = ServerOptions(
        max_queue=max_queue,
        defaults=settings,
        api_key=api_key,
        origins=origins,
        memory=memory,
        logs_requests=log_requests,
    )
    with bind(host, port) as listener:
        loaders = [_named_and_compiled(loader, model) for model in (loader.artifact_or_model, *more_models)]
        if not cluster:
            serve(make_app([_offer(*each) for each in loaders], server), listener, has_key=bool(api_key))
            return
        host, port, *_ = listener.getsockname()

    from qcompile.cluster.connection import connected, plan_replicas
    from qcompile.cluster.service import serve_on_cluster

    with connected(cluster):
        artifacts = [Path(each.artifact_or_model) for _, each in loaders]
        planned = plan_replicas(artifacts, replicas, loader.threads, loader.device)
        offers = [_offer(name, replace(each, threads=planned.threads)) for name, each in loaders]
        serve_on_cluster(offers, server, planned, host, port)


def _named_and_compiled(loader: ModelLoader, given: str) -> tuple[str, ModelLoader]:
    """Return the name by which clients ask for a model, and the loader of its artifact."""
    name, equals, model = given.partition("=")
    if Path(given).exists():
        name, model = Path(given).resolve().name, given
    elif not (name and equals):
        name = model = given
    return name, replace(loader, artifact_or_model=model).compiled()


def _offer(name: str, loader: ModelLoader) -> Offer:
    """Describe a model without loading it. The options for a context and a cache do not apply to an encoder."""
    from qcompile.runtime.artifact.manifest import read_language_model, read_manifest
    from qcompile.runtime.artifact.state_sizes import choose_context, memory_needed
    from qcompile.runtime.encoder_instance import EncoderInstance
    from qcompile.serve.models import Offer

    folder = Path(loader.artifact_or_model)
    manifest = read_manifest(folder)
    memory = memory_needed(manifest, loader.context, loader.cache_tokens)
    if manifest.encoder:
        load = partial(EncoderInstance, folder, loader.threads, loader.device)
        return Offer(name=name, load=load, context=manifest.model.context, task=manifest.recipe.task, memory=memory)
    context = choose_context(read_language_model(folder), loader.context)
    reads_images = bool(manifest.step and manifest.step.image_width)
    return Offer(name=name, load=loader.load_compiled, context=context, reads_images=reads_images, memory=memory)
