"""The functions that the runtime calls on a GPU."""

from collections.abc import Mapping

from qcompile.compiler.gpu.choice import choose_kernel
from qcompile.compiler.gpu.platforms import Platform
from qcompile.compiler.linking import entry_point
from qcompile.compiler.mlir.call_graph import CallGraph
from qcompile.compiler.mlir.calls import append_text, functions, tensor_type
from qcompile.runtime.manifest import DECODE_ENTRY_POINT, ENTRY_POINT

CALLING_CONVENTION = 2
_CHOOSE = "choose"


def add_entry_points(graphs: Mapping[str, CallGraph], platform: Platform) -> None:
    """Replaces the module's entry point with these. Their last result is each row's most likely token."""
    module, logits = graphs[ENTRY_POINT].module, tensor_type(graphs[ENTRY_POINT].function.type.results[0])
    functions(module)[ENTRY_POINT].erase()
    append_text(module, [choose_kernel(_CHOOSE, platform, logits.shape[:-1], logits.size(-1))])
    for name, own in graphs.items():
        choose, is_static = functions(module)[_CHOOSE], name == DECODE_ENTRY_POINT
        append_text(module, [entry_point(name, own.function, choose, is_static=is_static)])
