"""`qcompile list` and `qcompile rm`."""

import json
import logging
import time
from pathlib import Path

import click

from qcompile.errors import InputError

_log = logging.getLogger("qcompile")


@click.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print a list of objects.")
def list_command(as_json: bool) -> None:
    """List the artifacts that were compiled for a model's name."""
    from qcompile.model_store import store_folder, stored_artifacts
    from qcompile.report import megabytes, table

    entries = []
    rows = [["name", "task", "size", "compiled", "model"]]
    for stored in stored_artifacts():
        task = stored.manifest.recipe.task if stored.manifest else "unreadable"
        model = stored.manifest.source.model if stored.manifest else ""
        day = time.strftime("%Y-%m-%d", time.localtime(stored.folder.stat().st_mtime))
        rows.append([stored.name, task, megabytes(stored.bytes), day, model])
        entries.append(dict(zip(rows[0], rows[-1], strict=True)) | {"size": stored.bytes, "path": str(stored.folder)})
    if as_json:
        click.echo(json.dumps(entries, indent=1))
    elif entries:
        click.echo(table(rows))
    else:
        _log.info("%s is empty. `qcompile run MODEL` compiles into it", store_folder())


@click.command("rm")
@click.argument("names", nargs=-1, required=True)
def remove_command(names: tuple[str, ...]) -> None:
    """Delete artifacts. Give a name from `qcompile list`, a model's name for all of its own, or a folder."""
    from qcompile.model_store import remove_artifact

    folders = [folder for name in names for folder in _meant_by(name)]
    for folder in dict.fromkeys(folders):
        remove_artifact(folder)
        click.echo(f"removed {folder}")
        if folder.exists():
            _log.warning("%s stays, with the files in it that are not the artifact's", folder)


def _meant_by(name: str) -> list[Path]:
    from qcompile import model_store
    from qcompile.cli.loading import named_artifact
    from qcompile.runtime.artifact.manifest import is_artifact

    if folder := named_artifact(name):
        if not is_artifact(folder):
            raise InputError(f"{name} is not an artifact, so it is left alone")
        return [folder.resolve()]
    if stored := model_store.made_from(name):
        return [each.folder.resolve() for each in stored]
    raise InputError(f"there is no artifact {name!r}, nor any of such a model. `qcompile list` shows them")
