"""Kernels that give each row a workgroup: the embedding and RMS norm."""

from qcompile.compiler.backends.gpu.common.kernel import THREADS, GpuKernel, widest_item
from qcompile.compiler.backends.gpu.common.operands import QUAD, RUN, Weights
from qcompile.compiler.backends.gpu.common.platforms import Platform
from qcompile.compiler.backends.gpu.portable.matvec import dot
from qcompile.compiler.mlir.builder import F32, I32, INDEX
from qcompile.compiler.mlir.tensors import Shape, TensorType
from qcompile.compiler.weights.layout import PANEL, PackedMatrix


def embedding_kernel(name: str, platform: Platform, leading: Shape, matrix: PackedMatrix) -> str:
    """(tokens, weights) -> rows"""
    kernel = GpuKernel(name, platform, leading)
    tokens, weights = kernel.input_rows(item=I32), Weights(kernel, matrix)
    result, row = kernel.output_rows(matrix.inputs), kernel.workgroup(0)
    token = tokens[row].to(INDEX)
    with kernel.each(weights.runs) as run:
        quad = [each.weights() for each in weights.run(token // PANEL, token % PANEL // QUAD, run)]
        for at, (weight, *others) in enumerate(zip(*quad, strict=True)):
            for place, other in enumerate(others, 1):
                weight = (token % QUAD).equals(place).select(other, weight)
            with kernel.code.when(run * RUN + at < matrix.inputs):
                result[row * matrix.inputs + run * RUN + at] = weight
    return kernel.finish(kernel.host_rows())


def rms_norm_kernel(name: str, platform: Platform, leading: Shape, width: int, epsilon: float) -> str:
    """(rows, weight) -> normalized rows"""
    kernel, item = GpuKernel(name, platform, leading), widest_item(width)
    code, items = kernel.code, width // (item.lanes or 1)
    source, weight = kernel.input_rows(width, item=item), kernel.input(TensorType((width,)), item)
    result, sums, start = kernel.output_rows(width, item=item), kernel.shared(THREADS), kernel.workgroup(0) * items
    squares = [code.constant(0.0, F32)]
    with code.loop(kernel.thread, items, THREADS, carry=squares) as at:
        numbers = source[start + at].scalars()
        squares[0] = dot(numbers, numbers, squares[0])
    sums[kernel.thread] = squares[0]
    kernel.barrier()
    total = [code.constant(0.0, F32)]
    with code.loop(0, THREADS, carry=total) as thread:
        total[0] += sums[thread]
    factor = total[0].fma(1 / width, epsilon).apply("math.rsqrt")
    with kernel.each(items) as at:
        result[start + at] = source[start + at] * factor * weight[at]
    return kernel.finish(kernel.host_rows())
