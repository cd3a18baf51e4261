"""What the kernels may use on each kind of GPU, and the few ops that CUDA and Vulkan spell differently."""

from dataclasses import dataclass
from typing import ClassVar

from qcompile.compiler.mlir.builder import F16, F32, I32, INDEX, Code, Value, vector_of

_WARP_SIZE = 32


@dataclass(frozen=True)
class Platform:
    """One kind of GPU. Each subclass says what it has, and emits the ops below."""

    has_tensor_cores: ClassVar[bool] = False
    has_subgroups: ClassVar[bool] = False
    """Whether it has subgroups of 8 to 128 threads that can shuffle, and workgroups of 256 threads with 32 KiB."""
    has_half_arithmetic: ClassVar[bool] = False
    """Whether kernels use arithmetic on pairs of f16."""
    matrix_size: ClassVar[int] = 0
    """The side of a cooperative matrix, if there are any."""
    subgroup_size: ClassVar[int] = 0
    """The subgroup size that the kernels with cooperative matrices ask the driver for."""
    folds_grids: bool = False
    """Whether a grid may be longer along an axis than a device launches. `GpuKernel` then renumbers its workgroups."""

    def lane(self, code: Code) -> Value:
        """Return this thread's index in its subgroup, as an i32."""
        raise NotImplementedError

    def shuffle(self, value: Value, lane: Value) -> Value:
        """Return the `value` of that lane."""
        raise NotImplementedError

    def shuffle_xor(self, value: Value, mask: int) -> Value:
        """Return the `value` of the lane whose index differs from this one's in the bits of `mask`."""
        raise NotImplementedError

    def halves(self, word: Value) -> list[Value]:
        """Return the two f16 in a word, as f32."""
        raise NotImplementedError

    def pack_halves(self, low: Value, high: Value) -> Value:
        """Round two f32 to f16, and return the word that holds both."""
        raise NotImplementedError


class Vulkan(Platform):
    """Any Vulkan device. Its kernels need no f16 type, which older GPUs lack."""

    def halves(self, word: Value) -> list[Value]:
        return word.code.value(f"spirv.GL.UnpackHalf2x16 {word} : i32 -> {F32 * 2}", F32 * 2).scalars()

    def pack_halves(self, low: Value, high: Value) -> Value:
        return low.code.value(f"spirv.GL.PackHalf2x16 {vector_of([low, high])} : {F32 * 2} -> i32", I32)


class VulkanWithSubgroups(Vulkan):
    """A Vulkan device with subgroups and f16.

    Its shuffles are SPIR-V's own, because `gpu.shuffle` must name the subgroup's size, which varies.
    """

    has_subgroups = True
    has_half_arithmetic = True

    def lane(self, code: Code) -> Value:
        return code.value("gpu.lane_id", INDEX).to(I32)

    def shuffle(self, value: Value, lane: Value) -> Value:
        return self._shuffle("GroupNonUniformShuffle", value, lane)

    def shuffle_xor(self, value: Value, mask: int) -> Value:
        return self._shuffle("GroupNonUniformShuffleXor", value, value.code.constant(mask, I32))

    def _shuffle(self, op: str, value: Value, lane: Value) -> Value:
        return value.code.value(f"spirv.{op} <Subgroup> {value}, {lane} : {value.type}, i32", value.type)


class VulkanWithMatrices(VulkanWithSubgroups):
    """A Vulkan device with cooperative matrices of the shape that NVIDIA's and AMD's cards have."""

    matrix_size = 16
    subgroup_size = 32


class VulkanWithSmallMatrices(VulkanWithSubgroups):
    """A Vulkan device with cooperative matrices of the shape that lavapipe has."""

    matrix_size = 8
    subgroup_size = 8


class Cuda(Platform):
    """Any CUDA device. Its kernels avoid f16 arithmetic, which most Pascal cards do at a 64th of the speed."""

    has_subgroups = True

    def lane(self, code: Code) -> Value:
        return (code.value("gpu.thread_id x", INDEX) % _WARP_SIZE).to(I32)

    def shuffle(self, value: Value, lane: Value) -> Value:
        return self._shuffle("idx", value, lane)

    def shuffle_xor(self, value: Value, mask: int) -> Value:
        return self._shuffle("xor", value, value.code.constant(mask, I32))

    def _shuffle(self, mode: str, value: Value, lane: Value) -> Value:
        code = value.code
        width = code.constant(_WARP_SIZE, I32)
        results = code.name()
        code.emit(f"{results}:2 = gpu.shuffle {mode} {value}, {lane}, {width} : {value.type}")
        return Value(code, f"{results}#0", value.type)

    def halves(self, word: Value) -> list[Value]:
        return word.broadcast(1).bitcast(F16).to(F32).scalars()

    def pack_halves(self, low: Value, high: Value) -> Value:
        return vector_of([low, high]).to(F16).bitcast(I32).lane(0)


class CudaWithTensorCores(Cuda):
    """A CUDA device that runs the kernels in `tensor_cores/`."""

    has_tensor_cores = True
