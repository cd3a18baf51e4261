"""Checks linalg IR that the user has edited, and marks the edited ops so that no tuned kernel replaces them."""

from pathlib import Path

from iree.compiler import ir

from qcompile.compiler.lowering.linking import verified
from qcompile.compiler.mlir.bindings import IrFunction, IrModule, IrOperation
from qcompile.compiler.mlir.contexts import new_context
from qcompile.compiler.ops.calls import EDITED, OP_ATTRIBUTE, OpFunction, dictionary_text, functions
from qcompile.errors import InputError
from qcompile.files import read_text
from qcompile.runtime.artifact.manifest import ENTRY_POINT, FORWARD

_LONGEST_MESSAGE = 300


def checked_ir(path: Path, original: bytes, for_gpu: bool) -> tuple[str, bytes]:
    """Check the IR at `path` against the artifact's `original` bytecode, and return its text and its bytecode."""
    with new_context(ir), ir.Location.unknown():
        module = _parse(path)
        _check_interface(path, module, ir.Module.parse(original), for_gpu=for_gpu)
        _mark_edited_ops(module)
        return verified(module)


def _parse(path: Path) -> IrModule:
    try:
        return ir.Module.parse(read_text(path))
    except ir.MLIRError as error:
        first = error.error_diagnostics[0]
        place = str(first.location).removeprefix('loc("-":').removesuffix(")")
        message = first.message.splitlines()[0][:_LONGEST_MESSAGE]
        raise InputError(f"{path}:{place}: {message}. Correct it") from error


def _check_interface(path: Path, module: IrModule, original: IrModule, *, for_gpu: bool) -> None:
    """Refuse an edit that the artifact's runtime or weights file could not serve, or that a GPU build would drop."""
    remedy = "Start from the artifact's ir/linalg.mlir"
    old = functions(original)
    new = functions(module)
    for name in (ENTRY_POINT, FORWARD):
        if name not in new or new[name].type != old[name].type:
            raise InputError(f"{path} lacks the artifact's function @{name}, or changes its type. {remedy}")
    unknown = _weights(module) - _weights(original)
    if unknown:
        raise InputError(f"{path} asks for weights that the artifact does not have: {min(unknown)}. {remedy}")
    if for_gpu and _text(new[ENTRY_POINT]) != _text(old[ENTRY_POINT]):
        raise InputError(f"a GPU build writes its own @{ENTRY_POINT}. Make the edit in @{FORWARD}")


def _mark_edited_ops(module: IrModule) -> None:
    """Prefix the kind of each custom op whose body has changed, so that no scheduler knows it."""
    for name, function in functions(module).items():
        if OP_ATTRIBUTE in function.attributes and _is_edited(name, function):
            declared = OpFunction.of(function)
            marked = dictionary_text({**declared.attribute, "kind": f"{EDITED}{declared.kind}"})
            function.attributes[OP_ATTRIBUTE] = ir.Attribute.parse(marked)


def _text(op: IrOperation) -> str:
    return str(op.operation.get_asm(use_local_scope=True))


def _weights(module: IrModule) -> set[str]:
    """Return the entries of the weights file that a module loads, each with its type."""
    values = (op.attributes["initial_value"] for op in module.body.operations if "initial_value" in op.attributes)
    return {str(value) for value in values if str(value).startswith("#flow.parameter")}


def _is_edited(name: str, function: IrFunction) -> bool:
    """Return whether a function's body is no longer what its attribute says."""
    declared = OpFunction.of(function)
    if declared.kind.startswith(EDITED):
        return False
    try:
        generated = ir.Module.parse(declared.with_reference_body(name))
    except (ir.MLIRError, LookupError, TypeError, ValueError):  # The attribute itself was changed.
        return True
    return _text(generated.body.operations[0]) != _text(function)
