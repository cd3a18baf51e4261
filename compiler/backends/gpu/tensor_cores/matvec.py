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
from qcompile.compiler.backends.gpu.portable.matvec import dot
from qcompile.compiler.backends.gpu.tensor_cores import activations, ptx
from qcompile.compiler.backends.gpu.tensor_cores.activations import RUN_ITEM, STEP
from qcompile.compiler.backends.gpu.tensor_cores.results import MatmulResult, block_results, count_blocks
from qcompile.compiler.backends.gpu.tensor_cores.warps import MULTIPROCESSORS, REGISTERS, WarpKernel
from qcompile.compiler.backends.gpu.tensor_cores.weights import Loader, PanelReader, Registers, operand_element
from qcompile.compiler.mlir.builder import F32, I32, Value
from qcompile.compiler.mlir.tensors import Shape, TensorType
from qcompile.compiler.weights.layout import PANEL, ceil_div

MOST_INPUTS = 32768
"""A row must fit in shared memory, and a warp's share of it in registers."""

_MOST_WARPS = 16
_LEAST_STEPS_PER_WARP = 4
_OTHER_REGISTERS = 40
_MOST_PANELS = 8
_MOST_RESIDENT_BLOCKS = 8
_LOADING_REGISTERS = 48
_LOADING_REGISTERS_OF_INT4 = 72
"""Of one matrix, in groups of 64 or more: it needs the fewest for unpacking."""
_RUNS_IN_STEP = STEP // RUN


@dataclass(frozen=True)
class MatvecShape:
    warps: int
    steps_in_flight: int
    """Of each projection, in each warp."""
    passes: int
    """How many times that a warp's share of a panel is."""
    panels: int
    """Of each projection, in a block."""
    resident_blocks: int

    @property
    def steps_per_warp(self) -> int:
        return self.steps_in_flight * self.passes


