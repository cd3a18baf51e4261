"""Chooses a build and a device for it. Before any compiled code is mapped, it checks that both are fit."""

import logging
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from qcompile.errors import ArtifactError, DeviceError, InputError, QcompileError
from qcompile.runtime.artifact.integrity import find_damage, shared_files
from qcompile.runtime.artifact.manifest import CPU_TARGET, TENSOR_CORES_FROM, Build, Manifest, compute_capability
from qcompile.runtime.artifact.paging import PAGE_SIZE
from qcompile.runtime.artifact.step import NO_STATE, StateSizes
from qcompile.runtime.artifact.vulkan_levels import VULKAN_LEVELS, best_level
from qcompile.runtime.devices import amx, host
from qcompile.runtime.devices.gpus import Gpu, cause_of, find_gpus

_log = logging.getLogger("qcompile")

_CPU_RANK = 1.5
"""Where the CPU stands among the values of `Gpu.rank`: after an integrated GPU, and before a software device."""
_SHRINK_THE_CACHE = "Choose a smaller context, or fewer sequences at once"
_UPDATE_THE_DRIVER = "Update its driver, or use another device"


@dataclass(frozen=True)
class Placement:
    """One of an artifact's builds, and the device to run it on. Without a `gpu` that is the CPU."""

    build: Build
    gpu: Gpu | None = None

    @property
    def device(self) -> str:
        """The device's name, such as cpu or cuda:0."""
        return self.gpu.name if self.gpu else "cpu"

    @property
    def rank(self) -> tuple[float, int]:
        """A sort key, best first: a card, an integrated GPU, the CPU, a software device. CUDA goes before Vulkan."""
        if not self.gpu:
            return (_CPU_RANK, 0)
        return (self.gpu.rank, self.gpu.target != "cuda")

    def notes(self, folder: Path) -> list[str]:
        """List what the user should know about this placement's speed."""
        notes = list(self.build.notes)
        gpu = self.gpu
        if not gpu:
            if self.build.options.cpu == "amx" and amx.is_refused():
                notes.append("this system gives no permission to use AMX, so the slower VNNI kernels take its place")
            return notes
        built_for = self.build.options.architecture
        if gpu.is_software:
            notes.append(f"{gpu.name} is a software device ({gpu.model}): a build for {CPU_TARGET} is far faster")
        if gpu.architecture and _leaves_tensor_cores_idle(built_for, gpu):
            remedy = _rebuild_remedy(folder, target_arch=f"{built_for},sm_{TENSOR_CORES_FROM}")
            notes.append(f"the build for {built_for} leaves the tensor cores of {gpu.name} idle. {remedy}")
        if gpu.target == "vulkan" and not gpu.is_software and self.build.options.kernels == "tuned":
            level = best_level(gpu.features)
            if not set(VULKAN_LEVELS[level]) <= set(self.build.vulkan_features):
                remedy = _rebuild_remedy(folder, target_arch=f"{built_for},{level}")
                notes.append(f"{gpu.name} can run faster kernels than those for {built_for}. {remedy}")
        return notes


def place(folder: Path, manifest: Manifest, device: str | None = None, sizes: StateSizes = NO_STATE) -> Placement:
    """Place a model on the named device, or on the best one that can hold its weights and state of these `sizes`.

    Of a target's builds, it takes the most demanding one that the device can run. The files under ir/ are not needed.
    """
    builds = manifest.builds
    index = None
    if device is not None:
        target, index = parse_device(device)
        builds = manifest.builds_for(target, folder)

    usable: list[Placement] = []
    refusals: list[tuple[Placement, QcompileError]] = []
    missing_devices: list[DeviceError] = []
    for build in builds:
        try:
            candidates = _candidates(build, index)
        except DeviceError as error:
            missing_devices.append(error)
            continue
        for candidate in candidates:
            try:
                _check(folder, manifest, candidate, sizes)
                usable.append(candidate)
            except QcompileError as error:
                refusals.append((candidate, error))

    best = min(usable, key=lambda placement: (placement.rank, -manifest.builds.index(placement.build)), default=None)
    if refusals:
        best_refused, reason = min(refusals, key=lambda refusal: refusal[0].rank)
        if not best:
            raise reason
        if best_refused.rank < best.rank:
            _log.warning("running on %s, because %s", best.device, reason)
    if not best:
        raise missing_devices[0]
    _check_files(folder, manifest, best.build)
    return best


