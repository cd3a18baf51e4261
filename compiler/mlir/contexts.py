"""Makes the contexts in which IR is parsed and edited."""

from types import ModuleType

from qcompile.compiler.mlir.bindings import IrContext


def new_context(ir: ModuleType) -> IrContext:
    """Return a context of those bindings, IREE's or torch-mlir's, that has no threads of its own.

    With threads, an invalid op in a nested module hangs the parser: the thread that reports it waits for Python's lock.
    """
    context = ir.Context()
    context.enable_multithreading(False)
    return context
