"""A stand-in for NVIDIA's driver, on which IREE's CUDA runtime runs our PTX. It says nothing about speed.

`driver.c` is the driver's API, `ptx.py` translates each module to C, and `threads.h` runs a grid. A load or store
that is misaligned or outside its allocation aborts, and so does a barrier that only some threads reach. A graph's
nodes run in the least favourable order, and a thread without a context can neither allocate nor build a graph.
"""

import ctypes
import os
import shlex
import subprocess
import sys
from collections import Counter
from pathlib import Path

_HERE = Path(__file__).parent


def install(folder, kernels_folder=None):
    """Build the driver in `folder`. This process and its children then find one sm_80 card with 2 GiB.

    Translated modules are kept in `kernels_folder`, which several processes may share, or else in `folder`.
    """
    library = folder / "libcuda.so"
    flags = ["-shared", "-fPIC", "-O1", "-Wl,-soname,libcuda.so"]
    subprocess.run(["cc", *flags, _HERE / "driver.c", "-o", library], check=True)
    ctypes.CDLL(library)
    os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    os.environ["PTX_TRANSLATOR"] = shlex.join([sys.executable, "-S", str(_HERE / "ptx.py")])
    kernels_folder = kernels_folder or folder
    kernels_folder.mkdir(exist_ok=True)
    os.environ["PTX_FOLDER"] = str(kernels_folder)


def counters():
    """Return how often the driver has done some things, or None if the driver is NVIDIA's."""
    driver = ctypes.CDLL("libcuda.so")
    names = ("graphs_instantiated", "graphs_launched", "kernels_launched_singly", "allocations_made")
    if not hasattr(driver, names[0]):
        return None
    return Counter({name: ctypes.c_long.in_dll(driver, name).value for name in names})
