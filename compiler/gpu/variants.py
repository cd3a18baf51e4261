"""Gives a step one variant for each range of rows, on the family of kernels that suits the platform."""

from qcompile.compiler.gpu.platforms import Platform
from qcompile.compiler.gpu.schedule import Scheduler, Variant
from qcompile.compiler.mlir.call_graph import CallGraph
from qcompile.runtime.manifest import ANY_ROWS, DECODE_ENTRY_POINT, ENTRY_POINT, FORWARD, PREFILL_ENTRY_POINT

_VARIANTS = {DECODE_ENTRY_POINT: Variant(1, 8), ENTRY_POINT: Variant(4, 8), PREFILL_ENTRY_POINT: Variant(0, 1)}


def most_rows(platform: Platform) -> dict[str, int]:
    """For each entry point, the most rows that it is meant for."""
    return {DECODE_ENTRY_POINT: 1, ENTRY_POINT: 16, PREFILL_ENTRY_POINT: ANY_ROWS}


def use_gpu_kernels(graph: CallGraph, platform: Platform) -> dict[str, CallGraph]:
    """The calls behind each entry point."""
    graphs = {name: graph.copy(f"{FORWARD}_{name}") for name in _VARIANTS}
    for name, own in graphs.items():
        Scheduler(own, platform, _VARIANTS[name]).run()
    # IREE's own code relies on the cache's true size.
    if any(kind.endswith("paged_attention") for kind in graphs[ENTRY_POINT].generated_ops()):
        del graphs[DECODE_ENTRY_POINT]
    return graphs


def use_tiled_kernels(graph: CallGraph, platform: Platform) -> None:
    """For a module that is no language model. It has one entry point, for many rows."""
    Scheduler(graph, platform, _VARIANTS[PREFILL_ENTRY_POINT]).run()
