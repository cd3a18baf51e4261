"""The GPUs that an artifact can be built for."""

import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from qcompile.compiler.gpu.platforms import Cuda, CudaWithTensorCores, Platform, Vulkan
from qcompile.compiler.tools import try_tool
from qcompile.errors import InputError
from qcompile.runtime.manifest import GPU_TARGETS, TENSOR_CORES_FROM, compute_capability

ANY_GPU = {"cuda": "sm_60", "vulkan": "generic"}
DEFAULT_ARCHITECTURES = {"cuda": ["sm_60", "sm_80"], "vulkan": ["generic"]}
"""The builds that a target gets without `--target-arch`."""
_KNOWN_TO_IREE = (60, 61, 62, 70, 72, 75, 80, 86, 87, 89)
"""For a later card, the driver compiles the PTX of the last of these."""

_MEMORY_FLAGS = ("--iree-stream-resource-memory-model=discrete", f"--iree-stream-resource-max-allocation-size={2**30}")
_SMALL_TYPES = "Float16", "Int16", "Int8", "StorageBuffer16BitAccess", "StorageBuffer8BitAccess"
_SPIRV_FEATURES = ",".join(["spirv:v1.3", *(f"cap:{each}" for each in ("Shader", *_SMALL_TYPES))])
"""IREE's own code, on the reference path, uses small types. A vmfb asks a device only for those that it uses.

Given a later version, MLIR writes that version's constructs into modules that it marks as 1.0, which is invalid.
"""

_SPIRV_CAPABILITIES = re.compile(rb"\x03\x02\x23\x07.{16}((?:\x11\x00\x02\x00.{4})+)", re.DOTALL)
"""A module's magic number, the rest of its header, and then its `OpCapability` instructions."""
_FEATURE_OF_CAPABILITY = {
    9: "shaderFloat16",
    11: "shaderInt64",
    22: "shaderInt16",
    39: "shaderInt8",
    4433: "storageBuffer16BitAccess",
    4448: "storageBuffer8BitAccess",
    5347: "bufferDeviceAddress",
}


@dataclass(frozen=True)
class GpuTarget:
    name: str
    architecture: str

    @property
    def platform(self) -> Platform:
        if self.name == "vulkan":
            return Vulkan()
        return CudaWithTensorCores() if compute_capability(self.architecture) >= TENSOR_CORES_FROM else Cuda()

    @property
    def demands(self) -> int:
        """Orders the architectures of one target: a device runs the highest that it can."""
        if self.name == "cuda":
            return compute_capability(self.architecture)
        return int(self.architecture != ANY_GPU["vulkan"])

    @property
    def iree_flags(self) -> list[str]:
        flags, known = [f"--iree-hal-target-device={self.name}", *_MEMORY_FLAGS], self.architecture
        if _is_nvidia(known):
            known = f"sm_{max(each for each in _KNOWN_TO_IREE if each <= compute_capability(known))}"
        if self.name == "cuda":
            flags.append(f"--iree-cuda-target={known}")
            # The tensor-core kernels use movmatrix, which came with PTX 7.8 (CUDA 11.8).
            return [*flags, "--iree-cuda-target-features=+ptx78"] if self.platform.has_tensor_cores else flags
        # Plain addresses: a descriptor would limit the size of a buffer, and hold a kernel to its view of one.
        flags += ["--iree-vulkan-dispatch-abi=bda", f"--iree-vulkan-target-features={_SPIRV_FEATURES}"]
        # A kernel's sizes and offsets must fit in the 128 bytes of push constants that every device has.
        flags.append("--iree-stream-resource-index-bits=32")
        return flags if known == ANY_GPU["vulkan"] else [*flags, f"--iree-vulkan-target={known}"]


def _is_nvidia(architecture: str) -> bool:
    return re.fullmatch(r"sm_\d{2,3}[af]?", architecture) is not None


def gpu_architectures(
    targets: Sequence[str], names: Sequence[str], previous: Mapping[str, list[str]]
) -> dict[str, list[str]]:
    """Give each GPU among the targets its architectures, from the least demanding to the most.

    A name such as sm_80 is CUDA's if that is a target, and any other is Vulkan's. A target for which there is
    no name keeps its `previous` architectures, or else gets the default ones.
    """
    given: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        target = "cuda" if "cuda" in targets and (_is_nvidia(name) or "vulkan" not in targets) else "vulkan"
        if target not in targets:
            raise InputError("--target-arch is for GPUs. Add --target cuda or vulkan, or use --target-cpu")
        if not _is_known(GpuTarget(target, name)):
            choices = (
                "sm_60 or later, such as sm_80" if target == "cuda" else "generic, rdna3, ampere, valhall4, adreno"
            )
            raise InputError(f"unknown --target-arch {name!r} for {target}. Use {choices} or the like")
        given.setdefault(target, []).append(name)
    chosen = {**DEFAULT_ARCHITECTURES, **previous, **given}
    return {
        target: sorted(chosen[target], key=lambda name: (GpuTarget(target, name).demands, name))
        for target in targets
        if target in GPU_TARGETS
    }


def _is_known(target: GpuTarget) -> bool:
    if _is_nvidia(target.architecture):
        return compute_capability(target.architecture) >= _KNOWN_TO_IREE[0]
    if target.name == "cuda":
        return False
    probe = try_tool("iree-compile", "module {}", [*target.iree_flags, "--compile-to=preprocessing"])
    return probe.returncode == 0 and not probe.stderr


def vulkan_features(vmfb: bytes) -> list[str]:
    """What a device needs for the SPIR-V modules in a vmfb."""
    found = {number for each in _SPIRV_CAPABILITIES.findall(vmfb) for _, number in struct.iter_unpack("<II", each)}
    return [feature for number, feature in _FEATURE_OF_CAPABILITY.items() if number in found]
