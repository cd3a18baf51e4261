"""Runs the vision tower, and remembers its rows for the pictures that a chat sends again in each turn."""

import threading
from collections import OrderedDict
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from qcompile.errors import GenerationError
from qcompile.runtime.artifact.images import ImageInfo
from qcompile.runtime.images.pictures import Picture
from qcompile.runtime.images.tiles import tiles_of

Floats = NDArray[np.float32]

_KEPT_BYTES = 2**27


class Tower:
    """Turns pictures into rows. `run` takes one tile, as a batch of one."""

    def __init__(self, run: Callable[[Floats], Floats], info: ImageInfo) -> None:
        self._run = run
        self._info = info
        self._kept: OrderedDict[tuple[str, str], Floats] = OrderedDict()
        """By the cache salt and the picture's digest, with the least recently used first."""
        self._lock = threading.Lock()

    def rows_of(self, picture: Picture, cache_salt: str) -> Floats:
        """Return the rows of all the picture's tiles. Salts share none, since the time saved would tell."""
        key = (cache_salt, picture.digest)
        with self._lock:
            if key not in self._kept:
                rows = np.concatenate([self._run(tile[None]) for tile in tiles_of(picture.decode(), self._info)])
                if not np.isfinite(rows).all():
                    raise GenerationError("the vision tower gave NaN or infinity. Compile with a wider --precision")
                self._kept[key] = rows
            self._kept.move_to_end(key)
            rows = self._kept[key]
            while sum(each.nbytes for each in self._kept.values()) > _KEPT_BYTES:
                self._kept.popitem(last=False)
            return rows