def matvec_shape(outputs: Sequence[Output]) -> MatvecShape:
    """As many loads in flight as registers allow, and panels enough in a block that all blocks run at once."""
    readers = [[PanelReader(each.matrix) for each in output.projections] for output in outputs]
    steps = readers[0][0].steps
    step_registers = max(sum(reader.registers for reader in own) for own in readers)
    warps = min(_MOST_WARPS, ceil_div(steps, _LEAST_STEPS_PER_WARP))
    share = ceil_div(steps, warps)
    is_int4 = all(len(own) == 1 and own[0].has_nibble_integers and own[0].groups_in_step == 1 for own in readers)
    passes = ceil_div(share, (_LOADING_REGISTERS_OF_INT4 if is_int4 else _LOADING_REGISTERS) // step_registers)
    in_flight = ceil_div(share, passes)
    if in_flight * passes > steps:  # No warp may have more than the row.
        in_flight, passes = 1, share

    input_registers = ceil_div(share * _RUNS_IN_STEP, ptx.WARP) * RUN
    registers = in_flight * step_registers + max(_OTHER_REGISTERS + (0 if is_int4 else 16), 3 * input_registers)
    resident_blocks = REGISTERS // (warps * ptx.WARP * (registers + -registers % 8))
    resident_blocks = max(1, min(resident_blocks, _MOST_RESIDENT_BLOCKS))
    panels = ceil_div(count_blocks(outputs, 1), MULTIPROCESSORS * resident_blocks)
    panels = min(panels, _MOST_PANELS, warps * ptx.WARP // PANEL)
    return MatvecShape(warps, in_flight, passes, panels, resident_blocks)


def matvec_kernel(
    name: str, platform: Platform, leading: Shape, outputs: Sequence[Output], epsilon: float | None, shape: MatvecShape
) -> str:
    """(rows, [norm's weight,] [each row's expert,] then for each output: its weights, biases and residual)
    -> a result per output

    Given an epsilon, it applies RMS norm first. Each row reads the weights anew.
    """
    kernel = WarpKernel(name, platform, leading, shape.warps, shape.resident_blocks)
    matvec = _Matvec(kernel, outputs, epsilon, shape)
    for result in block_results(kernel, outputs, shape.panels, kernel.block(0)):
        matvec.compute(result)
    return kernel.finish(count_blocks(outputs, shape.panels), kernel.host_rows())


class _Matvec:
    """A *turn* is one pass over one panel."""

    def __init__(
        self, kernel: WarpKernel, outputs: Sequence[Output], epsilon: float | None, shape: MatvecShape
    ) -> None:
        matrix = outputs[0].projections[0].matrix
        self._kernel = kernel
        self._shape = shape
        self._epsilon = epsilon
        self._width = matrix.inputs
        self._element = operand_element(matrix)
        self._row = kernel.block(1)
        # The last warps move back so as to end with the row, and take zeros for the inputs that others have.
        self._first_own_step = kernel.warp * shape.steps_per_warp
        self._first_step = self._first_own_step.min(ceil_div(matrix.inputs, STEP) - shape.steps_per_warp)
        self._turns = shape.panels * shape.passes

        item = widest_item(self._width)
        self._source = kernel.input_rows(self._width, item=item)
        self._norm_weight = None if epsilon is None else kernel.input(TensorType((self._width,)), item)
        self._expert = kernel.input(TensorType(kernel.leading[-1:], I32))[self._row] if matrix.experts else None

        projections = max(len(output.projections) for output in outputs)
        self._inputs = kernel.shared(shape.warps * shape.steps_per_warp * _RUNS_IN_STEP, RUN_ITEM)
        self._sums = kernel.shared(projections * shape.warps * shape.panels * PANEL)
        self._residual = kernel.shared(shape.panels * PANEL)
        self._scales_and_squares = kernel.shared(shape.warps, F32 * 2)

    def compute(self, result: MatmulResult) -> None:
        kernel, shape = self._kernel, self._shape
        first_column = result.block * (shape.panels * PANEL)
        is_writing = kernel.thread_number < shape.panels * PANEL
        inputs = self._read_inputs()
        residual = result.read_residual(self._row, first_column + kernel.thread_number.min(shape.panels * PANEL - 1), 1)
        first_turn = kernel.integer(0)
        loads = [
            word for at in range(shape.steps_in_flight) for word in self._load(Loader(kernel), result, first_turn, at)
        ]
        ptx.sync_warp(kernel.code)
        if residual:  # It waits in shared memory, where it takes no register.
            ptx.store(ptx.address_of(self._residual) + kernel.thread_number * 4, residual, is_writing)
        self._stage(inputs)

        state = loads + kernel.zeros(2 * len(result.weights))
        with kernel.code.loop(0, self._turns, carry=state, unroll=1) as turn:
            state[:] = self._multiply(result, turn.to(I32), state)
        column = first_column + kernel.thread_number
        biases = result.read_biases(column, 1)
        kernel.barrier()

        with kernel.code.when(is_writing):
            residual = [self._residual[kernel.thread_number]] if residual else []
            products = [[self._add_warps(projection)] for projection in range(len(result.weights))]
            result.write(self._row, column, is_writing, products, biases, residual)

    def _own_runs(self) -> list[Value]:
        """The runs that this lane converts, counted from the start of its warp's share."""
        return [self._kernel.lane + first for first in range(0, self._shape.steps_per_warp * _RUNS_IN_STEP, ptx.WARP)]

    def _read_inputs(self) -> list[tuple[list[Value], list[Value]]]:
        """Each own run's inputs, and its part of the norm's weight. These loads go first, as they are needed first."""
        found = []
        for run in self._own_runs():
            in_row = self._first_step * _RUNS_IN_STEP + run
            is_own = (run < self._shape.steps_per_warp * _RUNS_IN_STEP) & (
                self._first_own_step * _RUNS_IN_STEP <= in_row
            )
            run = is_own.select(in_row, self._width)  # Past the end, it reads zeros.
            numbers = activations.read_run(self._source, self._width, self._row, run)
            weight, first_row = self._norm_weight, self._kernel.integer(0)
            found.append((numbers, activations.read_run(weight, self._width, first_row, run) if weight else []))
        return found

    def _stage(self, inputs: list[tuple[list[Value], list[Value]]]) -> None:
        """Put the warp's inputs in shared memory. Their scale and the norm's own factor are applied at the end."""
        kernel = self._kernel
        largest, squares = kernel.zeros(2)
        for numbers, factors in inputs:
            if factors:
                squares = dot(numbers, numbers, squares)
                numbers[:] = map(Value.__mul__, numbers, factors)
            largest = activations.largest_magnitude(numbers, largest)
        # Magnitudes have the order of their bits.
        scale, shrink = activations.scale_for(ptx.warp_extreme("max", largest.bitcast(I32)).bitcast(F32))
        for (numbers, _), run in zip(inputs, self._own_runs(), strict=True):
            words = activations.pack_run([number * shrink for number in numbers], self._element)
            with kernel.code.when(run < self._shape.steps_per_warp * _RUNS_IN_STEP):
                self._inputs[self._first_own_step * _RUNS_IN_STEP + run] = words
        squares = ptx.across_lanes("addf", squares) if self._norm_weight else squares
        with kernel.code.when(kernel.lane.equals(0)):
            self._scales_and_squares[kernel.warp] = [scale, squares]
        ptx.sync_warp(kernel.code)

    def _pass_start(self, turn: Value) -> Value:
        """In steps, from the start of the warp's share."""
        return turn % self._shape.passes * self._shape.steps_in_flight

    def _load(self, loader: Loader, result: MatmulResult, turn: Value, at: int) -> Registers:
        """The turn's nth step, of every projection."""
        panel = (result.block * self._shape.panels + turn // self._shape.passes).min(result.panels - 1)
        panels = zip(result.readers, result.panel_addresses(panel, self._expert), strict=True)
        step = self._first_step + self._pass_start(turn)
        return [word for reader, start in panels for word in reader.load_later(loader, start, step, at)]

    def _multiply(self, result: MatmulResult, turn: Value, state: Registers) -> Registers:
        """Leave the panel's sums so far in shared memory. The state is the turn's loads, and then those sums."""
        kernel, count = self._kernel, 2 * len(result.weights)
        loads = state[:-count]
        so_far = [self._pass_start(turn).equals(0).select(total.like(0.0), total) for total in state[-count:]]
        totals = [so_far[at : at + 2] for at in range(0, count, 2)]
        step_registers = len(loads) // self._shape.steps_in_flight
        for at in range(self._shape.steps_in_flight):
            first_run = (self._first_own_step + self._pass_start(turn) + at) * _RUNS_IN_STEP + kernel.in_quad
            chunks = [self._inputs[first_run + 4 * chunk].scalars() for chunk in range(2)]
            start = at * step_registers
            for reader, own in zip(result.readers, totals, strict=True):
                own[:] = self._add_step(reader, loads[start : start + reader.registers], chunks, own)
                start += reader.registers
            used = slice(at * step_registers, start)
            loader = Loader(kernel, iter(loads[used]), turn < self._turns - 1)
            loads[used] = self._load(loader, result, turn + 1, at)
            ptx.sync_warp(kernel.code)

        for projection, own in enumerate(totals):
            place = self._sums_of(projection, kernel.warp) + turn // self._shape.passes * PANEL + kernel.quad * 2
            address = ptx.address_of(self._sums) + place * 4
            ptx.store(address, own, kernel.in_quad.equals(0))
        return loads + [total for own in totals for total in own]

    def _add_step(
        self, reader: PanelReader, loaded: Registers, chunks: list[list[Value]], totals: list[Value]
    ) -> list[Value]:
        """Every column of the right operand is the same row. Scales apply to the f32 sums, so weights stay exact."""
        for group in [(0, 1)] if reader.groups_in_step == 1 else [(0,), (1,)]:
            sums = self._kernel.zeros(4)
            for chunk in group:
                first, second = reader.operands(loaded, chunk, scaled=False)
                sums = ptx.mma(first, chunks[chunk][:2], sums, self._element)
                sums = ptx.mma(second, chunks[chunk][2:], sums, self._element)
            scales = reader.scales(loaded, group[0]) or [sums[0].like(1.0)] * 2
            totals = list(map(Value.fma, sums[::2], scales, totals))
        return totals

    def _sums_of(self, projection: int, warp: Value) -> Value:
        return (warp + projection * self._shape.warps) * (self._shape.panels * PANEL)

    def _add_warps(self, projection: int) -> Value:
        """The product for this thread's column."""
        kernel = self._kernel
        total, squares = kernel.zeros(2)
        for warp in range(self._shape.warps):
            scale, its_squares = self._scales_and_squares[warp].scalars()
            total = self._sums[self._sums_of(projection, kernel.integer(warp)) + kernel.thread_number].fma(scale, total)
            squares += its_squares
        return total if self._epsilon is None else total * activations.norm_factor(squares, self._width, self._epsilon)
