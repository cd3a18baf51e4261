"""Moves the SPIR-V that IREE has generated to Vulkan's memory model, which cooperative matrices require.

IREE writes every module for the GLSL450 model, with no option to change that. So a build with cooperative matrices
stops IREE after its code generation, makes these edits, and lets it go on.
"""

import re
from collections.abc import Iterator
from typing import Any

from iree.compiler import ir

_VERSION = "v1.6"
_MEMORY_OPERANDS = {
    "spirv.Load": "memory_access",
    "spirv.Store": "memory_access",
    "spirv.KHR.CooperativeMatrixLoad": "memory_operand",
    "spirv.KHR.CooperativeMatrixStore": "memory_operand",
}


def with_vulkan_memory_model(program: str) -> str:
    """From and to the IR of IREE's phase `executable-targets`."""
    with ir.Context():
        root = ir.Module.parse(program)
        for module in _spirv_modules(root.operation):
            _upgrade(module)
        return str(root.operation.get_asm(assume_verified=True))


def _children(operation: Any) -> Iterator[Any]:
    return (each.operation for region in operation.regions for block in region.blocks for each in block.operations)


def _spirv_modules(operation: Any) -> Iterator[Any]:
    for child in _children(operation):
        if child.name == "spirv.module":
            yield child
        elif child.name in ("hal.executable", "hal.executable.variant", "builtin.module"):
            yield from _spirv_modules(child)


def _upgrade(module: Any) -> None:
    # MLIR gives a module the lowest version that its ops need, but has written its entry point for the target's.
    needs = re.sub(r"v1\.\d", _VERSION, str(module.attributes["vce_triple"]), count=1)
    if "CooperativeMatrixKHR" in needs:
        needs = needs.replace("CooperativeMatrixKHR", "CooperativeMatrixKHR, VulkanMemoryModel")
        module.attributes["memory_model"] = ir.Attribute.parse("#spirv.memory_model<Vulkan>")
        module.walk(_share_workgroup_memory)
    module.attributes["vce_triple"] = ir.Attribute.parse(needs)


def _share_workgroup_memory(operation: Any) -> Any:
    """In Vulkan's model, a barrier orders only the accesses that are not private, and must itself publish them."""
    if operation.name == "spirv.ControlBarrier":
        semantics = "#spirv.memory_semantics<AcquireRelease|WorkgroupMemory|MakeAvailable|MakeVisible>"
        operation.attributes["memory_semantics"] = ir.Attribute.parse(semantics)
    elif operation.name in _MEMORY_OPERANDS and str(operation.operands[0].type).endswith("Workgroup>"):
        access = ir.Attribute.parse("#spirv.memory_access<NonPrivatePointer>")
        operation.attributes[_MEMORY_OPERANDS[operation.name]] = access
    return ir.WalkResult.ADVANCE
