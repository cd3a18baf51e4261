"""The GPUs that an artifact can be built for."""

import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from qcompile.compiler.backends.gpu.common.platforms import (
    Cuda,
    CudaWithTensorCores,
    Platform,
    Vulkan,
    VulkanWithMatrices,
    VulkanWithSmallMatrices,
    VulkanWithSubgroups,
)
from qcompile.compiler.workspace.tools import try_tool
from qcompile.errors import InputError
from qcompile.runtime.artifact.manifest import GPU_TARGETS, TENSOR_CORES_FROM, compute_capability
from qcompile.runtime.artifact.vulkan_levels import VULKAN_LEVELS, WIDE_WORKGROUP_BYTES

ANY_GPU = {"cuda": "sm_60", "vulkan": "generic"}
"""The least demanding architecture of each target."""
DEFAULT_ARCHITECTURES = {"cuda": ["sm_60", "sm_80"], "vulkan": ["generic", "subgroups", "coopmat"]}
"""The builds that a target gets without `--target-arch`."""
_VULKAN_PLATFORMS = {
    "generic": Vulkan(),
    "subgroups": VulkanWithSubgroups(),
    "coopmat8": VulkanWithSmallMatrices(),
    "coopmat": VulkanWithMatrices(),
}
"""The platform for each of `VULKAN_LEVELS`."""
_GPUS_WITH_MATRICES = re.compile(
    r"rdna[34]|gfx1[12]\d\d|rx[79]\w+|turing|ampere|ada|rtx\w+|a100|sm_(75|[89]\d|\d{3})[af]?"
)
"""IREE's names for the GPUs that have cooperative matrices of our shape."""
_GPUS_WITHOUT_SUBGROUPS = ("vp_android", "llvmpipe", "videocore")
"""How IREE's names start for the GPUs without subgroups. The rest have them, but not our shape of matrix."""
_KNOWN_TO_IREE = (60, 61, 62, 70, 72, 75, 80, 86, 87, 89)
"""The compute capabilities that IREE compiles for. Any other card gets the PTX of the last one before it."""

_MEMORY_FLAGS = ("--iree-stream-resource-memory-model=discrete", f"--iree-stream-resource-max-allocation-size={2**30}")
_SMALL_TYPES = ("Float16", "Int16", "Int8", "StorageBuffer16BitAccess", "StorageBuffer8BitAccess")
"""IREE's own code, on the reference path, uses small types. A vmfb asks a device only for those that it uses."""
_ADDRESSES = ("cap:Int64", "cap:PhysicalStorageBufferAddresses", "ext:SPV_KHR_physical_storage_buffer")
_SHUFFLES = ("cap:GroupNonUniform", "cap:GroupNonUniformShuffle")
_MATRIX_CAPABILITY = "cap:CooperativeMatrixKHR"
_MATRICES = (_MATRIX_CAPABILITY, "ext:SPV_KHR_cooperative_matrix")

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
"""The Vulkan feature that a device needs for a SPIR-V capability, by the capability's number."""


@dataclass(frozen=True)
class GpuTarget:
    """A `--target`, which is "cuda" or "vulkan", with one of its architectures."""

    name: str
    architecture: str

    @property
    def vulkan_level(self) -> str:
        """Which of `VULKAN_LEVELS` has the kernels for this architecture."""
        if self.architecture in VULKAN_LEVELS:
            return self.architecture
        if _GPUS_WITH_MATRICES.fullmatch(self.architecture):
            return "coopmat"
        if self.architecture.startswith(_GPUS_WITHOUT_SUBGROUPS):
            return "generic"
        return "subgroups"

    @property
    def platform(self) -> Platform:
        """What the kernels may use."""
        if self.name == "vulkan":
            return _VULKAN_PLATFORMS[self.vulkan_level]
        return CudaWithTensorCores() if compute_capability(self.architecture) >= TENSOR_CORES_FROM else Cuda()

    @property
    def demands(self) -> int:
        """The rank of this architecture among its target's. A device runs the highest that it can."""
        if self.name == "cuda":
            return compute_capability(self.architecture)
        return list(VULKAN_LEVELS).index(self.vulkan_level)

    @property
    def iree_flags(self) -> list[str]:
        """The flags that make `iree-compile` build for this target."""
        return self._cuda_flags() if self.name == "cuda" else self._vulkan_flags()

    def _cuda_flags(self) -> list[str]:
        flags = ["--iree-hal-target-device=cuda", *_MEMORY_FLAGS, f"--iree-cuda-target={self._iree_architecture()}"]
        if self.platform.has_tensor_cores:
            # The tensor-core kernels use movmatrix, which came with PTX 7.8 (CUDA 11.8).
            flags.append("--iree-cuda-target-features=+ptx78")
        return flags

    def _vulkan_flags(self) -> list[str]:
        flags = [
            *_MEMORY_FLAGS,
            # A kernel's sizes and offsets must fit in the 128 bytes of push constants that every device has.
            "--iree-stream-resource-index-bits=32",
            # IREE then cuts its 64-bit bounds on those to 32 bits too. If both ends agree, it takes one for the value.
            "--iree-hal-preprocess-executables-with=builtin.module(iree-util-drop-compiler-hints)",
        ]
        is_our_level = self.architecture in VULKAN_LEVELS
        if is_our_level and self.platform.has_subgroups:
            return [f"--iree-hal-target-device=gpu={_any_vulkan_device(self._spirv_features())}", *flags]
        # Plain addresses: a descriptor would limit the size of a buffer, and hold a kernel to its view of one.
        flags.append("--iree-vulkan-dispatch-abi=bda")
        flags.append(f"--iree-vulkan-target-features={self._spirv_features()}")
        if not is_our_level:
            flags.append(f"--iree-vulkan-target={self._iree_architecture()}")
        return ["--iree-hal-target-device=vulkan", *flags]

    def _iree_architecture(self) -> str:
        """Return the architecture, or for one of NVIDIA's the latest that IREE knows and the card can run."""
        if not _is_nvidia(self.architecture):
            return self.architecture
        capability = compute_capability(self.architecture)
        latest = max(known for known in _KNOWN_TO_IREE if known <= capability)
        return f"sm_{latest}"

    def _spirv_features(self) -> str:
        """Return the SPIR-V version, capabilities and extensions that the code may use, as IREE spells them."""
        platform = self.platform
        # After version 1.3, MLIR writes invalid modules, which only `memory_model.py` mends.
        features = ["spirv:v1.6" if platform.matrix_size else "spirv:v1.3"]
        features += [f"cap:{capability}" for capability in ("Shader", *_SMALL_TYPES)]
        if platform.has_subgroups:
            features += _SHUFFLES
        if platform.matrix_size:
            features += _MATRICES
        return ",".join(features)


