"""Asks Vulkan itself for what IREE does not report: a device's limits, and the shapes of its cooperative matrices."""

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_int32, c_uint8, c_uint32, c_void_p
from dataclasses import dataclass
from typing import Any

# Numbers from vulkan_core.h.
_APPLICATION_INFO = 0
_INSTANCE_CREATE_INFO = 1
_PROPERTIES_2 = 1000059001
_ID_PROPERTIES = 1000071004
_COOPERATIVE_MATRIX_PROPERTIES = 1000506001
_VERSION_1_3 = 1 << 22 | 3 << 12
_FLOAT16 = 0
_FLOAT32 = 1
_SUBGROUP_SCOPE = 3

_HEADER = ("type", c_int32), ("next", c_void_p)
_LOADERS = {"darwin": "libvulkan.1.dylib", "win32": "vulkan-1.dll"}


class _ApplicationInfo(ctypes.Structure):
    _fields_ = (
        *_HEADER,
        ("name", c_char_p),
        ("version", c_uint32),
        ("engine", c_char_p),
        ("engine_version", c_uint32),
        ("api_version", c_uint32),
    )


class _InstanceCreateInfo(ctypes.Structure):
    _fields_ = (
        *_HEADER,
        ("flags", c_uint32),
        ("application", POINTER(_ApplicationInfo)),
        ("layer_count", c_uint32),
        ("layers", c_void_p),
        ("extension_count", c_uint32),
        ("extensions", c_void_p),
    )


class _Identity(ctypes.Structure):
    """VkPhysicalDeviceIDProperties."""

    _fields_ = (*_HEADER, ("uuid", c_uint8 * 16), ("rest", c_uint8 * 32))


class _Properties(ctypes.Structure):
    """VkPhysicalDeviceProperties2, with the two limits that matter here."""

    _fields_ = (
        *_HEADER,
        ("before", c_uint8 * 512),
        ("workgroup_bytes", c_uint32),
        ("workgroup_counts", c_uint32 * 3),
        ("workgroup_threads", c_uint32),
        ("after", c_uint8 * 292),
    )


class _MatrixProperties(ctypes.Structure):
    """VkCooperativeMatrixPropertiesKHR."""

    _fields_ = (
        *_HEADER,
        ("sizes", c_uint32 * 3),
        ("elements", c_int32 * 4),
        ("saturates", c_uint32),
        ("scope", c_int32),
    )


@dataclass(frozen=True)
class Limits:
    """What a Vulkan device allows a compute shader. The defaults are what every device offers."""

    workgroup_bytes: int = 16384
    """The shared memory of one workgroup."""
    workgroup_threads: int = 128
    matrix_sizes: frozenset[int] = frozenset()
    """Each n for which a subgroup can multiply two n x n matrices of f16 into one of f32."""


def device_limits(uuid: str, has_matrices: bool) -> Limits:
    """Return the limits of the device whose UUID is `uuid` in hexadecimal, or the defaults if it is not found."""
    try:
        vulkan = ctypes.CDLL(_LOADERS.get(sys.platform, "libvulkan.so.1"))
    except OSError:  # IREE has found the loader under another name.
        return Limits()
    with _instance(vulkan) as instance:
        for address in _listed(vulkan.vkEnumeratePhysicalDevices, instance, c_void_p):
            device = c_void_p(address)
            identity = _Identity(_ID_PROPERTIES)
            properties = _Properties(_PROPERTIES_2, ctypes.addressof(identity))
            vulkan.vkGetPhysicalDeviceProperties2(device, byref(properties))
            if bytes(identity.uuid).hex() == uuid:
                sizes = _matrix_sizes(vulkan, instance, device) if has_matrices else frozenset()
                return Limits(
                    workgroup_bytes=properties.workgroup_bytes,
                    workgroup_threads=properties.workgroup_threads,
                    matrix_sizes=sizes,
                )
    return Limits()


@contextmanager
def _instance(vulkan: ctypes.CDLL) -> Iterator[c_void_p]:
    application = _ApplicationInfo(_APPLICATION_INFO, api_version=_VERSION_1_3)
    request = _InstanceCreateInfo(_INSTANCE_CREATE_INFO, application=ctypes.pointer(application))
    instance = c_void_p()
    if status := vulkan.vkCreateInstance(byref(request), None, byref(instance)):
        raise RuntimeError(f"vkCreateInstance failed with status {status}")
    try:
        yield instance
    finally:
        vulkan.vkDestroyInstance(instance, None)


def _listed(query: Callable[..., int], owner: c_void_p, new_item: Callable[[], Any]) -> list[Any]:
    """Call a function that first counts its results, and then fills in that many items.

    ctypes returns an item that is a pointer as an int, and a structure as itself.
    """
    count = c_uint32()
    query(owner, byref(count), None)
    array_type = type(new_item()) * count.value
    items = array_type(*(new_item() for _ in range(count.value)))
    query(owner, byref(count), items)
    return list(items[: count.value])


def _matrix_sizes(vulkan: ctypes.CDLL, instance: c_void_p, device: c_void_p) -> frozenset[int]:
    """Ask a device for its `Limits.matrix_sizes`."""
    vulkan.vkGetInstanceProcAddr.restype = c_void_p
    address = vulkan.vkGetInstanceProcAddr(instance, b"vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR")
    if not address:
        return frozenset()
    query = ctypes.CFUNCTYPE(c_int32, c_void_p, c_void_p, c_void_p)(address)
    sizes = set()
    for shape in _listed(query, device, lambda: _MatrixProperties(_COOPERATIVE_MATRIX_PROPERTIES)):
        is_square = len(set(shape.sizes)) == 1
        is_f16_into_f32 = list(shape.elements) == [_FLOAT16, _FLOAT16, _FLOAT32, _FLOAT32]
        if is_square and is_f16_into_f32 and shape.scope == _SUBGROUP_SCOPE:
            sizes.add(shape.sizes[0])
    return frozenset(sizes)
