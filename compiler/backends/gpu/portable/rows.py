"""Kernels that give each row a workgroup: the embedding, RMS norm and the Hadamard rotation."""

from qcompile.compiler.backends.gpu.common.kernel import THREADS, FlatArray, GpuKernel, widest_item
from qcompile.compiler.backends.gpu.common.operands import QUAD, RUN, declare_weights
from qcompile.compiler.backends.gpu.common.platforms import Platform
from qcompile.compiler.backends.gpu.portable.matvec import Norm, dot
from qcompile.compiler.mlir.builder import F32, I32, INDEX, Value
from qcompile.compiler.mlir.tensors import Shape, TensorType
from qcompile.compiler.weights.layout import PANEL, PackedMatrix


def embedding_kernel(name: str, platform: Platform, leading: Shape, matrix: PackedMatrix) -> str:
    """Return a kernel that looks up each token's row of a matrix.

    Operands: the tokens, `[rows]`, and the packed matrix. Result: `[rows, inputs]`.
    """
    kernel = GpuKernel(name, platform, leading)
    tokens = kernel.input_rows(item=I32)
    weights = declare_weights(kernel, matrix)
    result = kernel.output_rows(matrix.inputs)
    row = kernel.workgroup(0)
    token = tokens[row].to(INDEX)
    with kernel.each(weights.runs) as run:
        # Weights are read a quad of rows at a time, so the token's own row is picked from the four.
        row_runs = weights.run(panel=token // PANEL, quad=token % PANEL // QUAD, run=run)
        quad_weights = [row_run.weights() for row_run in row_runs]
        for input in range(RUN):
            weight = quad_weights[0][input]
            for row_in_quad in range(1, QUAD):
                weight = (token % QUAD).equals(row_in_quad).select(quad_weights[row_in_quad][input], weight)
            with kernel.code.when(run * RUN + input < matrix.inputs):
                result[row * matrix.inputs + run * RUN + input] = weight
    return kernel.finish(kernel.host_rows())


def _norm_factor(kernel: GpuKernel, source: FlatArray, width: int, norm: Norm) -> Value:
    """Emit the number by which an RMS norm multiplies this workgroup's row."""
    code = kernel.code
    items_per_row = width // (source.item.lanes or 1)
    squares_by_thread = kernel.shared(THREADS)
    row_start = kernel.workgroup(0) * items_per_row

    own_squares = [code.constant(0.0, F32)]
    with code.loop(kernel.thread, items_per_row, step=THREADS, carry=own_squares) as index:
        numbers = source[row_start + index].scalars()
        own_squares[0] = dot(numbers, numbers, own_squares[0])
    squares_by_thread[kernel.thread] = own_squares[0]
    kernel.barrier()

    squares = [code.constant(0.0, F32)]
    with code.loop(0, THREADS, carry=squares) as thread:
        squares[0] += squares_by_thread[thread]
    return norm.factor(squares[0], width)


def rms_norm_kernel(name: str, platform: Platform, leading: Shape, width: int, epsilon: float) -> str:
    """Return a kernel for RMS norm.

    Operands: `[rows, width]`, and the weight, `[width]`. Result: `[rows, width]`.
    """
    kernel = GpuKernel(name, platform, leading)
    item = widest_item(width)
    items_per_row = width // (item.lanes or 1)
    source = kernel.input_rows(width, item=item)
    norm = Norm(weight=kernel.input(TensorType((width,)), item), epsilon=epsilon)
    result = kernel.output_rows(width, item=item)
    row_start = kernel.workgroup(0) * items_per_row
    factor = _norm_factor(kernel, source, width, norm)
    with kernel.each(items_per_row) as index:
        result[row_start + index] = source[row_start + index] * factor * norm.weight[index]
    return kernel.finish(kernel.host_rows())


def hadamard_kernel(
    name: str, platform: Platform, leading: Shape, width: int, block: int, epsilon: float | None
) -> str:
    """Return a kernel for `Hadamard`, in which a thread rotates a block in its registers.

    Operands: `[rows, width]`; and with the `epsilon` of an RMS norm that comes first, its weight.
    Result: `[rows, width]`.
    """
    kernel = GpuKernel(name, platform, leading)
    item = F32 * QUAD
    source = kernel.input_rows(width, item=item)
    norm = None if epsilon is None else Norm(weight=kernel.input(TensorType((width,)), item), epsilon=epsilon)
    result = kernel.output_rows(width, item=item)
    row_start = kernel.workgroup(0) * (width // QUAD)
    factor = _norm_factor(kernel, source, width, norm) if norm else kernel.code.constant(1.0, F32)
    factor *= block**-0.5

    with kernel.each(width // block) as number:
        indices = [number * (block // QUAD) + quad for quad in range(block // QUAD)]
        values: list[Value] = []
        for index in indices:
            loaded = source[row_start + index] * factor
            values += (loaded * norm.weight[index] if norm else loaded).scalars()
        for _ in range(block.bit_length() - 1):
            pairs = list(zip(values[::2], values[1::2], strict=True))
            values = [even + odd for even, odd in pairs] + [even - odd for even, odd in pairs]
        for quad, index in enumerate(indices):
            result[row_start + index] = values[quad * QUAD : (quad + 1) * QUAD]
    return kernel.finish(kernel.host_rows())
