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

# Linux's constants for renameat2.
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def check_replaceable(folder: Path) -> None:
    """Refuse an output path that holds anything but an artifact or an empty folder."""
    if not folder.exists() or is_artifact(folder):
        return
    if not folder.is_dir() or any(folder.iterdir()):
        raise InputError(f"{folder} exists and is not an artifact, so it is left alone. Choose another -o")


def _sibling(folder: Path, suffix: str) -> Path:
    """Return the hidden path `.NAME.suffix` beside `folder`."""
    return folder.with_name(f".{folder.name}.{suffix}")


@contextmanager
def _lock_file(path: Path, waiting_message: str) -> Iterator[None]:
    """Hold an exclusive lock on the file `path`, waiting for it if need be.

    The holder removes the file as it leaves. So whoever gets a lock checks that its file is still the one there.
    """
    while True:
        with path.open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                _log.info("%s", waiting_message)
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
    """Be the only writer of `folder`. Whatever a killed writer left behind is cleared first."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with _lock_file(_sibling(folder, "lock"), f"waiting for another compile of {folder}"):
            old = _sibling(folder, "old")
            if old.exists() and not folder.exists():
                old.rename(folder)
            for leftover in ("new", "old"):
                shutil.rmtree(_sibling(folder, leftover), ignore_errors=True)
            yield
    except OSError as error:
        cause = error.strerror or error
        raise CompileError(f"cannot write {folder}: {cause}. Free some space, or choose another -o") from error


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, which takes `folder`'s place if the block succeeds. Call it while `locked`."""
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
    """Yield a path for work that outlives a failure or a kill, and goes if the block succeeds."""
    work = _sibling(folder, "work")
    yield work
    shutil.rmtree(work, ignore_errors=True)


def carry_over(name: Path | str, old: Path, new: Path) -> None:
    """Share a file between two folders without copying it, where the file system can."""
    source = old / name
    target = new / name
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)


def _keep_users_files(old: Path, new: Path) -> None:
    """Carry over the notes or results that someone saved inside the old artifact."""
    try:
        artifact_files = {MANIFEST, *read_manifest(old).files}
    except ArtifactError:
        artifact_files = {MANIFEST}
    for path in old.rglob("*"):
        name = path.relative_to(old)
        is_users_file = (path.is_file() or path.is_symlink()) and str(name) not in artifact_files
        if is_users_file and not (new / name).exists():
            carry_over(name, old, new)


def _sync(path: Path) -> None:
    """Flush a file or a folder to the disk."""
    if not path.is_symlink():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _swap(staging: Path, folder: Path) -> None:
    """Put `staging` in the place of `folder`. Afterwards `staging` holds the old artifact, if there was one."""
    if not folder.exists():
        staging.rename(folder)
    elif not _exchange(staging, folder):
        # Network file systems cannot exchange. If this is killed halfway, `locked` puts the old one back.
        old = folder.rename(_sibling(folder, "old"))
        staging.rename(folder)
        old.rename(staging)


def _exchange(first: Path, second: Path) -> bool:
    """Exchange two paths in one step, and return whether that worked."""
    libc = ctypes.CDLL(None)
    status: int = libc.renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE)
    return status == 0