def parse_device(device: str) -> tuple[str, int | None]:
    """Split a device's name, such as cuda:1, into its target and its index. The index is None if it has none."""
    name = str(device).strip().lower()
    match = re.fullmatch(rf"cpu|{CPU_TARGET}|(?P<target>cuda|vulkan)(?::(?P<index>\d{{1,4}}))?", name)
    if not match:
        raise InputError(
            f"the device cannot be {device!r}. Choose cpu, cuda, vulkan, or a name from `qcompile devices`"
        )
    target = match["target"] or CPU_TARGET
    index = None if match["index"] is None else int(match["index"])
    return target, index


def device_failure(error: Exception, manifest: Manifest, placement: Placement, sizes: StateSizes) -> DeviceError | None:
    """Explain an error that IREE raised while loading, if it is the GPU's fault. `place` cannot foresee these."""
    build = placement.build
    gpu = placement.gpu
    assert gpu
    name = _full_name(gpu)
    message = str(error)
    if re.search(r"RESOURCE_EXHAUSTED|OUT_OF_(DEVICE_)?MEMORY", message):
        remedy = "Close the other programs that use it, or choose a smaller context"
        return DeviceError(f"{_memory_needed(manifest, build, sizes)}, and {name} has less than that free. {remedy}")
    unreported = [feature for feature in build.vulkan_features if feature not in gpu.features]
    if "does not support any variant" in message and unreported:
        return DeviceError(f"{name} lacks Vulkan's {' or '.join(unreported)}. {_UPDATE_THE_DRIVER}")
    if "hal.executable.create" in message:
        return DeviceError(f"{name} cannot load the kernels ({cause_of(error)}). {_UPDATE_THE_DRIVER}")
    return None


def _candidates(build: Build, index: int | None) -> list[Placement]:
    """Pair a build with each device of its target, or only with the one at `index`."""
    if build.options.cpu:
        return [Placement(build)]
    gpus = find_gpus(build.options.target)
    if index is not None and index >= len(gpus):
        names = ", ".join(gpu.name for gpu in gpus)
        raise DeviceError(f"there is no {build.options.target}:{index}. Choose from {names}")
    return [Placement(build, gpu) for gpu in gpus if index in (None, gpu.index)]


def _check(folder: Path, manifest: Manifest, placement: Placement, sizes: StateSizes) -> None:
    """Raise an error if the device cannot run the build, or cannot hold it with state of these `sizes`."""
    if mismatch := _host_mismatch(placement.build):
        raise ArtifactError(f"{folder} {mismatch}. {_rebuild_remedy(folder)}")
    if placement.gpu:
        _check_gpu_features(folder, placement.build, placement.gpu)
        _check_gpu_memory(manifest, placement.build, placement.gpu, sizes)
    else:
        _check_host_memory(manifest, sizes)


def _host_mismatch(build: Build) -> str | None:
    """Say why this machine's IREE runtime or CPU cannot run the build, or return None if they can."""
    options = build.options
    runtime_version = version("iree-base-runtime")
    if options.iree_version.split(".")[:2] != runtime_version.split(".")[:2]:
        return f"was built with IREE {options.iree_version}, and this runtime is IREE {runtime_version}"
    if not options.cpu:
        return None
    if options.architecture != host.architecture():
        return f"was built for {options.architecture}, and this CPU is {host.architecture()}"
    missing = set(options.cpu_features) - host.cpu_features()
    if missing and missing.issubset(host.AMX_FEATURES) and amx.is_refused():  # Its kernels then use VNNI.
        return None
    if missing:
        return f"was built for {options.cpu}, and this CPU lacks {', '.join(sorted(missing))}"
    return None


