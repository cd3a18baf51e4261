"""The matmul for one row, which waits on memory: what counts is how many loads are in flight.

A block has a few panels, and its warps share out the inputs. A warp starts the loads for its whole share of a panel
before it uses any, and replaces each step that it has used with one of the next panel. It converts its own inputs
to 16 bits meanwhile, so the kernel needs no other before it, and has one barrier.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from qcompile.compiler.backends.common.dispatch_groups import Output
from qcompile.compiler.backends.gpu.common.kernel import widest_item
from qcompile.compiler.backends.gpu.common.operands import RUN
from qcompile.compiler.backends.gpu.common.platforms import Platform
from qcompile.compiler.backends.gpu.common.products import first_matrix
from qcompile.compiler.backends.gpu.portable.matvec import dot
from qcompile.compiler.backends.gpu.tensor_cores import activations, ptx
from qcompile.compiler.backends.gpu.tensor_cores.activations import (
    CHUNKS_IN_STEP,
    RUN_ITEM,
    RUNS_IN_CHUNK,
    RUNS_IN_STEP,
    STEP,
)
from qcompile.compiler.backends.gpu.tensor_cores.results import MatmulResult, block_results, count_blocks
from qcompile.compiler.backends.gpu.tensor_cores.warps import MULTIPROCESSORS, REGISTERS, WarpKernel
from qcompile.compiler.backends.gpu.tensor_cores.weights import (
    Loader,
    PanelReader,
    Registers,
    operand_element,
    step_registers,
)
from qcompile.compiler.mlir.builder import F32, I32, Value
from qcompile.compiler.mlir.tensors import Shape, TensorType
from qcompile.compiler.weights.layout import PANEL, ceil_div

MOST_INPUTS = 32768
"""The longest row that this kernel takes. It must fit in shared memory, and a warp's share of it in registers."""

_MOST_WARPS = 16
_LEAST_STEPS_PER_WARP = 4
_MOST_PANELS = 8
_MOST_RESIDENT_BLOCKS = 8

# A lane's registers: those for weights in flight, and an estimate of the others. "int4" is a single matrix in groups
# of 64 or more, which needs the fewest for unpacking.
_LOADING_REGISTERS = 48
_OTHER_REGISTERS = 56
_LOADING_REGISTERS_OF_INT4 = 72
_OTHER_REGISTERS_OF_INT4 = 40
_REGISTERS_PER_INPUT = 3
_REGISTER_GRANULE = 8
"""A thread gets its registers in multiples of this."""

_SUMS_PER_PROJECTION = 2
"""A lane sums two neighbouring outputs of a panel."""


@dataclass(frozen=True)
class MatvecShape:
    """How a block of the one-row matmul shares out its work."""

    warps: int
    steps_in_flight: int
    """The steps of each projection that a warp loads at a time."""
    passes: int
    """How many times a warp does so, to cover its share of a panel."""
    panels: int
    """The panels of each projection that a block takes."""
    resident_blocks: int
    """How many blocks share a multiprocessor."""

    @property
    def steps_per_warp(self) -> int:
        return self.steps_in_flight * self.passes


