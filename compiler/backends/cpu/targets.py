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
_STACK_FLAG = "--iree-llvmcpu-stack-allocation-limit=128kib"  # A worker's stack. A matmul uses up to 94 KiB.


@dataclass(frozen=True, kw_only=True)
class CpuLevel:
    """A set of CPU features that a build may use."""

    name: str
    architecture: str
    llvm_cpu: str
    """The CPU that LLVM generates code for."""
    features: tuple[str, ...] = ()
    """The features that a machine must have, by LLVM's names."""
    marks: tuple[str, ...] = ()
    """More features, which tell the CPUs that the level is tuned for. A build runs without them."""

    @property
    def iree_flags(self) -> list[str]:
        features = ",".join(f"+{feature}" for feature in self.features)
        return [
            *_target_flags(self.architecture, self.llvm_cpu),
            _STACK_FLAG,
            "--iree-llvmcpu-debug-symbols=false",
            f"--iree-llvmcpu-target-cpu-features={features}",
        ]


def _target_flags(architecture: str, llvm_cpu: str) -> list[str]:
    triple = f"--iree-llvmcpu-target-triple={architecture}-unknown-linux-gnu"
    return [*_DEVICE_FLAGS, triple, f"--iree-llvmcpu-target-cpu={llvm_cpu}"]


_X86_V3 = ("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_X86_V4 = (*_X86_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")
_X86_VNNI = (*_X86_V4, "avx512vnni")
_AMD = ("sse4a",)  # No Intel CPU has it.

# The best of each architecture comes first. Its last has no tuned kernels.
_LEVELS = (
    CpuLevel(name="amx", architecture="x86_64", llvm_cpu="x86-64-v4", features=(*_X86_VNNI, *host.AMX_FEATURES)),
    CpuLevel(name="avx512-zen", architecture="x86_64", llvm_cpu="x86-64-v4", features=_X86_VNNI, marks=_AMD),
    CpuLevel(name="avx512-vnni", architecture="x86_64", llvm_cpu="x86-64-v4", features=_X86_VNNI),
    CpuLevel(name="avx-vnni", architecture="x86_64", llvm_cpu="x86-64-v3", features=(*_X86_V3, "avxvnni")),
    CpuLevel(name="avx2", architecture="x86_64", llvm_cpu="x86-64-v3", features=_X86_V3),
    CpuLevel(name="x86-64", architecture="x86_64", llvm_cpu="x86-64"),
    CpuLevel(name="arm-i8mm", architecture="aarch64", llvm_cpu="generic", features=("dotprod", "i8mm")),
    CpuLevel(name="arm-dotprod", architecture="aarch64", llvm_cpu="generic", features=("dotprod",)),
    CpuLevel(name="aarch64", architecture="aarch64", llvm_cpu="generic"),
)
CPU_LEVELS = {level.name: level for level in _LEVELS}


def cpu_level(name: str) -> CpuLevel:
    """Return the level that `--target-cpu` asks for.

    `name` is a level's own; "generic", for the lowest of this machine's architecture; or "host" or a CPU that LLVM
    knows, for the best level that it runs.
    """
    if name in CPU_LEVELS:
        return CPU_LEVELS[name]
    if name == "generic":
        return _best_level(host.architecture(), features=frozenset())
    if name == "host":
        return _best_level(host.architecture(), host.usable_features())
    for architecture in ("x86_64", "aarch64"):
        # IREE lists a known CPU's features in the module's target, each after a plus sign.
        flags = [*_target_flags(architecture, name), "--compile-to=preprocessing"]
        probe = try_tool("iree-compile", "module {}", flags)
        if probe.returncode == 0 and not probe.stderr:
            features = frozenset(re.findall(r"\+([\w.-]+)", probe.stdout))
            return _best_level(architecture, features)
    raise InputError(
        f"unknown --target-cpu {name!r}. Use host, one of {', '.join(CPU_LEVELS)}, "
        "or a name that LLVM knows, such as znver4 or neoverse-n1"
    )


def _best_level(architecture: str, features: frozenset[str]) -> CpuLevel:
    for level in CPU_LEVELS.values():
        if level.architecture == architecture and features.issuperset(level.features + level.marks):
            return level
    raise InputError(f"{architecture} CPUs are not supported. Pass --target-cpu to compile for x86-64 or aarch64")
