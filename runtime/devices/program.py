"""The compiled entry points, with their weights, on any device."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import iree.runtime as rt

from qcompile.runtime.artifact.manifest import PARAMETER_SCOPE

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


class Program:
    def __init__(self, device: Any, vmfb: bytes, weights: Path | None = None) -> None:
        instance, parameters = rt.VmInstance(), rt.ParameterIndex()
        if weights:
            parameters.load(str(weights))
        self._module = rt.VmModule.copy_buffer(instance, vmfb)
        provider = rt.create_io_parameters_module(instance, parameters.create_provider(scope=PARAMETER_SCOPE))
        self._context = rt.VmContext(instance, [provider, rt.create_hal_module(instance, device), self._module])
        self.functions = {name: self._module.lookup_function(name) for name in self._module.function_names}

    def __call__(self, name: str, views: Sequence[Any], *results: int) -> list[Any]:
        """The results at the given places, as buffer views."""
        outputs = self.invoke(name, views)
        return [outputs.get_as_object(at % len(outputs), rt.HalBufferView) for at in results]

    def invoke(self, name: str, arguments: Sequence[Any]) -> rt.VmVariantList:
        """Call a function with integers and IREE's objects."""
        inputs, outputs = rt.VmVariantList(len(arguments)), rt.VmVariantList(len(arguments))
        for argument in arguments:
            if isinstance(argument, int):
                inputs.push_int(argument)
            else:
                inputs.push_ref(argument)
        self._context.invoke(self.functions[name], inputs, outputs)
        return outputs
