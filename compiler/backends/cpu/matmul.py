"""The matmul kernel: one or more weight matrices that share an input, and what follows each.

A task takes a *block* of one output's columns for some rows. It multiplies them into scratch memory, with the loops of
`tiles.py`, and then applies the biases, the activation and the residual as it writes the result.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from qcompile.compiler.backends.common.dispatch_groups import Output
from qcompile.compiler.backends.cpu.activations import RowWriter, Writer, quantized_shape
from qcompile.compiler.backends.cpu.amx import TileUnit
from qcompile.compiler.backends.cpu.cache import CacheStore
from qcompile.compiler.backends.cpu.experts import expert_tasks
from qcompile.compiler.backends.cpu.head import BLOCK_LIMIT, Head
from qcompile.compiler.backends.cpu.isa import InstructionSet
from qcompile.compiler.backends.cpu.kernel import Buffer, CpuKernel
from qcompile.compiler.backends.cpu.norms import NormEnd, NormStart
from qcompile.compiler.backends.cpu.panels import activation_group_size, make_stage, takes_integers
from qcompile.compiler.backends.cpu.tasks import Task, TaskGrid
from qcompile.compiler.backends.cpu.tiles import PanelBlock
from qcompile.compiler.backends.cpu.vector_math import exp
from qcompile.compiler.mlir.builder import I32, Index, Value
from qcompile.compiler.mlir.functions import activate
from qcompile.compiler.mlir.tensors import Shape, TensorType
from qcompile.compiler.weights.codecs import weight_codec
from qcompile.compiler.weights.layout import PANEL, ROW_PADDING, ceil_div
from qcompile.runtime.artifact.formats import WeightFormat

TUNED_GROUP_STEP = 32
"""The integer kernels need a group size that is a multiple of this."""
_PRODUCTS_PER_TASK = 16384
"""How many f32 a task keeps on the stack. The more rows it has, the less often its weights are read and unpacked."""
_WIDEST_BLOCK = 256
_ENOUGH_BLOCKS = 128
"""A kernel with fewer blocks than this can also cut them into slices of one panel, to keep more workers busy."""


def is_tuned(format: WeightFormat) -> bool:
    """Whether `matmul_kernel` can multiply this format."""
    if not weight_codec(format).has_tuned_kernels:
        return False
    return not takes_integers(format) or format.group_size % TUNED_GROUP_STEP == 0


def can_write_heads(head_size: int) -> bool:
    """Whether a matmul's blocks can hold whole heads of this size, so that it can take in a `CacheStore`."""
    return head_size.bit_count() == 1 and head_size <= _WIDEST_BLOCK


@dataclass(frozen=True)
class NextNorm:
    """Says that a matmul's only output also goes through `NormStart`, with this group size."""

    group_size: int


class _FloatsAndNormStart(NormStart):
    """The `Writer` for `NextNorm`. Its last result is the rows as they are."""

    def __init__(self, kernel: CpuKernel, width: int, group_size: int) -> None:
        super().__init__(kernel, width, group_size)
        self._floats = RowWriter(kernel, width, group_size=0)

    def write(self, row: Value, column: Value, values: Value) -> None:
        super().write(row, column, values)
        self._floats.write(row, column, values)


Ending = CacheStore | NextNorm | Head | None
"""What a matmul kernel does with its outputs. With None it just writes each."""


def _writers(kernel: CpuKernel, outputs: Sequence[Output], ending: Ending) -> list[Writer]:
    """Declare the ending's operands and the kernel's results, and return a writer for each output."""
    if isinstance(ending, CacheStore):
        return ending.writers(kernel)
    if isinstance(ending, NextNorm):
        (output,) = outputs
        return [_FloatsAndNormStart(kernel, output.width, ending.group_size)]
    return [RowWriter(kernel, output.width, output.group_size) for output in outputs]


@dataclass(frozen=True)
class _Operands:
    """The operands of one output. The lists have an item for each projection."""

    weights: list[Buffer]
    biases: list[Buffer | None]
    residual: Buffer | None


@dataclass(frozen=True)
class _Result:
    """One output, with what it reads and where it goes."""

    output: Output
    operands: _Operands
    writer: Writer

    @property
    def block_width(self) -> int:
        return max(ROW_PADDING, self.writer.chunk)

    @property
    def block_count(self) -> int:
        return ceil_div(self.output.width, self.block_width)


