"""Checks the targets that the caller asked for, and turns them into the options of each vmfb."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import version

from qcompile.compiler.backends.cpu.targets import cpu_level
from qcompile.compiler.backends.gpu.targets import gpu_architectures
from qcompile.errors import InputError, choice
from qcompile.runtime.artifact.manifest import CPU_TARGET, TARGETS, BuildOptions, architectures_by_target

_TARGET_FLAGS = (
    *("iree-hal-target-", "iree-llvmcpu-target-cpu", "iree-llvmcpu-target-triple"),
    *("iree-cuda-target", "iree-vulkan-target", "iree-vulkan-dispatch-abi"),
)


def _items(text: object) -> list[str]:
    return [item.strip().lower() for item in str(text).split(",")]


@dataclass(frozen=True)
class BuildRequest:
    """As the caller gave it. None is the default."""

    target: str | None = None
    target_cpu: str = "host"
    target_arch: str | None = None
    kernels: str | None = None
    iree_flags: Sequence[str] = ()
    dump_executables: bool = False
    previous_architectures: Mapping[str, list[str]] = field(default_factory=dict)
    """In a rebuild: those of each target, which stay unless `target_arch` names others for it."""

    def after(self, old: Sequence[BuildOptions]) -> "BuildRequest":
        """For a rebuild: what was not given stays as it was, except for the CPU."""
        target = ",".join(each.target for each in old) if self.target is None else self.target
        return replace(
            self,
            target=target,
            previous_architectures=architectures_by_target(old),
            kernels=self.kernels or old[0].kernels,
            iree_flags=self.iree_flags or old[0].iree_flags,
        )

    def options(self) -> list[BuildOptions]:
        """One for each build: in the order of `TARGETS`, and within a target from the least demanding."""
        self._check_flags()
        given = {
            choice("--target", each, TARGETS) for each in _items(CPU_TARGET if self.target is None else self.target)
        }
        targets = [target for target in TARGETS if target in given]
        if CPU_TARGET not in targets and self.target_cpu.lower() != "host":
            raise InputError(f"--target-cpu is for {CPU_TARGET}. Add that to --target, or use --target-arch")
        names = _items(self.target_arch) if self.target_arch else []
        gpus = gpu_architectures(targets, names, self.previous_architectures)
        kernels = choice("--kernels", self.kernels or "tuned", ("tuned", "reference"))
        common = kernels, list(self.iree_flags), version("iree-base-compiler"), self.dump_executables
        builds = [
            BuildOptions(target, "", architecture, [], *common) for target in gpus for architecture in gpus[target]
        ]
        if CPU_TARGET in targets:
            level = cpu_level(self.target_cpu.lower())
            builds.insert(0, BuildOptions(CPU_TARGET, level.name, level.architecture, list(level.features), *common))
        return builds

    def _check_flags(self) -> None:
        is_text = isinstance(self.iree_flags, str)
        for flag in [str(self.iree_flags)] if is_text else self.iree_flags:
            if is_text or not flag.startswith("-"):
                raise InputError(f"IREE flags are a list of items like --name=value, not {flag!r}")
            if flag.lstrip("-").startswith(_TARGET_FLAGS):
                raise InputError(f"{flag} would defeat the check at load. Use --target, --target-cpu or --target-arch")
