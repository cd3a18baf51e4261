"""All that differs between the kernels for CUDA and for Vulkan: converting f16, and tensor cores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from qcompile.compiler.mlir.builder import F16, F32, I32, Value, vector_of


@dataclass(frozen=True)
class Platform:
    has_tensor_cores: ClassVar[bool] = False

    def halves(self, word: Value) -> list[Value]:
        """The two f16 in a word, as f32."""
        raise NotImplementedError

    def pack_halves(self, low: Value, high: Value) -> Value:
        raise NotImplementedError

    def mma(self, left: Sequence[Value], right: Sequence[Value], sums: Sequence[Value]) -> list[Value]:
        """PTX's `mma.m16n8k16`: a warp adds the product of 16 x 16 and 16 x 8 f16 to 16 x 8 f32.

        With g = lane // 4 and t = lane % 4, and two neighbours along k in each word, a thread holds:

        left: (g, 2t), (g + 8, 2t), (g, 2t + 8), (g + 8, 2t + 8)
        right: (2t, g), (2t + 8, g)
        sums: (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)
        """
        raise NotImplementedError


class Vulkan(Platform):
    """It needs no f16 type, which older GPUs lack."""

    def halves(self, word: Value) -> list[Value]:
        return word.code.value(f"spirv.GL.UnpackHalf2x16 {word} : i32 -> {F32 * 2}", F32 * 2).scalars()

    def pack_halves(self, low: Value, high: Value) -> Value:
        return low.code.value(f"spirv.GL.PackHalf2x16 {vector_of([low, high])} : {F32 * 2} -> i32", I32)


class Cuda(Platform):
    def halves(self, word: Value) -> list[Value]:
        return word.broadcast(1).bitcast(F16).to(F32).scalars()

    def pack_halves(self, low: Value, high: Value) -> Value:
        return vector_of([low, high]).to(F16).bitcast(I32).lane(0)


class CudaWithTensorCores(Cuda):
    has_tensor_cores = True

    def mma(self, left: Sequence[Value], right: Sequence[Value], sums: Sequence[Value]) -> list[Value]:
        code, result = sums[0].code, "!llvm.struct<(f32, f32, f32, f32)>"
        operands = [*(word.broadcast(1).bitcast(F16) for word in (*left, *right)), *sums]
        names, types = ", ".join(map(str, operands)), ", ".join(str(each.type) for each in operands)
        found = code.define(
            f'llvm.call_intrinsic "llvm.nvvm.mma.m16n8k16.row.col.f32.f32"({names}) : ({types}) -> {result}'
        )
        return [code.value(f"llvm.extractvalue {found}[{at}] : {result}", F32) for at in range(4)]
