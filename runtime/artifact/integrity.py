"""Finds damage in an artifact's files, and keeps a load from mixing two versions of them."""

import hashlib
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar

import msgspec

from qcompile.errors import ArtifactError, QcompileError
from qcompile.runtime.artifact.images import TOWER
from qcompile.runtime.artifact.manifest import MANIFEST, RESCALING, Manifest, read_manifest

Loaded = TypeVar("Loaded")

_MOST_ATTEMPTS = 5


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def seal(folder: Path) -> None:
    """Give the folder's manifest the checksums that it lacks, and the weights' present time of change."""
    manifest = read_manifest(folder)
    checksums = {name: manifest.checksums.get(name) or _checksum(folder / name) for name in manifest.files}
    modified = (folder / manifest.weights).stat().st_mtime_ns
    msgspec.structs.replace(manifest, checksums=checksums, weights_modified_ns=modified).write(folder)


def find_damage(
    manifest: Manifest, folder: Path, names: Collection[str] | None = None, *, reads_weights: bool | None = None
) -> str | None:
    """Say what is wrong with the named files, or with any file, if something is.

    The weights take seconds to read. Unless `reads_weights` decides, they are read only if their time has changed.
    """
    for name, size in manifest.files.items():
        if names is not None and name not in names:
            continue
        path = folder / name
        if not path.is_file():
            return f"{name} is missing"
        status = path.stat()
        if status.st_size != size:
            return f"{name} has {status.st_size} bytes instead of {size}"
        if not os.access(path, os.R_OK):
            raise ArtifactError(f"this user may not read {path}. Have its owner run `chmod a+r` on it")
        if name == manifest.weights:
            if reads_weights is None:
                reads_weights = status.st_mtime_ns != manifest.weights_modified_ns
            if not reads_weights:
                continue
        if name in manifest.checksums and _checksum(path) != manifest.checksums[name]:
            return f"{name} does not match its checksum"
    return None


def shared_files(manifest: Manifest) -> list[str]:
    """Return the files that every build needs to run: the weights, the tokenizer and the like.

    A vision tower is checked as it is loaded, by a manifest of its own.
    """
    not_needed = {RESCALING, *(build.vmfb for build in manifest.builds)}
    return [name for name in manifest.files if name not in not_needed and not name.startswith(("ir/", f"{TOWER}/"))]


def load_one_version(folder: Path, load: Callable[[], Loaded]) -> Loaded:
    """Call `load` again if a compile replaces the folder meanwhile, since it may then have read files of both."""
    for _ in range(_MOST_ATTEMPTS):
        version = _version_of(folder)
        try:
            loaded = load()
            if _version_of(folder) == version:
                return loaded
        except (QcompileError, OSError):
            if _version_of(folder) == version:
                raise
    raise ArtifactError(f"{folder} was replaced each time that it was loaded. Wait for the compiles to end")


def _version_of(folder: Path) -> tuple[int, int] | None:
    """Identify the artifact that is in `folder` now. A later manifest may reuse an inode, but has another time."""
    try:
        status = (folder / MANIFEST).stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns
