"""Compiles generated kernels on their own, and runs them on NumPy arrays."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path

import iree.runtime as rt
import numpy as np
import pytest
from iree.compiler import ir

from qcompile.compiler.backends.build import iree_flags_for
from qcompile.compiler.backends.cpu.isa import INSTRUCTION_SETS
from qcompile.compiler.backends.cpu.schedule import initializers
from qcompile.compiler.backends.cpu.targets import CPU_LEVELS
from qcompile.compiler.mlir.contexts import new_context
from qcompile.compiler.ops.calls import append_text, functions
from qcompile.compiler.workspace.tools import run_tool
from qcompile.runtime.devices import amx, host

ARM_RUNNER = shlex.split(os.environ.get("QCOMPILE_TEST_ARM_RUNNER", ""))
"""A command that runs an aarch64 `iree-run-module` under emulation. `.ci/run` sets one up."""


def host_runs(level):
    if level == "amx" and host_runs("avx512-vnni") and amx.is_refused():  # Its kernels then use VNNI.
        return True
    level = CPU_LEVELS[level]
    return level.architecture == host.architecture() and host.cpu_features() >= set(level.features)


FIRST_LEVEL = next(filter(host_runs, INSTRUCTION_SETS), "avx2")
SIBLINGS = ("amx", "avx-vnni", "arm-dotprod", "avx512-zen")
"""The levels that differ from another in little but their dot product."""
LEVELS = [pytest.param(level, marks=pytest.mark.exhaustive if level in SIBLINGS else []) for level in INSTRUCTION_SETS]


def kernel_module(texts):
    """Join the kernels' texts into one module, with every launcher public."""
    with new_context(ir), ir.Location.unknown():
        module = ir.Module.parse(texts[0])
        for text in texts[1:]:
            append_text(module, [text])
        for function in functions(module).values():
            del function.attributes["sym_visibility"]
        return str(module)


def validate_spirv(folder):
    """Check the SPIR-V under `folder` with Khronos' validator, where that is installed.

    Lavapipe accepts modules that other drivers need not.
    """
    modules = list(folder.rglob("*.spv"))
    assert modules
    if shutil.which("spirv-val") or os.environ.get("QCOMPILE_TEST_NEEDS_GPUS"):
        version = subprocess.run(["spirv-val", "--version"], capture_output=True, text=True, check=True).stdout
        knows_matrices = int(re.search(r"20\d\d", version)[0]) >= 2024
        for path in modules:
            if not knows_matrices and b"SPV_KHR_cooperative_matrix" in path.read_bytes():
                pytest.skip("compiled, but spirv-val is too old for cooperative matrices")
            subprocess.run(["spirv-val", "--target-env", "vulkan1.3", path], check=True)


def spilled_bytes(folder, architecture):
    """Return the bytes that each kernel under `folder` spills, for those that spill any.

    NVIDIA's ptxas assembles the PTX, and rejects much that the emulator runs.
    """
    ptxas = metadata.distribution("nvidia-cuda-nvcc-cu12").locate_file("nvidia/cuda_nvcc/bin/ptxas")
    found = {}
    for path in folder.rglob("*.ptx"):
        done = subprocess.run([ptxas, "-v", f"-arch={architecture}", path, "-o", os.devnull], capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        found.update(re.findall(r"properties for (\w+)\n.*?(\d+) bytes spill stores", done.stderr.decode()))
    assert found
    return {kernel: int(size) for kernel, size in found.items() if size != "0"}


class Kernels:
    """CPU kernels, compiled with the flags of a real build. A call skips the test if nothing here can run it."""

    def __init__(self, level, texts):
        self._source = kernel_module([*initializers(INSTRUCTION_SETS[level]), *texts])
        self._folder = tempfile.TemporaryDirectory()
        self._compile(level)
        if level == "avx-vnni" and not host_runs(level) and host_runs("avx512-vnni"):
            self._compile("avx512-vnni")  # It has the same 256-bit instruction, in another encoding.

    def _compile(self, level):
        self._level = level
        self._vmfb = Path(self._folder.name, f"{level}.vmfb")
        run_tool("iree-compile", self._source, iree_flags_for(CPU_LEVELS[level]), [f"-o={self._vmfb}"])

    def __call__(self, name, *arrays, results=1):
        arrays = [np.ascontiguousarray(array) for array in arrays]
        if host_runs(self._level):
            module = rt.load_vm_flatbuffer(self._vmfb.read_bytes(), driver="local-task")
            found = module[name](*arrays)
            found = [np.array(each.to_host()) for each in (found if results > 1 else [found])]
        elif ARM_RUNNER and CPU_LEVELS[self._level].architecture == "aarch64":
            found = self._emulate(name, arrays, results)
        else:
            pytest.skip(f"compiled for {self._level}, which this CPU cannot run")
        return found if results > 1 else found[0]

    def _emulate(self, name, arrays, results):
        paths = [Path(self._folder.name, f"{at}.npy") for at in range(len(arrays) + results)]
        for path, array in zip(paths, arrays, strict=False):
            np.save(path, array)
        flags = [f"--module={self._vmfb}", f"--function={name}", "--device=local-sync"]
        flags += [f"--{'input' if at < len(arrays) else 'output'}=@{path}" for at, path in enumerate(paths)]
        subprocess.run([*ARM_RUNNER, *flags], check=True, stdout=subprocess.DEVNULL)
        return [np.load(path) for path in paths[len(arrays) :]]
