"""The matmul kernels that take activations in f32: one or more weight matrices that share an input."""

from collections.abc import Sequence
from functools import partial

from qcompile.compiler.backends.common.dispatch_groups import Heads, Output
from qcompile.compiler.backends.gpu.common.kernel import THREADS, GpuKernel, widest_item
from qcompile.compiler.backends.gpu.common.operands import activation_run
from qcompile.compiler.backends.gpu.common.platforms import Platform
from qcompile.compiler.backends.gpu.common.products import finish_matmul, first_matrix
from qcompile.compiler.backends.gpu.portable.matvec import Matvec, Norm
from qcompile.compiler.backends.gpu.portable.tiles import FloatTiles
from qcompile.compiler.backends.gpu.subgroups.attention import merged_runs
from qcompile.compiler.backends.gpu.subgroups.matvec import SubgroupMatvec, matvec_threads, suits_subgroups
from qcompile.compiler.mlir.tensors import Shape, TensorType


def matvec_kernel(
    name: str, platform: Platform, leading: Shape, outputs: Sequence[Output], height: int, epsilon: float | None
) -> str:
    """(activations, [norm's weight,] then the operands of `finish_matmul`) -> a result per output

    For few rows, `height` at a time. Given an epsilon, it applies RMS norm to them first.
    """
    inputs = first_matrix(outputs).inputs
    on_subgroups = suits_subgroups(platform, outputs)
    kernel = GpuKernel(name, platform, leading, matvec_threads(inputs) if on_subgroups else THREADS)
    rows = kernel.input_rows(inputs, item=widest_item(inputs))
    norm = None if epsilon is None else Norm(kernel.input(TensorType((inputs,)), rows.item), epsilon)
    if on_subgroups:
        read = partial(activation_run, rows, inputs)
        return finish_matmul(kernel, SubgroupMatvec(kernel, read, height, norm, outputs), outputs)
    return finish_matmul(kernel, Matvec(kernel, rows, height, norm), outputs)


def merging_matvec_kernel(
    name: str, platform: Platform, leading: Shape, outputs: Sequence[Output], heads: Heads, splits: int
) -> str:
    """A matvec on subgroups that takes the results of attention's splits, and combines them as it reads."""
    kernel = GpuKernel(name, platform, leading, matvec_threads(first_matrix(outputs).inputs))
    read = merged_runs(kernel, heads, splits)
    return finish_matmul(kernel, SubgroupMatvec(kernel, read, 1, None, outputs), outputs)


def matmul_kernel(name: str, platform: Platform, leading: Shape, outputs: Sequence[Output]) -> str:
    """The same as `matvec_kernel` for many rows, without a norm."""
    kernel = GpuKernel(name, platform, leading)
    kernel.keep_resident(3)
    inputs = first_matrix(outputs).inputs
    return finish_matmul(kernel, FloatTiles(kernel, kernel.input_rows(inputs, item=widest_item(inputs))), outputs)
