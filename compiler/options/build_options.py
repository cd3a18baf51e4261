"""Checks the targets that the caller asked for, and turns them into the options of each vmfb."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import version

from qcompile.compiler.backends.cpu.targets import cpu_level
from qcompile.compiler.backends.gpu.targets import gpu_architectures
from qcompile.errors import InputError, choice
from qcompile.runtime.artifact.manifest import CPU_TARGET, TARGETS, BuildOptions, architectures_by_target

_TARGET_FLAGS = (
    "iree-hal-target-",
    "iree-llvmcpu-target-cpu",
    "iree-llvmcpu-target-triple",
    "iree-cuda-target",
    "iree-vulkan-target",
    "iree-vulkan-dispatch-abi",
)


def _split_at_commas(text: object) -> list[str]:
    return [item.strip().lower() for item in str(text).split(",")]


@dataclass(frozen=True)
class BuildRequest:
    """The targets and IREE's options, as the caller gave them. None stands for the default."""

    target: str | None = None
    target_cpu: str = "host"
    target_arch: str | None = None
    kernels: str | None = None
    iree_flags: Sequence[str] = ()
    dump_executables: bool = False
    previous_architectures: Mapping[str, list[str]] = field(default_factory=dict)
    """Each target's architectures before a rebuild. They stay unless `target_arch` names others for it."""

    def after(self, old: Sequence[BuildOptions]) -> "BuildRequest":
        """Return the request for a rebuild: what was not given stays as it was in `old`, except for the CPU."""
        target = ",".join(each.target for each in old) if self.target is None else self.target
        return replace(
            self,
            target=target,
            previous_architectures=architectures_by_target(old),
            kernels=self.kernels or old[0].kernels,
            iree_flags=self.iree_flags or old[0].iree_flags,
        )

    def options(self) -> list[BuildOptions]:
        """Return each build's options: in the order of `TARGETS`, and within a target from the least demanding."""
        self._check_flags()
        targets = self._targets()
        if CPU_TARGET not in targets and self.target_cpu.lower() != "host":
            raise InputError(f"--target-cpu is for {CPU_TARGET}. Add that to --target, or use --target-arch")
        named_architectures = _split_at_commas(self.target_arch) if self.target_arch else []
        architectures_of = gpu_architectures(targets, named_architectures, self.previous_architectures)
        build_for = partial(
            BuildOptions,
            kernels=choice("--kernels", self.kernels or "tuned", ("tuned", "reference")),
            iree_flags=list(self.iree_flags),
            iree_version=version("iree-base-compiler"),
            dump_executables=self.dump_executables,
        )

        builds = []
        if CPU_TARGET in targets:
            level = cpu_level(self.target_cpu.lower())
            features = list(level.features)
            builds.append(
                build_for(target=CPU_TARGET, cpu=level.name, architecture=level.architecture, cpu_features=features)
            )
        for target, architectures in architectures_of.items():
            for architecture in architectures:
                builds.append(build_for(target=target, cpu="", architecture=architecture, cpu_features=[]))
        return builds

    def _targets(self) -> list[str]:
        names = [CPU_TARGET] if self.target is None else _split_at_commas(self.target)
        chosen = {choice("--target", name, TARGETS) for name in names}
        return [target for target in TARGETS if target in chosen]

    def _check_flags(self) -> None:
        is_text = isinstance(self.iree_flags, str)
        flags = [str(self.iree_flags)] if is_text else self.iree_flags
        for flag in flags:
            if is_text or not flag.startswith("-"):
                raise InputError(f"IREE flags are a list of items like --name=value, not {flag!r}")
            if flag.lstrip("-").startswith(_TARGET_FLAGS):
                raise InputError(f"{flag} would defeat the check at load. Use --target, --target-cpu or --target-arch")
