"""The GPUs that this machine has."""

import ctypes
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import iree.runtime as rt

from qcompile.errors import DeviceError
from qcompile.runtime.artifact.vulkan_levels import (
    MATRIX_SHAPES,
    SHUFFLES,
    WIDE_WORKGROUP_BYTES,
    WIDE_WORKGROUP_THREADS,
    WIDE_WORKGROUPS,
)
from qcompile.runtime.devices.vulkan_limits import device_limits

_REMEDIES = {
    "cuda": "Install NVIDIA's driver, with its libcuda.so, and check it with nvidia-smi",
    "vulkan": "Install the GPU's Vulkan driver and libvulkan, and check them with vulkaninfo",
}
_VULKAN_KINDS = {"discrete": 0, "integrated": 1, "virtual": 1}
_DEVICE_LOCAL_HEAP = 1
_SUBGROUP_SHUFFLE = 0x10
_COMPUTE_STAGE = 0x20


@dataclass(frozen=True)
class Gpu:
    target: str
    index: int
    model: str
    memory_bytes: int
    driver_id: int
    rank: int = 0
    """0 for a card, 1 for an integrated GPU, and 2 for a software device."""
    architecture: str = ""
    """On CUDA, such as sm_80."""
    features: Mapping[str, bool] = field(default_factory=dict)
    """On Vulkan: those that IREE reports on, by Vulkan's names, and those of `vulkan_levels.py`."""

    @property
    def name(self) -> str:
        return f"{self.target}:{self.index}"

    @property
    def is_software(self) -> bool:
        return self.rank == 2

    def open(self, *, with_graphs: bool = False) -> Any:
        """`with_graphs` gives a CUDA device on which each command buffer without a binding table is a CUDA graph."""
        try:
            device = _open(self.target, self.driver_id, with_graphs and self.target == "cuda")
            self.bind_thread()
        except (RuntimeError, ValueError) as error:
            raise DeviceError(f"cannot open {self.name} ({cause_of(error)}). {_REMEDIES[self.target]}") from error
        return device

    def bind_thread(self) -> None:
        """Let this thread allocate memory and record commands. IREE does so only for the one that opens a device."""
        if self.target == "cuda":
            _libcuda().cuCtxSetCurrent(_primary_context(self.index))


@cache
def _libcuda() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so")


@cache
def _primary_context(index: int) -> ctypes.c_void_p:
    """The CUDA context that IREE uses."""
    device = ctypes.c_int()
    context = ctypes.c_void_p()
    _libcuda().cuDeviceGet(ctypes.byref(device), index)
    _libcuda().cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
    return context


def _driver(target: str) -> Any:
    if target == "vulkan" and target in rt.query_available_drivers():
        # IREE 3.14's cache of native command buffers gives wrong results once a buffer has moved.
        rt.flags.parse_flags("--vulkan_cached_bda_replay_instances=0")
    return rt.get_driver(target)


@cache
def _open(target: str, driver_id: int, with_graphs: bool) -> Any:
    """It stays open until exit: a buffer view does not keep its device alive, and freeing it later would crash."""
    return (_graph_driver() if with_graphs else _driver(target)).create_device(driver_id)


@cache
def _graph_driver() -> Any:
    """A second CUDA driver. A driver reads this process-wide flag when it is created."""
    rt.flags.parse_flags("--cuda_use_streams=false")
    try:
        return rt._binding.create_hal_driver("cuda")
    finally:
        rt.flags.parse_flags("--cuda_use_streams=true")


def cause_of(error: Exception) -> str:
    """IREE's message, without its source line and its stack."""
    return re.sub(r"^.*?\.\w+:\d+: ", "", str(error).partition("\n")[0])[:200]


@cache
def find_gpus(target: str) -> list[Gpu]:
    """At least one, or the error says why there is none."""
    try:
        driver = _driver(target)
        listed = [(each, driver.dump_device_info(each["device_id"])) for each in driver.query_available_devices()]
    except (RuntimeError, ValueError) as error:
        raise DeviceError(f"there is no {target} driver ({cause_of(error)}). {_REMEDIES[target]}") from error
    if not listed:
        raise DeviceError(f"the {target} driver finds no device. {_REMEDIES[target]}")
    describe = _cuda_gpu if target == "cuda" else _vulkan_gpu
    return [describe(index, each["device_id"], each["name"], details) for index, (each, details) in enumerate(listed)]


def _cuda_gpu(index: int, driver_id: int, model: str, details: str) -> Gpu:
    ((major, minor),) = re.findall(r"gpu-compute-capability: (\d+)\.(\d+)", details)
    cuda, device, memory = ctypes.CDLL("libcuda.so"), ctypes.c_int(), ctypes.c_size_t()
    cuda.cuDeviceGet(ctypes.byref(device), index)
    cuda.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
    return Gpu("cuda", index, model, memory.value, driver_id, architecture=f"sm_{major}{minor}")


def _vulkan_gpu(index: int, driver_id: int, model: str, details: str) -> Gpu:
    heaps = re.findall(r"size=(\d+) flags=(0x\w+)", details)
    memory = max((int(size) for size, flags in heaps if int(flags, 16) & _DEVICE_LOCAL_HEAP), default=0)
    (model,), (kind,) = (re.findall(rf"^{key}: (.*)", details, re.MULTILINE) for key in ("name", "type"))
    rank = next((rank for word, rank in _VULKAN_KINDS.items() if kind.startswith(word)), 2)
    features = {name: answer == "yes" for name, answer in re.findall(r"(\w+)=(yes|no)\b", details)}
    features |= _derived_features(details, has_matrices=features.get("cooperativeMatrix", False))
    return Gpu("vulkan", index, model, memory, driver_id, rank, features=features)


def _derived_features(details: str, has_matrices: bool) -> dict[str, bool]:
    """Those that `vulkan_levels.py` names."""
    (line,) = re.findall(r"^subgroup: (.*)", details, re.MULTILINE)
    subgroups = {key: int(number, 0) for key, number in re.findall(r"(\w+)=(\d\w*)", line)}
    sizes = range(subgroups["minSubgroupSize"], subgroups["maxSubgroupSize"] + 1)
    can_choose_size = bool(subgroups["requiredSubgroupSizeStages"] & _COMPUTE_STAGE)
    (uuid,) = re.findall(r"^device_uuid: (\w+)", details, re.MULTILINE)
    limits = device_limits(uuid, has_matrices)
    return {
        SHUFFLES: bool(subgroups["operations"] & _SUBGROUP_SHUFFLE) and sizes.start >= 8,
        WIDE_WORKGROUPS: (
            limits.workgroup_threads >= WIDE_WORKGROUP_THREADS and limits.workgroup_bytes >= WIDE_WORKGROUP_BYTES
        ),
        **{
            name: side in limits.matrix_sizes and size in sizes and can_choose_size
            for (side, size), name in MATRIX_SHAPES.items()
        },
    }
