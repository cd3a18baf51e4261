"""Keeps a forked child from using or freeing a loaded model: it has none of IREE's threads, and no GPU context."""

import ctypes
import os
import weakref

import iree.runtime as rt

from qcompile.errors import GenerationError

_loaded = weakref.WeakSet[object]()


class ForkGuard:
    """Ties an object that owns a device to the process that made it."""

    def __init__(self, owner: object) -> None:
        self._process = os.getpid()
        _loaded.add(owner)

    def check(self) -> None:
        """Raise an error in any process but the one that made the owner."""
        if os.getpid() != self._process:
            raise GenerationError(
                "this process is a fork of the one that loaded the model, and a fork has none of its threads. "
                'Load the model after the fork, or start processes with "spawn"'
            )


def _keep_forever() -> None:
    """Leak what the parent loaded. Freeing a device waits for its threads, and would hang the child, even at exit."""
    for owner in _loaded:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
        rt._binding.disable_leak_checker()  # Or the bindings would list these objects at exit.


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_keep_forever)
