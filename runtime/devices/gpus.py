"""The GPUs that this machine has."""

import ctypes
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache

import iree.runtime as rt

from qcompile.errors import DeviceError
from qcompile.runtime.artifact.vulkan_levels import (
    MATRIX_SHAPES,
    SHUFFLES,
    WIDE_WORKGROUP_BYTES,
    WIDE_WORKGROUP_THREADS,
    WIDE_WORKGROUPS,
)
from qcompile.runtime.devices.bindings import HalDevice, HalDriver
from qcompile.runtime.devices.vulkan_limits import device_limits

_REMEDIES = {
    "cuda": "Install NVIDIA's driver, with its libcuda.so, and check it with nvidia-smi",
    "vulkan": "Install the GPU's Vulkan driver and libvulkan, and check them with vulkaninfo",
}
_SOFTWARE_RANK = 2
_RANK_OF_VULKAN_TYPE = {"discrete": 0, "integrated": 1, "virtual": 1}

# Flags from vulkan_core.h.
_DEVICE_LOCAL_HEAP = 1
_SUBGROUP_SHUFFLE = 0x10
_COMPUTE_STAGE = 0x20


@dataclass(frozen=True)
class Gpu:
    """One GPU as a driver lists it. A card that has both a CUDA and a Vulkan driver is two of these."""

    target: str
    """"cuda" or "vulkan"."""
    index: int
    model: str
    """The product's name."""
    memory_bytes: int
    driver_id: int
    """The id by which IREE's driver opens it."""
    rank: int = 0
    """0 for a card, 1 for an integrated GPU, and 2 for a software device."""
    architecture: str = ""
    """A CUDA device's compute capability, such as sm_80."""
    features: Mapping[str, bool] = field(default_factory=dict)
    """A Vulkan device's features: those that IREE reports on, by Vulkan's names, and those of `vulkan_levels.py`."""

    @property
    def name(self) -> str:
        return f"{self.target}:{self.index}"

    @property
    def is_software(self) -> bool:
        return self.rank == _SOFTWARE_RANK

    def open(self, *, with_graphs: bool = False) -> HalDevice:
        """Return IREE's device for this GPU, ready for use by the calling thread.

        `with_graphs` gives a CUDA device on which each command buffer without a binding table is a CUDA graph.
        """
        with_graphs = with_graphs and self.target == "cuda"
        try:
            device = _open(self.target, self.driver_id, with_graphs)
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
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so")


@cache
def _primary_context(index: int) -> ctypes.c_void_p:
    """Return the CUDA context that IREE uses."""
    device = ctypes.c_int()
    context = ctypes.c_void_p()
    _libcuda().cuDeviceGet(ctypes.byref(device), index)
    _libcuda().cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
    return context


def _driver(target: str) -> HalDriver:
    if target == "vulkan" and target in rt.query_available_drivers():
        # IREE 3.14's cache of native command buffers gives wrong results once a buffer has moved.
        rt.flags.parse_flags("--vulkan_cached_bda_replay_instances=0")
    return rt.get_driver(target)


@cache
def _open(target: str, driver_id: int, with_graphs: bool) -> HalDevice:
    """Open a device, and keep it until exit: a buffer view that is freed after its device would crash."""
    driver = _graph_driver() if with_graphs else _driver(target)
    return driver.create_device(driver_id)


@cache
def _graph_driver() -> HalDriver:
    """Create a second CUDA driver, which makes graphs. A driver reads the process-wide flag when it is created."""
    rt.flags.parse_flags("--cuda_use_streams=false")
    try:
        return rt._binding.create_hal_driver("cuda")
    finally:
        rt.flags.parse_flags("--cuda_use_streams=true")


def cause_of(error: Exception) -> str:
    """Return IREE's message, without its source line and its stack."""
    first_line = str(error).partition("\n")[0]
    return re.sub(r"^.*?\.\w+:\d+: ", "", first_line)[:200]


