"""Reductions across a *cluster*: 8 neighbouring threads.

Subgroups have 8 to 128 threads, depending on the device. No shuffle leaves its cluster, so one kernel is right for all.
Every thread of a subgroup must reach a shuffle.
"""

from collections.abc import Callable
from functools import reduce

from qcompile.compiler.backends.gpu.common.kernel import FlatArray, GpuKernel
from qcompile.compiler.mlir.builder import Index, Value
from qcompile.runtime.artifact.vulkan_levels import WIDE_WORKGROUP_THREADS

CLUSTER = 8
"""The threads in a cluster."""
WIDE_WORKGROUP = WIDE_WORKGROUP_THREADS

Combine = Callable[[Value, Value], Value]


def across_lanes(kernel: GpuKernel, value: Value, combine: Combine, lanes: int = CLUSTER) -> Value:
    """Combine the values of that many neighbouring threads. Each of them gets the result."""
    distance = lanes // 2
    while distance:
        value = combine(value, kernel.platform.shuffle_xor(value, distance))
        distance //= 2
    return value


def across_array(kernel: GpuKernel, array: FlatArray, start: Index, count: int, combine: Combine) -> Value:
    """Combine `count` items of workgroup memory, a multiple of 8, which the cluster's threads share out."""
    first = kernel.thread % CLUSTER + start
    own_items = (array[first + offset] for offset in range(0, count, CLUSTER))
    return across_lanes(kernel, reduce(combine, own_items), combine)


def across_workgroup(kernel: GpuKernel, value: Value, combine: Combine) -> Value:
    """Combine the values of all threads. Each of them gets the result."""
    clusters = kernel.threads // CLUSTER
    partial_results = kernel.shared(clusters)
    value = across_lanes(kernel, value, combine)
    with kernel.code.when((kernel.thread % CLUSTER).equals(0)):
        partial_results[kernel.thread // CLUSTER] = value
    kernel.barrier()
    return across_array(kernel, partial_results, 0, clusters, combine)


def largest_magnitude(numbers: list[Value]) -> Value:
    """Return the largest absolute value among one thread's numbers."""
    return reduce(Value.max, (number.apply("math.absf") for number in numbers))
