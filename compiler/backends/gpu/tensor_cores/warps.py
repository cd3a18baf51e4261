"""A kernel that is written in warps, and the card that its launch shapes are chosen for."""

from qcompile.compiler.backends.gpu.common.kernel import GpuKernel
from qcompile.compiler.backends.gpu.common.platforms import Platform
from qcompile.compiler.backends.gpu.tensor_cores.ptx import WARP
from qcompile.compiler.mlir.builder import F32, I32, Value
from qcompile.compiler.mlir.tensors import Shape

MULTIPROCESSORS = 132
"""The multiprocessors of an H100. A smaller card runs the same blocks in more waves."""
REGISTERS = 65536
"""The registers of one multiprocessor."""
MOST_SHARED_BYTES = 96 * 1024
"""The shared memory that a block may use. sm_86 and sm_89 allow 99 KiB."""
QUAD_LANES = 4
"""The lanes of a *quad*: neighbours that together hold a row or a column of an `mma` operand."""


class WarpKernel(GpuKernel):
    """A kernel whose threads know their warp, lane and quad. These and its other indices are i32."""

    def __init__(self, name: str, platform: Platform, leading: Shape, warps: int, resident_blocks: int = 1) -> None:
        """`resident_blocks` must fit on a multiprocessor together, which limits a thread's registers."""
        super().__init__(name, platform, leading, warps * WARP)
        self.keep_resident(resident_blocks)
        self.warps = warps
        self.thread_number = self.thread.to(I32)
        self.warp = self.thread_number // WARP
        self.lane = self.thread_number % WARP
        self.quad = self.lane // QUAD_LANES
        """The quad's number in its warp: `groupID` in the PTX manual, and g in our comments."""
        self.in_quad = self.lane % QUAD_LANES
        """The lane's number in its quad: `threadID_in_group` in the PTX manual, and t in our comments."""
        self.row_count = self.rows.to(I32)

    def block(self, axis: int) -> Value:
        """Return this block's index along an axis of the grid."""
        return self.workgroup(axis).to(I32)

    def integer(self, number: int) -> Value:
        """Emit an i32 constant."""
        return self.code.constant(number, I32)

    def zero(self) -> Value:
        """Emit an f32 zero."""
        return self.code.constant(0.0, F32)

    def zeros(self, count: int) -> list[Value]:
        """Return `count` accumulators that all start from one f32 zero."""
        return [self.zero()] * count
