"""Gives a step one variant for each range of rows, on the family of kernels that suits the platform."""

from dataclasses import replace

from qcompile.compiler.backends.common.call_graph import CallGraph
from qcompile.compiler.backends.gpu.common.platforms import Platform
from qcompile.compiler.backends.gpu.schedule import GpuScheduler, Variant
from qcompile.compiler.backends.gpu.subgroups.tiles import FEW_ROWS, MANY_ROWS
from qcompile.compiler.backends.gpu.tensor_cores.schedule import TensorCoreScheduler
from qcompile.compiler.backends.gpu.tensor_cores.tiling import MMA_ROWS, PREFILL_HEIGHT
from qcompile.compiler.ops.attention import PagedAttention
from qcompile.runtime.artifact.manifest import ANY_ROWS, DECODE_ENTRY_POINT, ENTRY_POINT, FORWARD, PREFILL_ENTRY_POINT

_FEW_ROWS_ENTRY_POINT = "few"
_TENSOR_CORE_HEIGHTS = {
    DECODE_ENTRY_POINT: 1,
    _FEW_ROWS_ENTRY_POINT: MMA_ROWS,
    ENTRY_POINT: 32,
    PREFILL_ENTRY_POINT: PREFILL_HEIGHT,
}
"""The rows that a matmul on tensor cores takes at a time, for each entry point."""


def _portable_variants(platform: Platform) -> dict[str, Variant]:
    """Return the schedule of each entry point on the kernels that need no tensor cores."""
    if not platform.has_subgroups:
        return {
            DECODE_ENTRY_POINT: Variant(height=1, splits=8),
            ENTRY_POINT: Variant(height=4, splits=8),
            PREFILL_ENTRY_POINT: Variant(height=0, splits=1),
        }
    return {
        DECODE_ENTRY_POINT: Variant(height=1, splits=8, is_one_row=True),
        ENTRY_POINT: Variant(height=4, splits=2, matrix_tiles=FEW_ROWS),
        PREFILL_ENTRY_POINT: Variant(height=0, splits=1, matrix_tiles=MANY_ROWS),
    }


def most_rows(platform: Platform) -> dict[str, int]:
    """Return the platform's entry points, from the smallest up, each with the most rows that it is meant for."""
    if platform.has_tensor_cores:
        return {DECODE_ENTRY_POINT: 1, _FEW_ROWS_ENTRY_POINT: MMA_ROWS, ENTRY_POINT: 64, PREFILL_ENTRY_POINT: ANY_ROWS}
    if platform.has_subgroups:
        return {DECODE_ENTRY_POINT: 1, ENTRY_POINT: 64, PREFILL_ENTRY_POINT: ANY_ROWS}
    return {DECODE_ENTRY_POINT: 1, ENTRY_POINT: 16, PREFILL_ENTRY_POINT: ANY_ROWS}


def _scheduler(graph: CallGraph, platform: Platform, entry_point: str) -> GpuScheduler:
    variants = _portable_variants(platform)
    portable = variants.get(entry_point, variants[ENTRY_POINT])
    if platform.has_tensor_cores:
        return TensorCoreScheduler(graph, platform, portable, height=_TENSOR_CORE_HEIGHTS[entry_point])
    return GpuScheduler(graph, platform, portable)


def use_gpu_kernels(graph: CallGraph, platform: Platform) -> dict[str, CallGraph]:
    """Schedule a copy of a language model's step for each entry point, and return the copies by its name."""
    graphs = {name: graph.copy(f"{FORWARD}_{name}") for name in most_rows(platform)}
    for name, copy in graphs.items():
        _scheduler(copy, platform, name).run()
    # The decode entry point declares every dynamic size as 1, but IREE's own code for attention, edited or not,
    # relies on the cache's true size.
    if any(kind.endswith(PagedAttention.name) for kind in graphs[ENTRY_POINT].generated_ops()):
        del graphs[DECODE_ENTRY_POINT]
    return graphs


def use_tiled_kernels(graph: CallGraph, platform: Platform) -> None:
    """Schedule a module that is not a language model. It has one entry point, for any number of rows."""
    _scheduler(graph, replace(platform, folds_grids=True), PREFILL_ENTRY_POINT).run()
