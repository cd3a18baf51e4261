"""What the kernels may use on each kind of GPU, and the few ops that CUDA and Vulkan spell differently."""

from dataclasses import dataclass
from typing import ClassVar

from qcompile.compiler.mlir.builder import F16, F32, I32, INDEX, Code, Value, vector_of

_WARP = 32


@dataclass(frozen=True)
class Platform:
    has_tensor_cores: ClassVar[bool] = False
    has_subgroups: ClassVar[bool] = False
    """Subgroups of 8 to 128 threads that can shuffle, and workgroups of 256 threads with 32 KiB."""
    has_half_arithmetic: ClassVar[bool] = False
    """Arithmetic on pairs of f16."""
    matrix_size: ClassVar[int] = 0
    """The side of a cooperative matrix, if there are any."""
    subgroup_size: ClassVar[int] = 0
    """What the kernels with cooperative matrices ask the driver for."""
    folds_grids: bool = False
    """Whether a kernel may need more workgroups along an axis than a device launches. `Kernel` then renumbers them."""

    def lane(self, code: Code) -> Value:
        """This thread's number in its subgroup."""
        raise NotImplementedError

    def shuffle(self, value: Value, lane: Value) -> Value:
        """The `value` of that lane."""
        raise NotImplementedError

    def shuffle_xor(self, value: Value, mask: int) -> Value:
        """The `value` of the lane whose number differs from this one's in the bits of `mask`."""
        raise NotImplementedError

    def halves(self, word: Value) -> list[Value]:
        """The two f16 in a word, as f32."""
        raise NotImplementedError

    def pack_halves(self, low: Value, high: Value) -> Value:
        raise NotImplementedError


class Vulkan(Platform):
    """It needs no f16 type, which older GPUs lack."""

    def halves(self, word: Value) -> list[Value]:
        return word.code.value(f"spirv.GL.UnpackHalf2x16 {word} : i32 -> {F32 * 2}", F32 * 2).scalars()

    def pack_halves(self, low: Value, high: Value) -> Value:
        return low.code.value(f"spirv.GL.PackHalf2x16 {vector_of([low, high])} : {F32 * 2} -> i32", I32)


class VulkanWithSubgroups(Vulkan):
    """Its shuffles are SPIR-V's own, because `gpu.shuffle` must name the subgroup's size, which varies."""

    has_subgroups = True
    has_half_arithmetic = True

    def lane(self, code: Code) -> Value:
        return code.value("gpu.lane_id", INDEX).to(I32)

    def shuffle(self, value: Value, lane: Value) -> Value:
        return value.code.value(
            f"spirv.GroupNonUniformShuffle <Subgroup> {value}, {lane} : {value.type}, i32", value.type
        )

    def shuffle_xor(self, value: Value, mask: int) -> Value:
        operands = f"{value}, {value.code.constant(mask, I32)}"
        return value.code.value(
            f"spirv.GroupNonUniformShuffleXor <Subgroup> {operands} : {value.type}, i32", value.type
        )


class VulkanWithMatrices(VulkanWithSubgroups):
    """The shape that NVIDIA's and AMD's cards have."""

    matrix_size = 16
    subgroup_size = 32


class VulkanWithSmallMatrices(VulkanWithSubgroups):
    """The shape that lavapipe has."""

    matrix_size = 8
    subgroup_size = 8


class Cuda(Platform):
    """It leaves f16 arithmetic alone, which most Pascal cards do at a 64th of the speed."""

    has_subgroups = True

    def lane(self, code: Code) -> Value:
        return (code.value("gpu.thread_id x", INDEX) % _WARP).to(I32)

    def shuffle(self, value: Value, lane: Value) -> Value:
        return self._shuffle("idx", value, lane)

    def shuffle_xor(self, value: Value, mask: int) -> Value:
        return self._shuffle("xor", value, value.code.constant(mask, I32))

    def _shuffle(self, mode: str, value: Value, lane: Value) -> Value:
        code = value.code
        width = code.constant(_WARP, I32)
        results = code.name()
        code.emit(f"{results}:2 = gpu.shuffle {mode} {value}, {lane}, {width} : {value.type}")
        return Value(code, f"{results}#0", value.type)

    def halves(self, word: Value) -> list[Value]:
        return word.broadcast(1).bitcast(F16).to(F32).scalars()

    def pack_halves(self, low: Value, high: Value) -> Value:
        return vector_of([low, high]).to(F16).bitcast(I32).lane(0)


class CudaWithTensorCores(Cuda):
    has_tensor_cores = True