def matvec_shape(outputs: Sequence[Output]) -> MatvecShape:
    """Choose as many loads in flight as registers allow, and enough panels in a block that all blocks run at once."""
    is_int4 = all(_is_plain_int4(output) for output in outputs)
    loading_registers = _LOADING_REGISTERS_OF_INT4 if is_int4 else _LOADING_REGISTERS
    other_registers = _OTHER_REGISTERS_OF_INT4 if is_int4 else _OTHER_REGISTERS

    steps = PanelReader(first_matrix(outputs)).steps
    warps = min(_MOST_WARPS, ceil_div(steps, _LEAST_STEPS_PER_WARP))
    steps_per_warp = ceil_div(steps, warps)
    passes = ceil_div(steps_per_warp, loading_registers // step_registers(outputs))
    steps_in_flight = ceil_div(steps_per_warp, passes)
    if steps_in_flight * passes > steps:  # No warp may have more than the row.
        steps_in_flight = 1
        passes = steps_per_warp

    inputs_per_lane = ceil_div(steps_per_warp * RUNS_IN_STEP, ptx.WARP) * RUN
    registers = steps_in_flight * step_registers(outputs) + max(other_registers, _REGISTERS_PER_INPUT * inputs_per_lane)
    block_registers = warps * ptx.WARP * ceil_div(registers, _REGISTER_GRANULE) * _REGISTER_GRANULE
    resident_blocks = max(1, min(REGISTERS // block_registers, _MOST_RESIDENT_BLOCKS))

    panels = ceil_div(count_blocks(outputs, panels_per_block=1), MULTIPROCESSORS * resident_blocks)
    panels = min(panels, _MOST_PANELS, warps * ptx.WARP // PANEL)  # Each output needs a thread to write it.
    return MatvecShape(
        warps=warps, steps_in_flight=steps_in_flight, passes=passes, panels=panels, resident_blocks=resident_blocks
    )


def _is_plain_int4(output: Output) -> bool:
    reader = PanelReader(output.projections[0].matrix)
    return len(output.projections) == 1 and reader.has_nibble_integers and reader.groups_in_step == 1


def matvec_kernel(
    name: str, platform: Platform, leading: Shape, outputs: Sequence[Output], epsilon: float | None, shape: MatvecShape
) -> str:
    """Generate the matmul for one row. Given an epsilon, it applies RMS norm first. Each row reads the weights anew.

    Operands: rows `[rows, inputs]`; with an epsilon, the norm's weight `[inputs]`; with experts, each row's expert;
    then for each output its weights, biases and residual.
    Results: `[rows, width]` for each output.
    """
    kernel = WarpKernel(name, platform, leading, warps=shape.warps, resident_blocks=shape.resident_blocks)
    matvec = _Matvec(kernel, outputs, epsilon, shape)
    for result in block_results(kernel, outputs, shape.panels, kernel.block(0)):
        matvec.compute(result)
    return kernel.finish(count_blocks(outputs, shape.panels), kernel.host_rows())


@dataclass(frozen=True)
class _InputRun:
    """A run of the row in f32, and the norm's weight for it, which is empty without a norm."""

    numbers: list[Value]
    norm_weight: list[Value]


class _Matvec:
    """Emits the body of `matvec_kernel`. A *turn* of its loop is one pass over one panel."""

    def __init__(
        self, kernel: WarpKernel, outputs: Sequence[Output], epsilon: float | None, shape: MatvecShape
    ) -> None:
        matrix = first_matrix(outputs)
        self._kernel = kernel
        self._shape = shape
        self._epsilon = epsilon
        self._width = matrix.inputs
        self._element = operand_element(matrix)
        self._turns = shape.panels * shape.passes
        self._runs_per_warp = shape.steps_per_warp * RUNS_IN_STEP
        self._block_columns = shape.panels * PANEL
        self._row = kernel.block(1)
        # The last warps move back so as to end with the row, and take zeros for the inputs that others have.
        self._first_own_step = kernel.warp * shape.steps_per_warp
        self._first_step = self._first_own_step.min(ceil_div(matrix.inputs, STEP) - shape.steps_per_warp)

        item = widest_item(self._width)
        self._source = kernel.input_rows(self._width, item=item)
        self._norm_weight = None if epsilon is None else kernel.input(TensorType((self._width,)), item)
        self._expert: Value | None = None
        if matrix.experts:
            row_experts = kernel.input(TensorType(kernel.leading[-1:], I32))
            self._expert = row_experts[self._row]

        projections = max(len(output.projections) for output in outputs)
        self._inputs = kernel.shared(shape.warps * self._runs_per_warp, RUN_ITEM)
        self._sums = kernel.shared(projections * shape.warps * self._block_columns)
        self._residual = kernel.shared(self._block_columns)
        self._scales_and_squares = kernel.shared(shape.warps, F32 * 2)

    def compute(self, result: MatmulResult) -> None:
        """Emit all of a block's work on one result."""
        kernel = self._kernel
        first_column = result.block * self._block_columns
        is_writing = kernel.thread_number < self._block_columns

        # Start every load before waiting for any. The inputs go first, as they are needed first.
        inputs = [self._read_input_run(run) for run in self._own_runs()]
        residual_column = first_column + kernel.thread_number.min(self._block_columns - 1)
        residual = result.read_residual(self._row, residual_column, count=1)
        first_turn = kernel.integer(0)
        weights: Registers = []
        for step in range(self._shape.steps_in_flight):
            weights += self._load_step(Loader(kernel), result, first_turn, step)
        ptx.sync_warp(kernel.code)
        if residual:  # It waits in shared memory, where it takes no register.
            address = ptx.address_of(self._residual) + kernel.thread_number * ptx.WORD_BYTES
            ptx.store(address, residual, is_writing)
        self._pack_inputs(inputs)

        projections = len(result.weights)
        state = weights + kernel.zeros(_SUMS_PER_PROJECTION * projections)
        with kernel.code.loop(0, self._turns, carry=state, unroll=1) as turn:
            state[:] = self._take_turn(result, turn.to(I32), weights=state[: len(weights)], sums=state[len(weights) :])
        column = first_column + kernel.thread_number
        biases = result.read_biases(column, count=1)
        kernel.barrier()

        with kernel.code.when(is_writing):
            if residual:
                residual = [self._residual[kernel.thread_number]]
            products = [[self._add_warps(projection)] for projection in range(projections)]
            result.write(self._row, column, is_writing, products, biases, residual)

    def _own_runs(self) -> list[Value]:
        """Return the runs that this lane converts, counted from the start of its warp's share."""
        return [self._kernel.lane + first for first in range(0, self._runs_per_warp, ptx.WARP)]

    def _read_input_run(self, run_in_share: Value) -> _InputRun:
        """Load a run of the warp's share. It is all zeros if it belongs to another warp."""
        run_in_row = self._first_step * RUNS_IN_STEP + run_in_share
        is_own = (run_in_share < self._runs_per_warp) & (self._first_own_step * RUNS_IN_STEP <= run_in_row)
        run = is_own.select(run_in_row, self._width)  # Past the end, it reads zeros.
        numbers = activations.read_run(self._source, self._width, self._row, run)
        first_row = self._kernel.integer(0)
        norm_weight = activations.read_run(self._norm_weight, self._width, first_row, run) if self._norm_weight else []
        return _InputRun(numbers=numbers, norm_weight=norm_weight)

    def _pack_inputs(self, inputs: list[_InputRun]) -> None:
        """Put the warp's inputs in shared memory. Their scale and the norm's own factor are applied at the end."""
        kernel = self._kernel
        largest = squares = kernel.zero()
        weighted_runs = []
        for input_run in inputs:
            numbers = input_run.numbers
            if input_run.norm_weight:
                squares = dot(numbers, numbers, squares)
                numbers = [number * factor for number, factor in zip(numbers, input_run.norm_weight, strict=True)]
            largest = activations.running_max_magnitude(numbers, largest)
            weighted_runs.append(numbers)
        largest = ptx.warp_extreme("max", largest.bitcast(I32)).bitcast(F32)  # Magnitudes have the order of their bits.
        scale, inverse_scale = activations.f16_scale(largest)

        for numbers, run in zip(weighted_runs, self._own_runs(), strict=True):
            words = activations.pack_run([number * inverse_scale for number in numbers], self._element)
            with kernel.code.when(run < self._runs_per_warp):
                self._inputs[self._first_own_step * RUNS_IN_STEP + run] = words
        if self._norm_weight:
            squares = ptx.warp_reduce("addf", squares)
        with kernel.code.when(kernel.lane.equals(0)):
            self._scales_and_squares[kernel.warp] = [scale, squares]
        ptx.sync_warp(kernel.code)

    def _pass_start(self, turn: Value) -> Value:
        """Return a turn's first step, counted from the start of the warp's share."""
        return turn % self._shape.passes * self._shape.steps_in_flight

    def _load_step(self, loader: Loader, result: MatmulResult, turn: Value, step: int) -> Registers:
        """Start the loads for one of a turn's steps, in every projection."""
        panel = (result.block * self._shape.panels + turn // self._shape.passes).min(result.panels - 1)
        addresses = result.panel_addresses(panel, self._expert)
        first_step = self._first_step + self._pass_start(turn)
        registers = []
        for reader, address in zip(result.readers, addresses, strict=True):
            registers += reader.load_later(loader, address, first_step, step)
        return registers

    def _take_turn(self, result: MatmulResult, turn: Value, weights: Registers, sums: list[Value]) -> Registers:
        """Multiply a turn's weights, and load the next turn's into their registers. Return those, and then the sums.

        It also leaves the sums in shared memory, where those of a panel's last pass remain.
        """
        kernel = self._kernel
        # A panel's first pass starts from zero.
        sums = [self._pass_start(turn).equals(0).select(total.like(0.0), total) for total in sums]
        totals = [sums[first : first + _SUMS_PER_PROJECTION] for first in range(0, len(sums), _SUMS_PER_PROJECTION)]

        next_weights = []
        start = 0
        for step in range(self._shape.steps_in_flight):
            first_run = (self._first_own_step + self._pass_start(turn) + step) * RUNS_IN_STEP + kernel.in_quad
            chunks = [self._inputs[first_run + chunk * RUNS_IN_CHUNK].scalars() for chunk in range(CHUNKS_IN_STEP)]
            used = []
            for projection, reader in enumerate(result.readers):
                loaded = weights[start : start + reader.registers]
                totals[projection] = self._add_step(reader, loaded, chunks, totals[projection])
                used += loaded
                start += reader.registers
            loader = Loader(kernel, used=iter(used), condition=turn < self._turns - 1)
            next_weights += self._load_step(loader, result, turn + 1, step)
            ptx.sync_warp(kernel.code)

        next_sums = []
        for projection, lane_totals in enumerate(totals):
            panel_start = self._sums_start(projection, kernel.warp) + turn // self._shape.passes * PANEL
            index = panel_start + kernel.quad * _SUMS_PER_PROJECTION
            ptx.store(ptx.address_of(self._sums) + index * ptx.WORD_BYTES, lane_totals, kernel.in_quad.equals(0))
            next_sums += lane_totals
        return next_weights + next_sums

    def _add_step(
        self, reader: PanelReader, loaded: Registers, chunks: list[list[Value]], totals: list[Value]
    ) -> list[Value]:
        """Add one step's products to a lane's two totals.

        Every column of the right operand is the same row. Scales apply to the f32 sums, so weights stay exact.
        """
        chunks_by_group = [[0, 1]] if reader.groups_in_step == 1 else [[0], [1]]
        for group in chunks_by_group:
            sums = self._kernel.zeros(ptx.MMA_SUMS)
            for chunk in group:
                first, second = reader.operands(self._kernel, loaded, chunk, scaled=False)
                sums = ptx.mma(first, chunks[chunk][:2], sums, self._element)
                sums = ptx.mma(second, chunks[chunk][2:], sums, self._element)
            scales = reader.scales(loaded, group[0]) or [sums[0].like(1.0)] * _SUMS_PER_PROJECTION
            products = sums[::2]  # The other two are of the next column, and so the same.
            totals = [product.fma(scale, total) for product, scale, total in zip(products, scales, totals, strict=True)]
        return totals

    def _sums_start(self, projection: int, warp: Value) -> Value:
        """Return where a warp's sums for a projection start in shared memory."""
        return (warp + projection * self._shape.warps) * self._block_columns

    def _add_warps(self, projection: int) -> Value:
        """Return the product for this thread's column: every warp's sum, times the scale of that warp's inputs."""
        kernel = self._kernel
        total = squares = kernel.zero()
        for warp in range(self._shape.warps):
            scale, warp_squares = self._scales_and_squares[warp].scalars()
            warp_sum = self._sums[self._sums_start(projection, kernel.integer(warp)) + kernel.thread_number]
            total = warp_sum.fma(scale, total)
            squares += warp_squares
        if self._epsilon is None:
            return total
        return total * activations.norm_factor(squares, self._width, self._epsilon)