def _check_host_memory(manifest: Manifest, sizes: StateSizes) -> None:
    cache = manifest.state_bytes(sizes)
    memory = host.memory_bytes()
    if cache > memory:
        raise InputError(
            f"a KV cache of {sizes.pages * PAGE_SIZE} tokens needs {cache / 1e9:.1f} GB, and this process may use "
            f"{memory / 1e9:.1f} GB. {_SHRINK_THE_CACHE}"
        )


def _check_gpu_features(folder: Path, build: Build, gpu: Gpu) -> None:
    built_for = build.options.architecture
    if gpu.architecture and compute_capability(gpu.architecture) < compute_capability(built_for):
        remedy = _rebuild_remedy(folder, target_arch=gpu.architecture)
        raise DeviceError(f"{folder} was built for {built_for}, and {_full_name(gpu)} is {gpu.architecture}. {remedy}")
    # A feature that the driver does not report on may be there. `device_failure` explains it if it is not.
    missing = [feature for feature in build.vulkan_features if gpu.features.get(feature) is False]
    if missing:
        optional_features = set().union(*VULKAN_LEVELS.values())
        remedy = _UPDATE_THE_DRIVER
        if built_for != "generic" and set(missing) <= optional_features:
            remedy = _rebuild_remedy(folder, target_arch=best_level(gpu.features))
        raise DeviceError(f"{_full_name(gpu)} lacks Vulkan's {', '.join(missing)}. {remedy}")


def _check_gpu_memory(manifest: Manifest, build: Build, gpu: Gpu, sizes: StateSizes) -> None:
    weights = manifest.files[build.weights]
    cache = manifest.state_bytes(sizes)
    if weights + cache > gpu.memory_bytes:
        needed = _memory_needed(manifest, build, sizes)
        remedy = _SHRINK_THE_CACHE if weights < gpu.memory_bytes else "Choose a lower precision, or another device"
        raise DeviceError(f"{needed}, and {_full_name(gpu)} has {gpu.memory_bytes / 1e9:.2f} GB. {remedy}")


def _check_files(folder: Path, manifest: Manifest, build: Build) -> None:
    if damage := find_damage(manifest, folder, shared_files(manifest), reads_weights=False):
        remedy = f"Copy it again, or rebuild it with `{manifest.compile_command(folder)}`"
        raise ArtifactError(f"{folder} is damaged: {damage}. {remedy}")
    if damage := find_damage(manifest, folder, [build.vmfb]):
        raise ArtifactError(f"{folder} is damaged: {damage}. {_rebuild_remedy(folder)}")


def _leaves_tensor_cores_idle(built_for: str, gpu: Gpu) -> bool:
    return compute_capability(built_for) < TENSOR_CORES_FROM <= compute_capability(gpu.architecture)


def _full_name(gpu: Gpu) -> str:
    return f"{gpu.name} ({gpu.model})"


def _memory_needed(manifest: Manifest, build: Build, sizes: StateSizes) -> str:
    weights = manifest.files[build.weights]
    cache = manifest.state_bytes(sizes)
    return (
        f"the model needs {(weights + cache) / 1e9:.2f} GB, of which {cache / 1e9:.2f} GB "
        f"is a KV cache of {sizes.pages * PAGE_SIZE} tokens"
    )


def _rebuild_remedy(folder: Path, target_arch: str | None = None) -> str:
    command = f"qcompile rebuild {shlex.quote(str(folder))}"
    if target_arch:
        command += f" --target-arch {target_arch}"
    return f"Run `{command}`"


@contextmanager
def explained_loading(folder: Path, manifest: Manifest, placement: Placement, sizes: StateSizes) -> Iterator[None]:
    """Turn an error that IREE raises in the block into one that says what the user can do."""
    try:
        yield
    except (RuntimeError, ValueError, IndexError) as error:
        failure = device_failure(error, manifest, placement, sizes) if placement.gpu else None
        if failure:
            raise failure from error
        remedy = manifest.compile_command(folder)
        raise ArtifactError(f"IREE cannot load {folder} ({cause_of(error)}). Run `{remedy}`") from error
