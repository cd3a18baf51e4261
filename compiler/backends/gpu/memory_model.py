"""Moves the SPIR-V that IREE has generated to Vulkan's memory model, which cooperative matrices require.

IREE writes every module for the GLSL450 model, with no option to change that. So a build with cooperative matrices
stops IREE after its code generation, makes these edits, and lets it go on.
"""

import re
from collections.abc import Iterator

from iree.compiler import ir

from qcompile.compiler.mlir.bindings import IrOperation
from qcompile.compiler.mlir.contexts import new_context

_VERSION = "v1.6"
"""The version of SPIR-V that a build with cooperative matrices asks IREE for."""
_MEMORY_OPERANDS = {
    "spirv.Load": "memory_access",
    "spirv.Store": "memory_access",
    "spirv.KHR.CooperativeMatrixLoad": "memory_operand",
    "spirv.KHR.CooperativeMatrixStore": "memory_operand",
}
"""The ops that access memory, each with the attribute that says how."""
_HOLDERS_OF_SPIRV = ("hal.executable", "hal.executable.variant", "builtin.module")


def with_vulkan_memory_model(program: str) -> str:
    """Mend every SPIR-V module in the IR of IREE's phase `executable-targets`, and return that IR."""
    with new_context(ir):
        root = ir.Module.parse(program)
        for module in _spirv_modules(root.operation):
            _upgrade(module)
        return str(root.operation.get_asm(assume_verified=True))


def _children(operation: IrOperation) -> Iterator[IrOperation]:
    for region in operation.regions:
        for block in region.blocks:
            yield from (child.operation for child in block.operations)


def _spirv_modules(operation: IrOperation) -> Iterator[IrOperation]:
    for child in _children(operation):
        if child.name == "spirv.module":
            yield child
        elif child.name in _HOLDERS_OF_SPIRV:
            yield from _spirv_modules(child)


def _upgrade(module: IrOperation) -> None:
    """Raise a module's version, and give it Vulkan's memory model if it uses cooperative matrices."""
    # MLIR gives a module the lowest version that its ops need, but has written its entry point for the target's.
    requirements = str(module.attributes["vce_triple"])  # Its version, capabilities and extensions.
    requirements = re.sub(r"v1\.\d", _VERSION, requirements, count=1)
    if "CooperativeMatrixKHR" in requirements:
        requirements = requirements.replace("CooperativeMatrixKHR", "CooperativeMatrixKHR, VulkanMemoryModel")
        module.attributes["memory_model"] = ir.Attribute.parse("#spirv.memory_model<Vulkan>")
        module.walk(_share_workgroup_memory)
    module.attributes["vce_triple"] = ir.Attribute.parse(requirements)


def _share_workgroup_memory(operation: IrOperation) -> ir.WalkResult:
    """Make a barrier publish workgroup memory, or an access to that memory be ordered by barriers.

    In Vulkan's model, a barrier orders only the accesses that are not private, and must itself publish them.
    """
    if operation.name == "spirv.ControlBarrier":
        semantics = "#spirv.memory_semantics<AcquireRelease|WorkgroupMemory|MakeAvailable|MakeVisible>"
        operation.attributes["memory_semantics"] = ir.Attribute.parse(semantics)
    elif operation.name in _MEMORY_OPERANDS:
        pointer, *_ = operation.operands
        if str(pointer.type).endswith("Workgroup>"):
            access = ir.Attribute.parse("#spirv.memory_access<NonPrivatePointer>")
            operation.attributes[_MEMORY_OPERANDS[operation.name]] = access
    return ir.WalkResult.ADVANCE
