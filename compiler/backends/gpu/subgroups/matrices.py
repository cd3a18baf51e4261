"""Vulkan's cooperative matrices: square blocks that the threads of a subgroup hold and multiply together.

Which thread holds which number is the driver's secret. So matrices come from workgroup memory, and go back to it.
That memory is an array of 16-byte items, in which indices and strides are counted.
"""

from qcompile.compiler.backends.gpu.common.kernel import FlatArray, GpuKernel
from qcompile.compiler.mlir.builder import F32, Type, Value


class Matrices:
    """Emits the ops on cooperative matrices of the platform's size."""

    def __init__(self, kernel: GpuKernel) -> None:
        self.size = kernel.platform.matrix_size
        self._code = kernel.code

    def zeros(self) -> Value:
        """Return an f32 accumulator of zeros."""
        type = self._type("f32", "COp")
        zero = self._code.constant(0.0, F32)
        return self._code.value(f"gpu.subgroup_mma_constant_matrix {zero} : {type}", type)

    def load_left(self, array: FlatArray, index: Value, stride: int) -> Value:
        """Load a left operand of f16, whose rows are `stride` apart."""
        return self._load(array, index, f"leadDimension {stride}", self._type("f16", "AOp"))

    def load_right(self, array: FlatArray, index: Value, stride: int) -> Value:
        """Load a right operand of f16, whose columns are `stride` apart."""
        return self._load(array, index, f"leadDimension {stride} transpose", self._type("f16", "BOp"))

    def multiply_add(self, left: Value, right: Value, sums: Value) -> Value:
        """Return `left @ right + sums`."""
        types = f"{left.type}, {right.type} -> {sums.type}"
        return self._code.value(f"gpu.subgroup_mma_compute {left}, {right}, {sums} : {types}", sums.type)

    def store(self, sums: Value, array: FlatArray, index: Value, stride: int) -> None:
        """Store an accumulator as f32, with rows that are `stride` apart."""
        place = f"{array.name}[{index}] leadDimension {stride}"
        self._code.emit(f"gpu.subgroup_mma_store_matrix {sums}, {place} : {sums.type}, {array.type}")

    def _load(self, array: FlatArray, index: Value, layout: str, type: Type) -> Value:
        op = f"gpu.subgroup_mma_load_matrix {array.name}[{index}] {layout} : {array.type} -> {type}"
        return self._code.value(op, type)

    def _type(self, element: str, role: str) -> Type:
        return Type(f'!gpu.mma_matrix<{self.size}x{self.size}x{element}, "{role}">')
