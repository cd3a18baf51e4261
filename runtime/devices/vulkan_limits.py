"""Asks Vulkan itself for what IREE does not report: a device's limits, and the shapes of its cooperative matrices."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_int32, c_uint8, c_uint32, c_void_p
from dataclasses import dataclass
from typing import Any

# Numbers from vulkan_core.h.
_APPLICATION_INFO, _INSTANCE_CREATE_INFO = 0, 1
_PROPERTIES_2, _ID_PROPERTIES, _COOPERATIVE_MATRIX_PROPERTIES = 1000059001, 1000071004, 1000506001
_VERSION_1_3 = 1 << 22 | 3 << 12
_FLOAT16, _FLOAT32 = 0, 1
_SUBGROUP_SCOPE = 3

_HEADER = ("type", c_int32), ("next", c_void_p)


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
    _fields_ = (
        *_HEADER,
        ("sizes", c_uint32 * 3),
        ("elements", c_int32 * 4),
        ("saturates", c_uint32),
        ("scope", c_int32),
    )


@dataclass(frozen=True)
class Limits:
    workgroup_bytes: int = 16384
    workgroup_threads: int = 128
    """The defaults are what every device offers."""
    matrix_sizes: frozenset[int] = frozenset()
    """Each n for which a subgroup can multiply two n x n matrices of f16 into one of f32."""


def device_limits(uuid: str, has_matrices: bool) -> Limits:
    """Of the device with that UUID, in hexadecimal."""
    try:
        vulkan = ctypes.CDLL("libvulkan.so.1")
    except OSError:  # IREE has found the loader under another name.
        return Limits()
    with _instance(vulkan) as instance:
        for device in _listed(vulkan.vkEnumeratePhysicalDevices, instance, c_void_p):
            identity = _Identity(_ID_PROPERTIES)
            properties = _Properties(_PROPERTIES_2, ctypes.addressof(identity))
            vulkan.vkGetPhysicalDeviceProperties2(c_void_p(device), byref(properties))
            if bytes(identity.uuid).hex() == uuid:
                sizes = _matrix_sizes(vulkan, instance, c_void_p(device)) if has_matrices else frozenset()
                return Limits(properties.workgroup_bytes, properties.workgroup_threads, sizes)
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


def _listed(query: Callable[..., int], owner: c_void_p, item: Callable[[], Any]) -> list[Any]:
    """Call a function that first counts its results, and then fills in that many items."""
    count = c_uint32()
    query(owner, byref(count), None)
    items = (type(item()) * count.value)(*(item() for _ in range(count.value)))
    query(owner, byref(count), items)
    return list(items[: count.value])


def _matrix_sizes(vulkan: ctypes.CDLL, instance: c_void_p, device: c_void_p) -> frozenset[int]:
    vulkan.vkGetInstanceProcAddr.restype = c_void_p
    address = vulkan.vkGetInstanceProcAddr(instance, b"vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR")
    if not address:
        return frozenset()
    query = ctypes.CFUNCTYPE(c_int32, c_void_p, c_void_p, c_void_p)(address)
    return frozenset(
        shape.sizes[0]
        for shape in _listed(query, device, lambda: _MatrixProperties(_COOPERATIVE_MATRIX_PROPERTIES))
        if len(set(shape.sizes)) == 1
        and list(shape.elements) == [_FLOAT16, _FLOAT16, _FLOAT32, _FLOAT32]
        and shape.scope == _SUBGROUP_SCOPE
    )
