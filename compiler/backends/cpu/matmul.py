"""The matmul kernel: one or more weight matrices that share an input, and what follows each.

A task takes a *block* of one output's columns for some rows. It multiplies them into scratch memory, with the loops of
`tiles.py`, and then applies the biases, the activation and the residual as it writes the result.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from qcompile.compiler.backends.common.dispatch_groups import Output
from qcompile.compiler.backends.cpu.activations import RowWriter, Writer, quantized_shape
from qcompile.compiler.backends.cpu.amx import TileUnit
from qcompile.compiler.backends.cpu.endings import Ending, declare_writers
from qcompile.compiler.backends.cpu.experts import expert_tasks
from qcompile.compiler.backends.cpu.head import BLOCK_LIMIT, Head
from qcompile.compiler.backends.cpu.isa import InstructionSet
from qcompile.compiler.backends.cpu.kernel import Buffer, CpuKernel
from qcompile.compiler.backends.cpu.norms import NormEnd
from qcompile.compiler.backends.cpu.panels import make_stage
from qcompile.compiler.backends.cpu.tasks import Task, TaskGrid
from qcompile.compiler.backends.cpu.tiles import SPARE_ROWS, PanelBlock
from qcompile.compiler.backends.cpu.vector_math import exp
from qcompile.compiler.mlir.builder import I32, Index, Value
from qcompile.compiler.mlir.functions import activate, times
from qcompile.compiler.mlir.tensors import Shape, TensorType
from qcompile.compiler.weights.activation_groups import takes_integers
from qcompile.compiler.weights.codecs import weight_codec
from qcompile.compiler.weights.layout import PANEL, ROW_PADDING, PackedMatrix, ceil_div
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


@dataclass(frozen=True)
class _Factor:
    """Neighbouring panels of one matrix, by which a task multiplies its rows if `is_wanted`."""

    is_wanted: Value
    matrix: PackedMatrix
    weights: Buffer
    first_panel: Value
    panel_count: int

    def or_else(self, other: "_Factor") -> "_Factor":
        """Return whichever is wanted of two with the same format and width."""
        return replace(
            self,
            is_wanted=self.is_wanted | other.is_wanted,
            weights=self.weights.select(self.is_wanted, other.weights),
            first_panel=self.is_wanted.select(self.first_panel, other.first_panel),
        )


@dataclass(frozen=True)
class _Block:
    """Neighbouring columns of one output, which a task computes if it `exists`."""

    result: _Result
    exists: Value
    first_column: Value
    columns: int

    def slice(self, index: Value) -> "_Block":
        """Return this block's nth panel."""
        first_column = self.first_column + index * PANEL
        exists = self.exists & (first_column < self.result.output.width)
        return _Block(self.result, exists, first_column, columns=PANEL)

    def factors(self, wanted_projection: Value, expert: Index) -> Iterator[_Factor]:
        """Yield the block's panels in the matrix of each projection."""
        for index, projection in enumerate(self.result.output.projections):
            yield _Factor(
                is_wanted=self.exists & wanted_projection.equals(index),
                matrix=projection.matrix,
                weights=self.result.operands.weights[index],
                first_panel=self.first_column // PANEL + expert * projection.matrix.panels,
                panel_count=self.columns // PANEL,
            )


