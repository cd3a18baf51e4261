"""RMS norm and layer norm.

An RMS norm in front of an integer matmul is done in two halves, since its factor is the same for a whole row::

    matmul(rms_norm(x, weight)) = matmul(x * weight) / sqrt(mean(x ** 2) + epsilon)

The first half needs only one group of a row at a time, so the kernel that computes `x` can do it. The matmul does the
second. So no worker waits while another normalizes a row.
"""

from functools import reduce

from qcompile.compiler.backends.cpu.activations import FLOAT_CHUNK, RowWriter, copy_columns, each_row
from qcompile.compiler.backends.cpu.kernel import CpuKernel
from qcompile.compiler.backends.cpu.vector_math import sum_of_lanes
from qcompile.compiler.mlir.builder import F32, I32, Value
from qcompile.compiler.mlir.tensors import Shape
from qcompile.compiler.weights.activation_groups import RowForm
from qcompile.compiler.weights.layout import ceil_div

_SQUARES_PER_LOAD = 8


def _inverse_root_mean(squares: Value, width: int, epsilon: float) -> Value:
    """Return `1 / sqrt(mean square + epsilon)`, from a vector whose lanes add up to a row's sum of squares."""
    root = sum_of_lanes(squares).fma(1 / width, epsilon).apply("math.sqrt")
    return root.like(1.0) / root


class NormStart:
    """The `Writer` for the first half of an RMS norm.

    Operand: the norm's weight. Results: the rows times that, quantized; and the sums of squares, `[rows, groups]`.
    """

    needs_whole_chunks = True

    def __init__(self, kernel: CpuKernel, width: int, form: RowForm) -> None:
        self.chunk = form.group_size
        self._weight = kernel.input_vector(width)
        self._weighted = RowWriter(kernel, width, form)
        self._squares = kernel.output_rows(ceil_div(width, form.group_size))

    def write(self, row: Value, column: Value, values: Value) -> None:
        self._weighted.write(row, column, values * self._weight.load_chunk([column], self.chunk))
        self._squares.store([row, column // self.chunk], sum_of_lanes(values * values))


class NormEnd:
    """The second half of an RMS norm. Its operand is the sums of squares from `NormStart`."""

    def __init__(self, kernel: CpuKernel, width: int, group_size: int, epsilon: float) -> None:
        self._width = width
        self._epsilon = epsilon
        self._squares = kernel.input_rows(ceil_div(width, group_size))

    def factor(self, row: Value) -> Value:
        """Return the number by which a row's products must be multiplied."""
        firsts = range(0, self._squares.width, _SQUARES_PER_LOAD)
        loaded = [self._squares.load_chunk([row, first], _SQUARES_PER_LOAD) for first in firsts]
        return _inverse_root_mean(reduce(Value.__add__, loaded), self._width, self._epsilon)


def norm_start_kernel(name: str, leading: Shape, width: int, form: RowForm) -> str:
    """Return a kernel that applies `NormStart` to its first operand, `[rows, width]`."""
    kernel = CpuKernel(name, leading)
    source = kernel.input_rows(width)
    writer = NormStart(kernel, width, form)
    with each_row(kernel) as row:
        copy_columns(source, writer, row, 0, width)
    return kernel.finish()


def rms_norm_kernel(name: str, leading: Shape, width: int, epsilon: float) -> str:
    """Return a kernel for a whole RMS norm.

    Operands: `[rows, width]`, and the weight, `[width]`. Result: the rows, as floats.
    """
    kernel = CpuKernel(name, leading)
    code = kernel.code
    source = kernel.input_rows(width)
    weight = kernel.input_vector(width)
    writer = RowWriter(kernel, width)
    with each_row(kernel) as row:
        squares = [code.constant(0.0, F32 * FLOAT_CHUNK)]
        with code.loop(0, width, step=FLOAT_CHUNK, carry=squares) as column:
            values = source.load_chunk([row, column], FLOAT_CHUNK)
            squares[0] = values.fma(values, squares[0])
        factor = _inverse_root_mean(squares[0], width, epsilon)

        with code.loop(0, width, step=writer.chunk) as column:
            normalized = source.load_chunk([row, column], writer.chunk) * factor
            writer.write(row, column, normalized * weight.load_chunk([column], writer.chunk))
    return kernel.finish()


def layer_norm_kernel(name: str, leading: Shape, width: int, epsilon: float, forms: tuple[RowForm, ...]) -> str:
    """Return a kernel for layer norm.

    Operands: `[rows, width]`, then the weight and the bias, each `[width]`.
    Results: the rows, in each of these forms.
    """
    kernel = CpuKernel(name, leading)
    code = kernel.code
    source = kernel.input_rows(width)
    weight = kernel.input_vector(width)
    bias = kernel.input_vector(width)
    writers = [RowWriter(kernel, width, form) for form in forms]
    with each_row(kernel) as row:
        sums = [code.constant(0.0, F32 * FLOAT_CHUNK)]
        with code.loop(0, width, step=FLOAT_CHUNK, carry=sums) as column:
            sums[0] += source.load_chunk([row, column], FLOAT_CHUNK)
        mean = sum_of_lanes(sums[0]) * (1 / width)

        squares = [code.constant(0.0, F32 * FLOAT_CHUNK)]
        with code.loop(0, width, step=FLOAT_CHUNK, carry=squares) as column:
            centred = source.load_chunk([row, column], FLOAT_CHUNK) - mean
            if width % FLOAT_CHUNK:  # Lanes past the end of the row were zero, but are no longer.
                is_inside = code.vector(range(FLOAT_CHUNK)) + column.to(I32) < width
                centred = is_inside.select(centred, 0.0)
            squares[0] = centred.fma(centred, squares[0])
        factor = _inverse_root_mean(squares[0], width, epsilon)

        for writer in writers:
            with code.loop(0, width, step=writer.chunk) as column:
                normalized = (source.load_chunk([row, column], writer.chunk) - mean) * factor
                weights = weight.load_chunk([column], writer.chunk)
                biases = bias.load_chunk([column], writer.chunk)
                writer.write(row, column, normalized.fma(weights, biases))
    return kernel.finish()
