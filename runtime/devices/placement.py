"""Chooses a build and a device for it. Before any compiled code is mapped, it checks that both are fit."""

import logging
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from qcompile.errors import ArtifactError, DeviceError, InputError, QcompileError
from qcompile.runtime.artifact.integrity import find_damage, shared_files
from qcompile.runtime.artifact.manifest import CPU_TARGET, TENSOR_CORES_FROM, Build, Manifest, compute_capability
from qcompile.runtime.artifact.paging import PAGE_SIZE, cache_bytes
from qcompile.runtime.artifact.vulkan_levels import VULKAN_LEVELS, best_level
from qcompile.runtime.devices import host
from qcompile.runtime.devices.gpus import Gpu, cause_of, find_gpus

_log = logging.getLogger("qcompile")


@dataclass(frozen=True)
class Placement:
    build: Build
    gpu: Gpu | None = None

    @property
    def device(self) -> str:
        return self.gpu.name if self.gpu else "cpu"

    @property
    def rank(self) -> tuple[float, int]:
        """The best is the lowest: a card, an integrated GPU, the CPU, and last a software device."""
        return (self.gpu.rank, self.gpu.target != "cuda") if self.gpu else (1.5, 0)

    def notes(self, folder: Path) -> list[str]:
        """What the user should know about its speed."""
        notes, gpu = list(self.build.notes), self.gpu
        if gpu and gpu.is_software:
            notes.append(f"{gpu.name} is a software device ({gpu.model}): a build for {CPU_TARGET} is far faster")
        if gpu and gpu.architecture:
            built, found = map(compute_capability, (self.build.options.architecture, gpu.architecture))
            if built < TENSOR_CORES_FROM <= found:
                architecture = self.build.options.architecture
                remedy = f"{_rebuild(folder)} --target-arch {architecture},sm_{TENSOR_CORES_FROM}`"
                notes.append(f"the build for {architecture} leaves the tensor cores of {gpu.name} idle. {remedy}")
        if gpu and gpu.target == "vulkan" and not gpu.is_software and self.build.options.kernels == "tuned":
            best = best_level(gpu.features)
            if not set(VULKAN_LEVELS[best]) <= set(self.build.vulkan_features):
                architecture = self.build.options.architecture
                remedy = f"{_rebuild(folder)} --target-arch {architecture},{best}`"
                notes.append(f"{gpu.name} can run faster kernels than those for {architecture}. {remedy}")
        return notes


def _rebuild(folder: Path) -> str:
    return f"Run `qcompile rebuild {shlex.quote(str(folder))}"


def place(folder: Path, manifest: Manifest, device: str | None = None, pages: int = 0) -> Placement:
    """On the named device, or the best one that can hold the weights and a cache of that many pages.

    Of a target's builds, it takes the most demanding one that the device can run. The files under ir/ are not needed.
    """
    target, index = (None, None) if device is None else parse_device(device)
    fit: list[Placement] = []
    refused: list[tuple[Placement | None, QcompileError]] = []
    for build in manifest.builds_for(target, folder) if target else manifest.builds:
        try:
            candidates = list(_candidates(build, index))
        except DeviceError as error:
            refused.append((None, error))
            continue
        for candidate in candidates:
            try:
                _check(folder, manifest, candidate, pages)
                fit.append(candidate)
            except QcompileError as error:
                refused.append((candidate, error))
    present = sorted(((each.rank, error) for each, error in refused if each), key=lambda pair: pair[0])
    if not fit:
        raise present[0][1] if present else refused[0][1]
    best = min(fit, key=lambda each: (each.rank, -manifest.builds.index(each.build)))
    if present and present[0][0] < best.rank:
        _log.warning("running on %s, because %s", best.device, present[0][1])
    _check_files(folder, manifest, best.build)
    return best


def parse_device(device: str) -> tuple[str, int | None]:
    """Its target, and its number if it has one."""
    named = re.fullmatch(rf"cpu|{CPU_TARGET}|(cuda|vulkan)(?::(\d{{1,4}}))?", str(device).strip().lower())
    if not named:
        raise InputError(
            f"the device cannot be {device!r}. Choose cpu, cuda, vulkan, or a name from `qcompile devices`"
        )
    return named[1] or CPU_TARGET, None if named[2] is None else int(named[2])


def _candidates(build: Build, index: int | None) -> Iterator[Placement]:
    if build.options.cpu:
        yield Placement(build)
        return
    gpus = find_gpus(build.options.target)
    if index is not None and index >= len(gpus):
        raise DeviceError(
            f"there is no {build.options.target}:{index}. Choose from {', '.join(gpu.name for gpu in gpus)}"
        )
    yield from (Placement(build, gpu) for gpu in gpus if index in (None, gpu.index))


