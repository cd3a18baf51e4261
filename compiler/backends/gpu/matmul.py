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

_RESIDENT_TILE_WORKGROUPS = 3


def matvec_kernel(
    name: str, platform: Platform, leading: Shape, outputs: Sequence[Output], height: int, epsilon: float | None
) -> str:
    """Return a matmul kernel for few rows, which it takes `height` at a time. It uses subgroups where it can.

    Given an epsilon, it applies RMS norm to the rows first.

    Operands: the activations, `[rows, inputs]`; with a norm, its weight; then those of `finish_matmul`.
    Results: `[rows, width]` for each output.
    """
    inputs = first_matrix(outputs).inputs
    on_subgroups = suits_subgroups(platform, outputs)
    threads = matvec_threads(inputs) if on_subgroups else THREADS
    kernel = GpuKernel(name, platform, leading, threads)
    rows = kernel.input_rows(inputs, item=widest_item(inputs))
    norm = None
    if epsilon is not None:
        norm = Norm(weight=kernel.input(TensorType((inputs,)), rows.item), epsilon=epsilon)
    if on_subgroups:
        read = partial(activation_run, rows, inputs)
        product = SubgroupMatvec(kernel, read, height=height, norm=norm, outputs=outputs)
        return finish_matmul(kernel, product, outputs)
    return finish_matmul(kernel, Matvec(kernel, rows, height, norm), outputs)


def merging_matvec_kernel(
    name: str, platform: Platform, leading: Shape, outputs: Sequence[Output], heads: Heads, splits: int
) -> str:
    """Return a matvec on subgroups that combines the results of attention's splits as it reads them.

    Operands: the splits' results from an attend kernel, then those of `finish_matmul`.
    Results: `[rows, width]` for each output.
    """
    threads = matvec_threads(first_matrix(outputs).inputs)
    kernel = GpuKernel(name, platform, leading, threads)
    read = merged_runs(kernel, heads, splits)
    product = SubgroupMatvec(kernel, read, height=1, norm=None, outputs=outputs)
    return finish_matmul(kernel, product, outputs)


def matmul_kernel(name: str, platform: Platform, leading: Shape, outputs: Sequence[Output]) -> str:
    """Return a matmul kernel for many rows.

    Operands: the activations, `[rows, inputs]`, then those of `finish_matmul`.
    Results: `[rows, width]` for each output.
    """
    kernel = GpuKernel(name, platform, leading)
    kernel.keep_resident(_RESIDENT_TILE_WORKGROUPS)
    inputs = first_matrix(outputs).inputs
    rows = kernel.input_rows(inputs, item=widest_item(inputs))
    return finish_matmul(kernel, FloatTiles(kernel, rows), outputs)
