"""Shape, dtype and value-semantics functions of the custom ops, in the form that torch-mlir loads."""

from collections.abc import Iterable
from pathlib import Path

LIBRARY = Path(__file__).with_name("custom_ops.mlir")
"""The shape and dtype functions. The tests hold them against the ops' definitions."""


def library_text(ops: Iterable[str]) -> str:
    """Return the library for a module with these custom ops, which have names such as "qcompile.rms_norm".

    That an op has a value-semantics function tells torch-mlir that it neither changes nor aliases its operands.
    """
    declarations = (f'func.func private @"__torch_mlir_has_value_semantics_fn.{op}"() -> !torch.none' for op in ops)
    return "\n".join([LIBRARY.read_text(encoding="utf-8"), *declarations])
