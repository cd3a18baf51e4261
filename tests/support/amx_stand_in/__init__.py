"""A stand-in for AMX's tile instructions, on any x86-64 CPU. It says nothing about speed.

Kernels are compiled as in a real build, but with `ud2` in front of each instruction of `amx.py`. That traps, and
`handler.c` then decodes the instruction and carries it out. So the assembler's own encoding is what gets checked.
"""

import contextlib
import ctypes
import subprocess
from pathlib import Path

import pytest

from qcompile.compiler.backends.cpu import amx


class StandIn:
    def __init__(self, library):
        self._library = library

    def permit(self, is_permitted):
        """Set the answer to later requests for permission. After a refusal, a tile instruction aborts."""
        ctypes.c_int.in_dll(self._library, "is_permitted").value = is_permitted

    @property
    def products(self):
        """How many tiles have been multiplied."""
        return ctypes.c_long.in_dll(self._library, "products").value


@contextlib.contextmanager
def installed(folder):
    """Build the handler in `folder`, and make the kernels that are generated in the block trap into it."""
    path = folder / "handler.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-O2", Path(__file__).with_name("handler.c"), "-o", path], check=True)
    library = ctypes.CDLL(path)
    assembly = amx._assembly
    library.install()
    try:
        with pytest.MonkeyPatch.context() as patches:
            patches.setattr(amx, "_assembly", lambda code, text, *rest: assembly(code, f"ud2; {text}", *rest))
            yield StandIn(library)
    finally:
        library.uninstall()
