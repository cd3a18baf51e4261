"""Keeps what is slow to compute and small to store in the user's cache folder, for later compiles of the same model."""

import hashlib
import io
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import msgspec
import numpy as np
import platformdirs
from numpy.typing import NDArray

from qcompile.files import write_whole

_Scalar = TypeVar("_Scalar", bound=np.generic)


def kept(what: str, key: object, compute: Callable[[], NDArray[_Scalar]]) -> NDArray[_Scalar]:
    """Return the array that an earlier compile kept for `key`, or else compute and keep it. `what` is for the user."""
    digest = hashlib.sha256(msgspec.json.encode([what, key])).hexdigest()
    path = platformdirs.user_cache_path("qcompile") / "calibration" / f"{digest}.npy"
    with suppress(OSError, ValueError, EOFError):
        array: NDArray[_Scalar] = np.load(path)
        logging.getLogger("qcompile").info("reusing %s, from %s", what, path)
        return array
    array = compute()
    content = io.BytesIO()
    np.save(content, array)
    with suppress(OSError):  # Without a cache that can be written, it is only computed again.
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, content.getvalue())
    return array
