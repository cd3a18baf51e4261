"""Prints a module of either torch-mlir's bindings or IREE's."""

from typing import Any

from qcompile.runtime.artifact.manifest import FORWARD


def located_text(module: Any) -> str:
    """The model's own ops say which module and line they come from. In generated code, locations would be noise."""
    return "module {\n" + "\n".join(map(_text, module.body.operations)) + "\n}\n"


def place_of(location: Any) -> str:
    """Such as " in encoder.pool (net.py:12)", or nothing."""
    module, line = getattr(location, "name_str", ""), getattr(location, "child_loc", None)
    place = f" in {module}" if module else ""
    return f"{place} ({line.filename}:{line.start_line})" if line and hasattr(line, "filename") else place


def _text(op: Any) -> str:
    is_models = "sym_name" in op.attributes and op.attributes["sym_name"].value.startswith(FORWARD)
    return str(op.operation.get_asm(enable_debug_info=is_models, use_local_scope=True, assume_verified=True))
