"""Names for the objects of MLIR's Python bindings, IREE's or torch-mlir's, which ship no usable types."""

from typing import Any, TypeAlias

IrAttribute: TypeAlias = Any
IrBlock: TypeAlias = Any
IrContext: TypeAlias = Any
IrFunction: TypeAlias = Any
IrLocation: TypeAlias = Any
IrModule: TypeAlias = Any
IrOperation: TypeAlias = Any
IrType: TypeAlias = Any
IrValue: TypeAlias = Any
