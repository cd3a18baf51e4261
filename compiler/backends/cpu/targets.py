"""The CPU levels that an artifact can be built for.

A vmfb uses only its level's features, never everything that the compiling machine has. So it runs on any
CPU of that level, and loading can check for exactly what it needs.
"""

import re
from dataclasses import dataclass

from qcompile.compiler.workspace.tools import try_tool
from qcompile.errors import InputError
from qcompile.runtime.devices import host

_DEVICE_FLAGS = ("--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu")
_STACK_FLAG = "--iree-llvmcpu-stack-allocation-limit=128kib"  # A worker's stack. A matmul uses up to 82 KiB.


@dataclass(frozen=True)
class CpuLevel:
    name: str
    architecture: str
    llvm_cpu: str
    features: tuple[str, ...] = ()

    @property
    def iree_flags(self) -> list[str]:
        features = ",".join(f"+{feature}" for feature in self.features)
        return [
            *_flags(self.architecture, self.llvm_cpu),
            _STACK_FLAG,
            f"--iree-llvmcpu-target-cpu-features={features}",
        ]


def _flags(architecture: str, cpu: str) -> list[str]:
    triple = f"--iree-llvmcpu-target-triple={architecture}-unknown-linux-gnu"
    return [*_DEVICE_FLAGS, triple, f"--iree-llvmcpu-target-cpu={cpu}"]


_V3 = ("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_V4 = (*_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")

# Best first. The last of each architecture has no tuned kernels.
CPU_LEVELS = {
    level.name: level
    for level in (
        CpuLevel("avx512-vnni", "x86_64", "x86-64-v4", (*_V4, "avx512vnni")),
        CpuLevel("avx-vnni", "x86_64", "x86-64-v3", (*_V3, "avxvnni")),
        CpuLevel("avx2", "x86_64", "x86-64-v3", _V3),
        CpuLevel("x86-64", "x86_64", "x86-64"),
        CpuLevel("arm-i8mm", "aarch64", "generic", ("dotprod", "i8mm")),
        CpuLevel("arm-dotprod", "aarch64", "generic", ("dotprod",)),
        CpuLevel("aarch64", "aarch64", "generic"),
    )
}


def cpu_level(name: str) -> CpuLevel:
    """The best level for "host", or for a CPU that LLVM knows by name; or the level of that name."""
    if name in CPU_LEVELS:
        return CPU_LEVELS[name]
    if name == "generic":
        return _best(host.architecture(), frozenset())
    if name == "host":
        return _best(host.architecture(), host.cpu_features())
    for architecture in ("x86_64", "aarch64"):
        probe = try_tool("iree-compile", "module {}", [*_flags(architecture, name), "--compile-to=preprocessing"])
        if probe.returncode == 0 and not probe.stderr:
            return _best(architecture, frozenset(re.findall(r"\+([\w.-]+)", probe.stdout)))
    raise InputError(
        f"unknown --target-cpu {name!r}. Use host, one of {', '.join(CPU_LEVELS)}, "
        "or a name that LLVM knows, such as znver4 or neoverse-n1"
    )


def _best(architecture: str, features: frozenset[str]) -> CpuLevel:
    for level in CPU_LEVELS.values():
        if level.architecture == architecture and features.issuperset(level.features):
            return level
    raise InputError(f"{architecture} CPUs are not supported. Pass --target-cpu to compile for x86-64 or aarch64")