@cache
def find_gpus(target: str) -> list[Gpu]:
    """List the GPUs of "cuda" or "vulkan". If there is none, raise an error that says why."""
    try:
        driver = _driver(target)
        devices = driver.query_available_devices()
        reports = [driver.dump_device_info(device["device_id"]) for device in devices]
    except (RuntimeError, ValueError) as error:
        raise DeviceError(f"there is no {target} driver ({cause_of(error)}). {_REMEDIES[target]}") from error
    if not devices:
        raise DeviceError(f"the {target} driver finds no device. {_REMEDIES[target]}")
    gpus = []
    for index, (device, report) in enumerate(zip(devices, reports, strict=True)):
        if target == "cuda":
            gpus.append(_cuda_gpu(index, device["device_id"], device["name"], report))
        else:
            gpus.append(_vulkan_gpu(index, device["device_id"], report))
    return gpus


def _cuda_gpu(index: int, driver_id: int, model: str, report: str) -> Gpu:
    """Describe a CUDA device from IREE's report on it, and from the memory that libcuda says it has."""
    ((major, minor),) = re.findall(r"gpu-compute-capability: (\d+)\.(\d+)", report)
    device = ctypes.c_int()
    memory = ctypes.c_size_t()
    _libcuda().cuDeviceGet(ctypes.byref(device), index)
    _libcuda().cuDeviceTotalMem_v2(ctypes.byref(memory), device)
    return Gpu(
        target="cuda",
        index=index,
        model=model,
        memory_bytes=memory.value,
        driver_id=driver_id,
        architecture=f"sm_{major}{minor}",
    )


def _vulkan_gpu(index: int, driver_id: int, report: str) -> Gpu:
    """Describe a Vulkan device from IREE's report on it."""
    heaps = re.findall(r"size=(\d+) flags=(0x\w+)", report)
    local_heap_sizes = [int(size) for size, flags in heaps if int(flags, 16) & _DEVICE_LOCAL_HEAP]
    device_type = _report_line(report, "type")
    ranks = (rank for word, rank in _RANK_OF_VULKAN_TYPE.items() if device_type.startswith(word))
    features = {name: answer == "yes" for name, answer in re.findall(r"(\w+)=(yes|no)\b", report)}
    features |= _derived_features(report, has_matrices=features.get("cooperativeMatrix", False))
    return Gpu(
        target="vulkan",
        index=index,
        model=_report_line(report, "name"),
        memory_bytes=max(local_heap_sizes, default=0),
        driver_id=driver_id,
        rank=next(ranks, _SOFTWARE_RANK),
        features=features,
    )


def _report_line(report: str, key: str) -> str:
    """Return the value on the one line of a report that reads `key: value`."""
    values: list[str] = re.findall(rf"^{key}: (.*)", report, re.MULTILINE)
    (value,) = values
    return value


def _derived_features(report: str, has_matrices: bool) -> dict[str, bool]:
    """Work out the features that `vulkan_levels.py` names, from the device's subgroups and limits."""
    numbers = re.findall(r"(\w+)=(\d\w*)", _report_line(report, "subgroup"))
    subgroups = {key: int(number, 0) for key, number in numbers}
    subgroup_sizes = range(subgroups["minSubgroupSize"], subgroups["maxSubgroupSize"] + 1)
    can_choose_size = bool(subgroups["requiredSubgroupSizeStages"] & _COMPUTE_STAGE)
    can_shuffle = bool(subgroups["operations"] & _SUBGROUP_SHUFFLE)

    (uuid,) = re.findall(r"^device_uuid: (\w+)", report, re.MULTILINE)
    limits = device_limits(uuid, has_matrices)
    has_threads = limits.workgroup_threads >= WIDE_WORKGROUP_THREADS
    has_shared_memory = limits.workgroup_bytes >= WIDE_WORKGROUP_BYTES

    features = {
        SHUFFLES: can_shuffle and subgroup_sizes.start >= 8,
        WIDE_WORKGROUPS: has_threads and has_shared_memory,
    }
    for (side, subgroup_size), name in MATRIX_SHAPES.items():
        features[name] = side in limits.matrix_sizes and subgroup_size in subgroup_sizes and can_choose_size
    return features
