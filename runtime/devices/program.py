"""The compiled entry points, with their weights, on any device."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import iree.runtime as rt

from qcompile.runtime.artifact.conventions import REUSABLE_COMMANDS
from qcompile.runtime.artifact.manifest import PARAMETER_SCOPE
from qcompile.runtime.devices.bindings import Buffer, BufferView, CommandBuffer, HalDevice, VmFunction, VmVariantList

ELEMENTS = {
    "float16": rt.HalElementType.FLOAT_16,
    "float32": rt.HalElementType.FLOAT_32,
    "int8": rt.HalElementType.INT_8,
    "int32": rt.HalElementType.INT_32,
    "bfloat16": rt.HalElementType.BFLOAT_16,
    "bool": rt.HalElementType.BOOL_8,
    "uint8": rt.HalElementType.INT_8,
    "int16": rt.HalElementType.INT_16,
    "int64": rt.HalElementType.INT_64,
}
"""IREE's element type for each NumPy dtype, by its name."""

VmArgument: TypeAlias = int | Buffer | BufferView | CommandBuffer


class Program:
    """A compiled module (the bytes of a .vmfb file), loaded on a device with its weights (an .irpa file)."""

    def __init__(self, device: HalDevice, vmfb: bytes, weights: Path | None = None) -> None:
        instance = rt.VmInstance()
        parameters = rt.ParameterIndex()
        if weights:
            parameters.load(str(weights))
        self._module = rt.VmModule.copy_buffer(instance, vmfb)
        provider = parameters.create_provider(scope=PARAMETER_SCOPE)
        parameters_module = rt.create_io_parameters_module(instance, provider)
        hal_module = rt.create_hal_module(instance, device)
        self._context = rt.VmContext(instance, [parameters_module, hal_module, self._module])
        self.functions: dict[str, VmFunction] = {
            name: self._module.lookup_function(name) for name in self._module.function_names
        }

    def __call__(self, name: str, arguments: Sequence[VmArgument], *results: int) -> list[BufferView]:
        """Call a function, and return its results at the given indices. A negative index counts from the end."""
        outputs = self.invoke(name, arguments)
        return [outputs.get_as_object(index % len(outputs), rt.HalBufferView) for index in results]

    def reusable_commands(self) -> CommandBuffer:
        """Begin a command buffer that can be submitted many times. Only a module that records its steps can."""
        return self.invoke(REUSABLE_COMMANDS, []).get_as_object(0, rt.HalCommandBuffer)

    def invoke(self, name: str, arguments: Sequence[VmArgument]) -> VmVariantList:
        """Call a function, and return IREE's list of all its results."""
        inputs = rt.VmVariantList(len(arguments))
        outputs = rt.VmVariantList(len(arguments))
        for argument in arguments:
            if isinstance(argument, int):
                inputs.push_int(argument)
            else:
                inputs.push_ref(argument)
        self._context.invoke(self.functions[name], inputs, outputs)
        return outputs