class _Matmul:
    """Writes the kernel of `matmul_kernel`."""

    def __init__(
        self,
        kernel: CpuKernel,
        isa: InstructionSet,
        outputs: Sequence[Output],
        epsilon: float | None,
        ending: Ending,
        gathers: bool,
    ) -> None:
        """Declare the operands, the results and the scratch memory."""
        self._kernel = kernel
        self._code = kernel.code
        self._isa = isa
        self._block_limit = BLOCK_LIMIT if isinstance(ending, Head) else None

        matrices = [projection.matrix for output in outputs for projection in output.projections]
        inputs = matrices[0].inputs
        self._form = isa.input_form(*(matrix.format for matrix in matrices))
        group_size = self._form.group_size
        declare_rows = kernel.input_other_rows if gathers else kernel.input_rows
        if group_size:
            self._activations = declare_rows(*quantized_shape(inputs, self._form), element=I32)
        else:
            self._activations = declare_rows(inputs)
        self._sources = kernel.input(TensorType((None,), I32), counts_rows=True) if gathers else None
        self._norm = None if epsilon is None else NormEnd(kernel, inputs, group_size, epsilon)
        self._experts = kernel.input(TensorType((kernel.leading[-1],), I32)) if matrices[0].experts else None
        all_operands = [self._declare_operands(output) for output in outputs]
        writers = declare_writers(kernel, outputs, ending)
        self._results = list(map(_Result, outputs, all_operands, writers))

        self._expert_floats = None
        """A result that is too large for the CPU's cache, with few products for each number: an expert's last."""
        if self._experts and isinstance(writers[0], RowWriter) and len(writers) == 1 and not writers[0].group_size:
            self._expert_floats = writers[0].buffer

        self._widest_block = max(result.block_width for result in self._results)
        most_projections = max(len(output.projections) for output in outputs)
        self._most_rows = _PRODUCTS_PER_TASK // (most_projections * self._widest_block)
        self._products = kernel.scratch(most_projections, self._most_rows + SPARE_ROWS, self._widest_block)
        self._stage = make_stage(kernel, self._widest_block // PANEL, group_size)
        self._tile_unit = TileUnit(kernel, group_size) if isa.has_tiles and group_size else None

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
            with self._code.when(task.is_slice.equals(0)):
                self._compute(task, expert, self._blocks_of(task))
            if can_slice:
                with self._code.when(task.is_slice):
                    self._compute(task, expert, [block.slice(task.slice) for block in self._blocks_of(task)])

    @contextmanager
    def _tasks(self, blocks: int, *, can_slice: bool) -> Iterator[tuple[Task, Index]]:
        """Emit the loop over the tasks, whose parts are blocks. Yield one, and the expert of all its rows."""
        matrices = [projection.matrix for result in self._results for projection in result.output.projections]
        if self._experts:
            expert_bytes = matrices[0].bytes // matrices[0].experts
            with expert_tasks(self._kernel, self._experts, blocks, self._most_rows, expert_bytes) as task_and_expert:
                yield task_and_expert
            return
        grid = TaskGrid(
            parts=blocks,
            most_rows=self._most_rows,
            slices=self._widest_block // PANEL if can_slice else 1,
            streamed_bytes=sum(matrix.bytes for matrix in matrices),
        )
        with self._kernel.tasks(grid, limit=self._block_limit) as task:
            yield task, 0

    def _blocks_of(self, task: Task) -> list[_Block]:
        """Return what the task's part would be in each output. It exists in just one."""
        blocks = []
        index = task.part
        for result in self._results:
            exists = (index > -1) & (index < result.block_count)
            blocks.append(_Block(result, exists, first_column=index * result.block_width, columns=result.block_width))
            index -= result.block_count
        return blocks

    def _compute(self, task: Task, expert: Index, blocks: Sequence[_Block]) -> None:
        """Multiply the task's rows into `_products`, and write its block of the result.

        Matrices of one format share the loops, which are most of a kernel's code and of the time to compile it.
        """
        code = self._code
        with code.loop(0, self._products.sizes[0]) as projection:
            alike: dict[tuple[WeightFormat, int], _Factor] = {}
            for block in blocks:
                for factor in block.factors(projection, expert):
                    kind = (factor.matrix.format, factor.panel_count)
                    alike[kind] = factor.or_else(alike[kind]) if kind in alike else factor
            for factor in alike.values():
                with code.when(factor.is_wanted):
                    self._multiply(task, factor, projection)
        for block in blocks:
            with code.when(block.exists):
                self._write(task, block)

    def _multiply(self, task: Task, factor: _Factor, projection: Value) -> None:
        block = PanelBlock(
            isa=self._isa,
            matrix=factor.matrix,
            weights=factor.weights,
            first_panel=factor.first_panel,
            panel_count=factor.panel_count,
            activations=self._activations,
            form=self._form,
            sources=self._sources,
            first_row=task.first,
            row_count=task.end - task.first,
            products=self._products,
            projection=projection,
            destination=self._expert_floats,
        )
        block.multiply(self._stage, self._tile_unit)

    def _write(self, task: Task, block: _Block) -> None:
        """Apply what follows the products, and hand them to the block's writer."""
        code = self._code
        result = block.result
        output = result.output
        first_column = block.first_column
        columns = block.columns
        lanes = min(result.writer.chunk, columns)
        columns_inside: Index = columns
        if output.width % columns:  # The last block hangs over the end of the row.
            columns_inside = (code.index(output.width) - first_column).min(columns)
        with code.loop(0, task.end - task.first) as row, code.loop(0, columns_inside, step=lanes) as offset:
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
                values = times(values, output.factor) + result.operands.residual.load_chunk([result_row, column], lanes)
            result.writer.write(result_row, column, values)


def matmul_kernel(
    name: str,
    isa: InstructionSet,
    leading: Shape,
    outputs: Sequence[Output],
    epsilon: float | None = None,
    ending: Ending = None,
    gathers: bool = False,
) -> str:
    """Return a kernel that multiplies the same rows by the matrices of each output.

    Operands: the activations, in the form that `isa.input_form` gives for all the matrices together; if it
    `gathers`, the one of them to take for each row; with the `epsilon` of a norm that they have only started, their
    sums of squares; with experts, each row's expert; for each output its packed matrices, its biases and its
    residual; and the ending's.
    Results: the ending's, or else `[rows, width]` for each output, in its form.
    """
    kernel = CpuKernel(name, leading)
    _Matmul(kernel, isa, outputs, epsilon, ending, gathers).emit()
    return kernel.finish()
