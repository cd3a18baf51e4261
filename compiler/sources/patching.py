"""Replaces functions of transformers for one thread, since a compile may run beside the user's own models."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from unittest import mock

_patching = threading.RLock()
"""Patches must end in the reverse of their order, so only one thread has any."""


@contextmanager
def replaced_in_this_thread(owner: object, name: str, ours: Callable[..., object]) -> Iterator[None]:
    """Have this thread's calls of a module's or a class's function go to `ours`."""
    thread = threading.get_ident()
    with _patching:
        theirs = getattr(owner, name)

        def either(*args: object, **kwargs: object) -> object:
            return (ours if threading.get_ident() == thread else theirs)(*args, **kwargs)

        with mock.patch.object(owner, name, either):
            yield
