"""The families of Vulkan kernels, and what each needs of a device. See docs/vulkan.md."""

from collections.abc import Mapping

WIDE_WORKGROUP_THREADS = 256
WIDE_WORKGROUP_BYTES = 32768

WIDE_WORKGROUPS = "workgroups of 256 threads and 32 KiB"
SHUFFLES = "shuffles in subgroups of 8 or more"
MATRIX_SHAPES = {(8, 8): "8x8x8 f16 matrices in subgroups of 8", (16, 32): "16x16x16 f16 matrices in subgroups of 32"}
"""Our names for these features, by a matrix's side and a subgroup's size. Vulkan has no one name for each."""

_SUBGROUPS = (SHUFFLES, WIDE_WORKGROUPS, "shaderFloat16")
VULKAN_LEVELS = {
    "generic": (),
    "subgroups": _SUBGROUPS,
    "coopmat8": (*_SUBGROUPS, "cooperativeMatrix", MATRIX_SHAPES[8, 8]),
    "coopmat": (*_SUBGROUPS, "cooperativeMatrix", MATRIX_SHAPES[16, 32]),
}
"""The features that each level needs, from the slowest level to the fastest."""


def best_level(features: Mapping[str, bool]) -> str:
    """Return the fastest level that a device with these features can run."""
    usable = [level for level, needs in VULKAN_LEVELS.items() if all(map(features.get, needs))]
    return usable[-1]