def _check(folder: Path, manifest: Manifest, placement: Placement, pages: int) -> None:
    build, gpu = placement.build, placement.gpu
    if mismatch := _mismatch(build):
        raise ArtifactError(f"{folder} {mismatch}. {_rebuild(folder)}`")
    cache, smaller = cache_bytes(manifest.model.caches, pages), "Choose a smaller context, or fewer sequences at once"
    if not gpu:
        if cache > (memory := host.memory_bytes()):
            raise InputError(
                f"a KV cache of {pages * PAGE_SIZE} tokens needs {cache / 1e9:.1f} GB, and this process may use "
                f"{memory / 1e9:.1f} GB. {smaller}"
            )
        return
    name, built = f"{gpu.name} ({gpu.model})", build.options.architecture
    if gpu.architecture and compute_capability(gpu.architecture) < compute_capability(built):
        remedy = f"{_rebuild(folder)} --target-arch {gpu.architecture}`"
        raise DeviceError(f"{folder} was built for {built}, and {name} is {gpu.architecture}. {remedy}")
    if missing := [feature for feature in build.vulkan_features if gpu.features.get(feature) is False]:
        remedy = "Update its driver, or use another device"
        if built != "generic" and set(missing) <= {need for needs in VULKAN_LEVELS.values() for need in needs}:
            remedy = f"{_rebuild(folder)} --target-arch {best_level(gpu.features)}`"
        raise DeviceError(f"{name} lacks Vulkan's {', '.join(missing)}. {remedy}")
    if (weights := manifest.files[build.weights]) + cache > gpu.memory_bytes:
        remedy = smaller if weights < gpu.memory_bytes else "Choose a lower precision, or another device"
        raise DeviceError(
            f"{_memory_needed(manifest, build, pages)}, and {name} has {gpu.memory_bytes / 1e9:.2f} GB. {remedy}"
        )


def device_failure(error: Exception, manifest: Manifest, placement: Placement, pages: int) -> DeviceError | None:
    """For what only loading shows, if IREE's error is the GPU's fault."""
    build, gpu, text = placement.build, placement.gpu, str(error)
    assert gpu
    name, update = f"{gpu.name} ({gpu.model})", "Update its driver, or use another device"
    if re.search(r"RESOURCE_EXHAUSTED|OUT_OF_(DEVICE_)?MEMORY", text):
        remedy = "Close the other programs that use it, or choose a smaller context"
        return DeviceError(f"{_memory_needed(manifest, build, pages)}, and {name} has less than that free. {remedy}")
    unreported = [feature for feature in build.vulkan_features if feature not in gpu.features]
    if "does not support any variant" in text and unreported:
        return DeviceError(f"{name} lacks Vulkan's {' or '.join(unreported)}. {update}")
    if "hal.executable.create" in text:
        return DeviceError(f"{name} cannot load the kernels ({cause_of(error)}). {update}")
    return None


def _memory_needed(manifest: Manifest, build: Build, pages: int) -> str:
    weights, cache = manifest.files[build.weights], cache_bytes(manifest.model.caches, pages)
    return (
        f"the model needs {(weights + cache) / 1e9:.2f} GB, of which {cache / 1e9:.2f} GB "
        f"is a KV cache of {pages * PAGE_SIZE} tokens"
    )


def _mismatch(build: Build) -> str | None:
    options, runtime = build.options, version("iree-base-runtime")
    if options.iree_version.split(".")[:2] != runtime.split(".")[:2]:
        return f"was built with IREE {options.iree_version}, and this runtime is IREE {runtime}"
    if not options.cpu:
        return None
    if options.architecture != host.architecture():
        return f"was built for {options.architecture}, and this CPU is {host.architecture()}"
    if missing := sorted(set(options.cpu_features) - host.cpu_features()):
        return f"was built for {options.cpu}, and this CPU lacks {', '.join(missing)}"
    return None


def _check_files(folder: Path, manifest: Manifest, build: Build) -> None:
    if damage := find_damage(manifest, folder, shared_files(manifest), reads_weights=False):
        remedy = f"Copy it again, or rebuild it with `{manifest.compile_command(folder)}`"
        raise ArtifactError(f"{folder} is damaged: {damage}. {remedy}")
    if damage := find_damage(manifest, folder, [build.vmfb]):
        raise ArtifactError(f"{folder} is damaged: {damage}. {_rebuild(folder)}`")