class _Matmul:
    """Writes the kernel of `matmul_kernel`."""

    def __init__(
        self, kernel: CpuKernel, isa: InstructionSet, outputs: Sequence[Output], epsilon: float | None, ending: Ending
    ) -> None:
        """Declare the operands, the results and the scratch memory."""
        self._kernel = kernel
        self._code = kernel.code
        self._isa = isa
        self._block_limit = BLOCK_LIMIT if isinstance(ending, Head) else None

        matrices = [projection.matrix for output in outputs for projection in output.projections]
        inputs = matrices[0].inputs
        self._group_size = activation_group_size(*(matrix.format for matrix in matrices))
        if self._group_size:
            self._activations = kernel.input_rows(*quantized_shape(inputs, self._group_size), element=I32)
        else:
            self._activations = kernel.input_rows(inputs)
        self._norm = None if epsilon is None else NormEnd(kernel, inputs, self._group_size, epsilon)
        self._experts = kernel.input(TensorType((kernel.leading[-1],), I32)) if matrices[0].experts else None
        all_operands = [self._declare_operands(output) for output in outputs]
        writers = _writers(kernel, outputs, ending)
        self._results = list(map(_Result, outputs, all_operands, writers))

        self._widest_block = max(result.block_width for result in self._results)
        most_projections = max(len(output.projections) for output in outputs)
        self._most_rows = _PRODUCTS_PER_TASK // (most_projections * self._widest_block)
        self._products = kernel.scratch(most_projections, self._most_rows + 1, self._widest_block)
        self._stage = make_stage(kernel, self._widest_block // PANEL, self._group_size)
        self._tile_unit = TileUnit(kernel, self._group_size) if isa.has_tiles and self._group_size else None

    def _declare_operands(self, output: Output) -> _Operands:
        kernel = self._kernel
        projections = output.projections
        return _Operands(
            weights=[kernel.input(projection.matrix.type) for projection in projections],
            biases=[kernel.input_vector(output.width) if projection.has_bias else None for projection in projections],
            residual=kernel.input_rows(output.width) if output.has_residual else None,
        )

    def emit(self) -> None:
        """Emit the kernel's body. Blocks are counted through all the outputs in turn."""
        blocks = sum(result.block_count for result in self._results)
        can_slice = blocks < _ENOUGH_BLOCKS and not self._experts
        can_slice &= not any(result.writer.needs_whole_chunks for result in self._results)
        with self._tasks(blocks, can_slice=can_slice) as (task, expert):
            first_block = 0
            for result in self._results:
                self._compute_block(result, task, expert, block=task.part - first_block, can_slice=can_slice)
                first_block += result.block_count

    @contextmanager
    def _tasks(self, blocks: int, *, can_slice: bool) -> Iterator[tuple[Task, Index]]:
        """Emit the loop over the tasks, whose parts are blocks. Yield one, and the expert of all its rows."""
        if self._experts:
            with expert_tasks(self._kernel, self._experts, blocks, self._most_rows) as task_and_expert:
                yield task_and_expert
            return
        matrices = [projection.matrix for result in self._results for projection in result.output.projections]
        grid = TaskGrid(
            parts=blocks,
            most_rows=self._most_rows,
            slices=self._widest_block // PANEL if can_slice else 1,
            streamed_bytes=sum(matrix.bytes for matrix in matrices),
        )
        with self._kernel.tasks(grid, limit=self._block_limit) as task:
            yield task, 0

    def _compute_block(self, result: _Result, task: Task, expert: Index, *, block: Value, can_slice: bool) -> None:
        """Compute the task's block or its slice of that, if `result` has such a block."""
        code = self._code
        block_width = result.block_width
        first_column = block * block_width
        with code.when((block > -1) & (block < result.block_count)):
            with code.when(task.is_slice.equals(0)):
                self._compute_columns(result, task, expert, first_column, columns=block_width)
            if can_slice:
                first_column += task.slice * PANEL
                with code.when(task.is_slice & (first_column < result.output.width)):
                    self._compute_columns(result, task, expert, first_column, columns=PANEL)

    def _compute_columns(self, result: _Result, task: Task, expert: Index, first_column: Value, columns: int) -> None:
        """Multiply the task's rows into `_products`, and write those columns of the result."""
        code = self._code
        output = result.output
        row_count = task.end - task.first
        for index, projection in enumerate(output.projections):
            block = PanelBlock(
                isa=self._isa,
                matrix=projection.matrix,
                weights=result.operands.weights[index],
                first_panel=first_column // PANEL + expert * projection.matrix.panels,
                panel_count=columns // PANEL,
                activations=self._activations,
                group_size=self._group_size,
                first_row=task.first,
                row_count=row_count,
                products=self._products,
                projection=index,
            )
            block.multiply(self._stage, self._tile_unit)

        lanes = min(result.writer.chunk, columns)
        columns_inside: Index = columns
        if output.width % columns:  # The last block hangs over the end of the row.
            columns_inside = (code.index(output.width) - first_column).min(columns)
        with code.loop(0, row_count) as row, code.loop(0, columns_inside, step=lanes) as offset:
            products = [self._products.load([index, row, offset], lanes) for index in range(len(output.projections))]
            result_row = task.first + row
            if self._norm:
                factor = self._norm.factor(result_row)
                products = [product * factor for product in products]
            for index, bias in enumerate(result.operands.biases):
                if bias:
                    products[index] += bias.load_chunk([first_column + offset], lanes)
            values = activate(output.activation, products[0], exp) if output.activation else products[0]
            if len(products) == 2:  # The first is a gate for the second.
                values *= products[1]
            column = first_column + offset
            if result.operands.residual:
                values += result.operands.residual.load_chunk([result_row, column], lanes)
            result.writer.write(result_row, column, values)


def matmul_kernel(
    name: str,
    isa: InstructionSet,
    leading: Shape,
    outputs: Sequence[Output],
    epsilon: float | None = None,
    ending: Ending = None,
) -> str:
    """Return a kernel that multiplies the same rows by the matrices of each output.

    Operands: the activations, in the form that `activation_group_size` gives for all the matrices together; with
    the `epsilon` of a norm that they have only started, their sums of squares; with experts, each row's expert; for
    each output its packed matrices, its biases and its residual; and the ending's.
    Results: the ending's, or else `[rows, width]` for each output, quantized if it has a group size.
    """
    kernel = CpuKernel(name, leading)
    _Matmul(kernel, isa, outputs, epsilon, ending).emit()
    return kernel.finish()
