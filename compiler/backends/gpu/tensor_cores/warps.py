"""A kernel that is written in warps, and the card that its launch shapes are chosen for."""

from qcompile.compiler.backends.gpu.common.kernel import GpuKernel
from qcompile.compiler.backends.gpu.common.platforms import Platform
from qcompile.compiler.backends.gpu.tensor_cores.ptx import WARP
from qcompile.compiler.mlir.builder import F32, I32, Value
from qcompile.compiler.mlir.tensors import Shape

MULTIPROCESSORS = 132
"""An H100's. A smaller card runs the same blocks in more waves."""
REGISTERS = 65536
"""Of one multiprocessor."""
MOST_SHARED_BYTES = 96 * 1024
"""sm_86 and sm_89 allow a block 99 KiB."""


class WarpKernel(GpuKernel):
    """Its indices are i32. A *quad* is four neighbouring lanes, which `mma` gives one row or column of an operand."""

    def __init__(self, name: str, platform: Platform, leading: Shape, warps: int, resident_blocks: int = 1) -> None:
        """`resident_blocks` must fit on a multiprocessor together, which limits a thread's registers."""
        super().__init__(name, platform, leading, warps * WARP)
        self.keep_resident(resident_blocks)
        self.warps = warps
        self.thread_number = self.thread.to(I32)
        self.warp = self.thread_number // WARP
        self.lane = self.thread_number % WARP
        self.quad = self.lane // 4
        self.in_quad = self.lane % 4
        self.row_count = self.rows.to(I32)

    def block(self, axis: int) -> Value:
        return self.workgroup(axis).to(I32)

    def integer(self, number: int) -> Value:
        return self.code.constant(number, I32)

    def zeros(self, count: int) -> list[Value]:
        return [self.code.constant(0.0, F32)] * count
