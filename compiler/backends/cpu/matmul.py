"""The matmul kernel: one or more weight matrices that share an input, and what follows each."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from qcompile.compiler.backends.common.dispatch_groups import Output
from qcompile.compiler.backends.cpu.activations import RowWriter, quantized_shape
from qcompile.compiler.backends.cpu.isa import InstructionSet
from qcompile.compiler.backends.cpu.kernel import Buffer, CpuKernel
from qcompile.compiler.backends.cpu.panels import activation_group_size, make_stage, takes_integers
from qcompile.compiler.backends.cpu.tasks import Task
from qcompile.compiler.backends.cpu.tiles import PanelBlock
from qcompile.compiler.backends.cpu.vector_math import exp
from qcompile.compiler.mlir.builder import I32, INDEX, Index, Value
from qcompile.compiler.mlir.functions import activate
from qcompile.compiler.mlir.tensors import Shape, TensorType
from qcompile.compiler.weights.codecs import weight_codec
from qcompile.compiler.weights.layout import PANEL, ROW_PADDING, ceil_div
from qcompile.runtime.artifact.formats import WeightFormat

TUNED_GROUP_STEP = 32
_PRODUCTS_PER_TASK = 16384
"""They lie on the stack. The more rows a task has, the less often its weights are read and unpacked."""
_ENOUGH_TASKS = 128


def is_tuned(format: WeightFormat) -> bool:
    """Whether `matmul_kernel` can multiply this format."""
    if not weight_codec(format).has_tuned_kernels:
        return False
    return not takes_integers(format) or format.group_size % TUNED_GROUP_STEP == 0


def _block(output: Output) -> int:
    """The columns of one task."""
    return max(ROW_PADDING, output.group_size)


@dataclass(frozen=True)
class _Operands:
    weights: list[Buffer]
    biases: list[Buffer | None]
    residual: Buffer | None


class _Matmul:
    def __init__(self, name: str, isa: InstructionSet, leading: Shape, outputs: Sequence[Output]) -> None:
        self.kernel = kernel = CpuKernel(name, leading)
        self.isa, code = isa, kernel.code
        matrices = [projection.matrix for output in outputs for projection in output.projections]
        self.group_size = activation_group_size(*(matrix.format for matrix in matrices))
        if self.group_size:
            self.activations = kernel.input_rows(*quantized_shape(matrices[0].inputs, self.group_size), element=I32)
        else:
            self.activations = kernel.input_rows(matrices[0].inputs)
        self.experts = kernel.input(TensorType((leading[-1],), I32)) if matrices[0].experts else None
        operands = [self._declare(output) for output in outputs]
        writers = [RowWriter(kernel, output.width, output.group_size) for output in outputs]
        widest = max(_block(output) for output in outputs)
        sides = max(len(output.projections) for output in outputs)
        most_rows = _PRODUCTS_PER_TASK // (sides * widest)
        self.products = kernel.scratch(sides, most_rows, widest)
        self.stage = make_stage(kernel, widest // PANEL, self.group_size)

        blocks = [ceil_div(output.width, _block(output)) for output in outputs]
        # Quantizing a result needs its whole group in one task.
        sliced = sum(blocks) < _ENOUGH_TASKS and not any(output.group_size for output in outputs)
        with (
            kernel.tasks(sum(blocks), most_rows, slices=widest // PANEL if sliced else 1) as whole,
            self._runs(whole) as (task, expert),
        ):
            for at, output in enumerate(outputs):
                block = task.part - sum(blocks[:at])
                parts, column = (output, operands[at], writers[at], task, expert), block * _block(output)
                with code.when((block > -1) & (block < blocks[at])):
                    with code.when(task.is_slice.equals(0)):
                        self._compute(*parts, column, _block(output))
                    if sliced:
                        column += task.slice * PANEL
                        with code.when(task.is_slice & (column < output.width)):
                            self._compute(*parts, column, PANEL)

    @contextmanager
    def _runs(self, task: Task) -> Iterator[tuple[Task, Index]]:
        """Each run of a task's rows that share their weights, and its expert."""
        if not self.experts:
            yield task, 0
            return
        code, first = self.kernel.code, [task.first]
        with code.loop(task.first + 1, task.end + 1, carry=first) as end:
            expert = self.experts.load([first[0]])
            goes_on = (end < task.end) & self.experts.load([end.min(task.end - 1)]).equals(expert)
            with code.when(goes_on.equals(0)):
                yield replace(task, first=first[0], end=end), expert.to(INDEX)
            first[0] = goes_on.select(first[0], end)

    def _declare(self, output: Output) -> _Operands:
        return _Operands(
            [self.kernel.input(projection.matrix.type) for projection in output.projections],
            [self.kernel.input_vector(output.width) if each.has_bias else None for each in output.projections],
            self.kernel.input_rows(output.width) if output.has_residual else None,
        )

    def _compute(
        self,
        output: Output,
        operands: _Operands,
        writer: RowWriter,
        task: Task,
        expert: Index,
        column: Value,
        columns: int,
    ) -> None:
        """Multiply into `products`, then apply the biases, the gate and the residual, and write the result."""
        code, top, count, chunk = self.kernel.code, task.first, task.end - task.first, min(writer.chunk, columns)
        for side, (projection, weights) in enumerate(zip(output.projections, operands.weights, strict=True)):
            panels = projection.matrix, weights, column // PANEL + expert * projection.matrix.panels, columns // PANEL
            rows = self.activations, self.group_size, top, count
            PanelBlock(self.isa, *panels, *rows, self.products, side).multiply(self.stage)
        inside = (code.index(output.width) - column).min(columns) if output.width % columns else columns
        with code.loop(0, count) as row, code.loop(0, inside, chunk) as offset:
            sides = [self.products.load([side, row, offset], chunk) for side in range(len(output.projections))]
            for side, bias in enumerate(operands.biases):
                if bias:
                    sides[side] += bias.load_chunk([column + offset], chunk)
            values = activate(output.activation, sides[0], exp) if output.activation else sides[0]
            values = values * sides[1] if sides[1:] else values
            if operands.residual:
                values += operands.residual.load_chunk([top + row, column + offset], chunk)
            writer.write(top + row, column + offset, values)


def matmul_kernel(name: str, isa: InstructionSet, leading: Shape, outputs: Sequence[Output]) -> str:
    """(activations, [each row's expert,] then for each output: its weights, its biases, its residual)
    -> one result per output

    The activations come in the form that `activation_group_size` gives for all the weights together.
    """
    return _Matmul(name, isa, leading, outputs).kernel.finish()
