"""The artifacts that commands compile for a model's name, kept in the user's cache so that any directory finds them."""

import contextlib
import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from qcompile.aliases import ALIASES
from qcompile.errors import ArtifactError
from qcompile.runtime.artifact.manifest import MANIFEST, Manifest, is_artifact, read_manifest


def store_folder() -> Path:
    chosen = os.environ.get("QCOMPILE_MODELS")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("qcompile") / "models"


def source_name(model: str) -> str:
    """Return a model's name as a manifest has it: a hub id, or an absolute path."""
    path = Path(model).expanduser()
    return str(path.resolve()) if path.exists() else ALIASES.get(model.lower(), model)


def folder_for(model: str) -> Path:
    """Return the folder for a model's artifacts: its owner's on the hub, or one for the directory that it is in."""
    source = Path(source_name(model))
    if source.is_absolute():
        return store_folder() / f"local-{hashlib.sha256(bytes(source.parent)).hexdigest()[:8]}"
    return store_folder() / (source.parent.name or "hub")


@dataclass(frozen=True)
class Stored:
    """An artifact in the store."""

    folder: Path
    manifest: Manifest | None
    """None if it is damaged, or from a later release."""

    @property
    def name(self) -> str:
        return f"{self.folder.parent.name}/{self.folder.name}"

    @property
    def bytes(self) -> int:
        return sum(path.stat().st_size for path in self.folder.rglob("*") if path.is_file())


def stored_artifacts() -> list[Stored]:
    """Return all of the store's artifacts, by name. A compile that is under way has a hidden folder."""
    found = []
    for folder in sorted(filter(is_artifact, store_folder().glob("*/[!.]*"))):
        try:
            found.append(Stored(folder, read_manifest(folder)))
        except ArtifactError:
            found.append(Stored(folder, None))
    return found


def named(name: str) -> list[Stored]:
    """Return the artifacts of that name, with or without its owner, in either letter case."""
    return [each for each in stored_artifacts() if name.lower() in (each.name.lower(), each.folder.name.lower())]


def made_from(model: str) -> list[Stored]:
    """Return the artifacts of a model."""
    source = source_name(model).lower()
    return [each for each in stored_artifacts() if each.manifest and each.manifest.source.model.lower() == source]


def remove_artifact(folder: Path) -> None:
    """Delete an artifact's own files, and its folder unless others were saved in it."""
    try:
        files = {folder / name for name in read_manifest(folder).files}
    except ArtifactError:
        files = set(folder.rglob("*"))
    files.discard(folder / MANIFEST)
    for path in sorted(folder.rglob("*"), reverse=True):
        if path.is_dir() and not path.is_symlink():
            with contextlib.suppress(OSError):
                path.rmdir()
        elif path in files:
            path.unlink()
    (folder / MANIFEST).unlink()  # It goes last, so that an interrupted removal can be done again.
    with contextlib.suppress(OSError):
        folder.rmdir()
