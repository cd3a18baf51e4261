"""Finds out whether a process can use Intel's AMX on a CPU that lists it.

Linux gives the tile registers only to a process that asks. A virtual machine may also list them and then fault on their
first use, so they are tried in a child process, which runs this file.
"""

import ctypes
import mmap
import subprocess
import sys
from functools import cache

ARCH_PRCTL = 158
"""The number of the system call that asks for the registers. The next two are its arguments."""
REQUEST_PERMISSION = 0x1023
TILE_DATA = 18

_REFUSED = 3
_TRY_A_TILE = bytes.fromhex(
    "c4e2784907"  # ldtilecfg (%rdi)
    "c4e27b49c0"  # tilezero %tmm0
    "c4e27849c0"  # tilerelease
    "c3"  # ret
)


@cache
def _trial_status() -> int:
    return subprocess.run([sys.executable, "-I", "-S", __file__], capture_output=True).returncode


def is_refused() -> bool:
    """Whether the system refuses permission. Kernels for AMX then use VNNI."""
    return _trial_status() == _REFUSED


def is_faulty() -> bool:
    """Whether the system gives permission, and then kills the process that uses it."""
    return _trial_status() < 0


def _try_a_tile() -> None:
    if ctypes.CDLL(None).syscall(ARCH_PRCTL, REQUEST_PERMISSION, TILE_DATA):
        sys.exit(_REFUSED)
    shapes = bytearray(64)
    shapes[0] = 1  # The palette.
    shapes[16] = 64  # The bytes in a row of the first register.
    shapes[48] = 16  # Its rows.
    code = mmap.mmap(-1, mmap.PAGESIZE, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    code.write(_TRY_A_TILE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(code))
    ctypes.CFUNCTYPE(None, ctypes.c_char_p)(address)(bytes(shapes))


if __name__ == "__main__":
    _try_a_tile()
