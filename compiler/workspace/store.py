"""Replaces an artifact's folder in one step, so that a reader sees all of the old one or all of the new."""

import ctypes
import fcntl
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qcompile.errors import ArtifactError, CompileError, InputError
from qcompile.runtime.artifact.manifest import MANIFEST, is_artifact, read_manifest

_log = logging.getLogger("qcompile")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def check_replaceable(folder: Path) -> None:
    if folder.exists() and not is_artifact(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an artifact, so it is left alone. Choose another -o")


def _sibling(folder: Path, suffix: str) -> Path:
    return folder.with_name(f".{folder.name}.{suffix}")


@contextmanager
def _lock_file(path: Path, waiting: str) -> Iterator[None]:
    """The holder removes the file as it leaves. So whoever gets a lock checks that its file is still the one there."""
    while True:
        with path.open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                _log.info("%s", waiting)
                fcntl.flock(file, fcntl.LOCK_EX)
            try:
                is_current = os.path.samestat(os.fstat(file.fileno()), path.stat())
            except FileNotFoundError:
                is_current = False
            if is_current:
                try:
                    yield
                finally:
                    path.unlink(missing_ok=True)
                return


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """One writer at a time. Whatever a killed one left behind is cleared first."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with _lock_file(_sibling(folder, "lock"), f"waiting for another compile of {folder}"):
            if _sibling(folder, "old").exists() and not folder.exists():
                _sibling(folder, "old").rename(folder)
            for leftover in ("new", "old"):
                shutil.rmtree(_sibling(folder, leftover), ignore_errors=True)
            yield
    except OSError as error:
        cause = error.strerror or error
        raise CompileError(f"cannot write {folder}: {cause}. Free some space, or choose another -o") from error


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields an empty folder, which takes `folder`'s place if the block succeeds. Call it while `locked`."""
    staging = _sibling(folder, "new")
    staging.mkdir()
    try:
        yield staging
        check_replaceable(folder)
        _keep_users_files(folder, staging)
        for path in [*staging.rglob("*"), staging]:
            _sync(path)
        _swap(staging, folder)
        _sync(folder.parent)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def lasting_work(folder: Path) -> Iterator[Path]:
    """Yields a path for work that outlives a failure or a kill, and goes if the block succeeds."""
    yield _sibling(folder, "work")
    shutil.rmtree(_sibling(folder, "work"), ignore_errors=True)


def carry_over(name: Path | str, old: Path, new: Path) -> None:
    """Share a file between two folders without copying it, where the file system can."""
    (new / name).parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(old / name, new / name, follow_symlinks=False)
    except OSError:
        shutil.copy2(old / name, new / name, follow_symlinks=False)


def _keep_users_files(old: Path, new: Path) -> None:
    """Notes or results that someone saved inside an artifact outlive a new compile."""
    try:
        own = {MANIFEST, *read_manifest(old).files}
    except ArtifactError:
        own = {MANIFEST}
    for path in old.rglob("*"):
        name = path.relative_to(old)
        if (path.is_file() or path.is_symlink()) and str(name) not in own and not (new / name).exists():
            carry_over(name, old, new)


def _sync(path: Path) -> None:
    if not path.is_symlink():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _swap(staging: Path, folder: Path) -> None:
    """Afterwards `staging` holds the old artifact, if there was one."""
    if not folder.exists():
        staging.rename(folder)
    elif ctypes.CDLL(None).renameat2(_AT_FDCWD, bytes(staging), _AT_FDCWD, bytes(folder), _RENAME_EXCHANGE):
        # Network file systems cannot exchange. If this is killed halfway, `locked` puts the old one back.
        old = folder.rename(_sibling(folder, "old"))
        staging.rename(folder)
        old.rename(staging)
