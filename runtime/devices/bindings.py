"""Names for the objects of IREE's runtime bindings, whose stubs do not match their modules."""

from typing import Any, TypeAlias

Buffer: TypeAlias = Any
"""A `HalBuffer`: bytes that a device can reach. It keeps its device alive."""

BufferView: TypeAlias = Any
"""A `HalBufferView`: a buffer with a shape and an element type. It does not keep its device alive."""

CommandBuffer: TypeAlias = Any
"""A `HalCommandBuffer`: copies and dispatches, recorded for a device's queue."""

HalDevice: TypeAlias = Any
HalDriver: TypeAlias = Any
VmFunction: TypeAlias = Any
VmVariantList: TypeAlias = Any