def _any_vulkan_device(features: str) -> str:
    """Describe IREE's generic device, but with room for our workgroups.

    IREE's own code then still assumes nothing of subgroups.
    """
    limits = (
        "compute = fp32|int32, storage = b32, subgroup = none, subgroup_size_choices = [64], "
        "max_workgroup_sizes = [128, 128, 64], max_thread_count_per_workgroup = 128, "
        f"max_workgroup_memory_bytes = {WIDE_WORKGROUP_BYTES}, max_workgroup_counts = [65535, 65535, 65535]"
    )
    features = ",".join([features, *_ADDRESSES])
    gpu = f'#iree_gpu.target<arch = "vp_android_baseline_2022", features = "{features}", wgp = <{limits}>>'
    code = f'#hal.executable.target<"vulkan-spirv", "vulkan-spirv-bda-v1", {{iree_codegen.target_info = {gpu}}}>'
    return f'#hal.device.target<"vulkan", [{code}]> : !hal.device'


def uses_cooperative_matrices(flags: Sequence[str]) -> bool:
    """Whether these flags for IREE allow cooperative matrices."""
    return any(_MATRIX_CAPABILITY in flag for flag in flags)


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
        given.setdefault(_target_of(name, targets), []).append(name)
    chosen = {**DEFAULT_ARCHITECTURES, **previous, **given}
    return {target: _by_demands(target, chosen[target]) for target in targets if target in GPU_TARGETS}


def _target_of(architecture: str, targets: Sequence[str]) -> str:
    """Return which of the targets an architecture is meant for. Raise an `InputError` if none has it."""
    is_for_cuda = "cuda" in targets and (_is_nvidia(architecture) or "vulkan" not in targets)
    target = "cuda" if is_for_cuda else "vulkan"
    if target not in targets:
        raise InputError("--target-arch is for GPUs. Add --target cuda or vulkan, or use --target-cpu")
    if not _is_known(GpuTarget(target, architecture)):
        choices = "sm_60 or later, such as sm_80" if is_for_cuda else "generic, subgroups, coopmat, rdna3, adreno"
        raise InputError(f"unknown --target-arch {architecture!r} for {target}. Use {choices} or the like")
    return target


def _by_demands(target: str, architectures: Sequence[str]) -> list[str]:
    """Sort a target's architectures from the least demanding to the most, and then by name."""
    return sorted(architectures, key=lambda name: (GpuTarget(target, name).demands, name))


def _is_known(target: GpuTarget) -> bool:
    """Whether the architecture can be built for. IREE is asked about any Vulkan name that is not ours."""
    if _is_nvidia(target.architecture):
        return compute_capability(target.architecture) >= min(_KNOWN_TO_IREE)
    if target.name == "cuda":
        return False
    if target.architecture in VULKAN_LEVELS:
        return True
    probe = try_tool("iree-compile", "module {}", [*target.iree_flags, "--compile-to=preprocessing"])
    return probe.returncode == 0 and not probe.stderr


def vulkan_features(vmfb: bytes, architecture: str) -> list[str]:
    """Return what a device needs for that architecture's kernels, and for the other SPIR-V modules in its vmfb."""
    capabilities = set()
    for instructions in _SPIRV_CAPABILITIES.findall(vmfb):
        for _opcode, capability in struct.iter_unpack("<II", instructions):
            capabilities.add(capability)
    features = [feature for capability, feature in _FEATURE_OF_CAPABILITY.items() if capability in capabilities]
    level = GpuTarget("vulkan", architecture).vulkan_level
    return list(dict.fromkeys([*features, *VULKAN_LEVELS[level]]))
