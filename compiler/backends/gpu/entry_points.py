"""The functions that the runtime calls on a GPU. docs/gpu-runtime.md has their signatures."""

from collections.abc import Mapping

from iree.compiler import ir

from qcompile.compiler.backends.common.call_graph import CallGraph
from qcompile.compiler.backends.common.recording import RECORDS_COMMANDS
from qcompile.compiler.backends.gpu.common.platforms import Platform
from qcompile.compiler.backends.gpu.sampling.chunks import Chunks
from qcompile.compiler.backends.gpu.sampling.functions import sampling_functions
from qcompile.compiler.lowering.linking import entry_point
from qcompile.compiler.ops.calls import append_text, functions, tensor_type
from qcompile.runtime.artifact.manifest import DECODE_ENTRY_POINT, ENTRY_POINT


def add_entry_points(graphs: Mapping[str, CallGraph], platform: Platform) -> None:
    """Replace the module's entry point with one for each graph, and add the functions that pick and feed tokens."""
    any_graph = next(iter(graphs.values()))
    module = any_graph.module
    logits, *_caches = any_graph.function.type.results
    vocabulary = tensor_type(logits).size(-1)
    functions(module)[ENTRY_POINT].erase()
    for name, graph in graphs.items():
        is_static = name == DECODE_ENTRY_POINT
        append_text(module, [entry_point(name, graph.function, is_static=is_static)])
    append_text(module, sampling_functions(platform, Chunks.of(vocabulary)))
    functions(module)[ENTRY_POINT].attributes[RECORDS_COMMANDS] = ir.UnitAttr.get()
