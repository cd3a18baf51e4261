"""Prints a module of either torch-mlir's bindings or IREE's."""

from qcompile.compiler.mlir.bindings import IrLocation, IrModule, IrOperation
from qcompile.runtime.artifact.manifest import FORWARD


def located_text(module: IrModule) -> str:
    """Print a module, with the source module and line of each of the model's own ops.

    Generated code is printed without locations, which would be noise there.
    """
    body = "\n".join(_top_level_text(op) for op in module.body.operations)
    return f"module {{\n{body}\n}}\n"


def place_of(location: IrLocation) -> str:
    """Describe a location for a message, such as " in encoder.pool (net.py:12)". It may be empty."""
    module_name = getattr(location, "name_str", "")
    source_line = getattr(location, "child_loc", None)
    place = f" in {module_name}" if module_name else ""
    if source_line and hasattr(source_line, "filename"):
        place += f" ({source_line.filename}:{source_line.start_line})"
    return place


def _top_level_text(op: IrOperation) -> str:
    is_forward = "sym_name" in op.attributes and op.attributes["sym_name"].value.startswith(FORWARD)
    if not op.regions:  # In its place, printing a global would first number every value of the module.
        op = op.operation.clone(ip=False)
    return str(op.operation.get_asm(enable_debug_info=is_forward, use_local_scope=True, assume_verified=True))
