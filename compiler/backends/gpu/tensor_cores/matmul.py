"""The matmul for two rows or more. The same loop serves a few rows and thousands; only its `Tiling` differs.

Weights go from memory straight to registers, some stages ahead of their use, and are unpacked once for all the rows
of a tile. Packed activations are copied to shared memory some stages ahead too. A stage has one barrier.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from qcompile.compiler.backends.common.dispatch_groups import Output
from qcompile.compiler.backends.gpu.common.experts import TILE_FIELDS, most_tiles
from qcompile.compiler.backends.gpu.common.platforms import Platform
from qcompile.compiler.backends.gpu.common.products import first_matrix
from qcompile.compiler.backends.gpu.tensor_cores import ptx
from qcompile.compiler.backends.gpu.tensor_cores.activations import (
    CHUNKS_IN_STEP,
    RUN_BYTES,
    RUN_ITEM,
    RUNS_IN_CHUNK,
    packed_words,
)
from qcompile.compiler.backends.gpu.tensor_cores.results import MatmulResult, block_results, count_blocks
from qcompile.compiler.backends.gpu.tensor_cores.tiling import MMA_ROWS, Tiling
from qcompile.compiler.backends.gpu.tensor_cores.warps import WarpKernel
from qcompile.compiler.backends.gpu.tensor_cores.weights import (
    Loader,
    Operands,
    PanelReader,
    Registers,
    operand_element,
)
from qcompile.compiler.mlir.builder import F32, I32, I64, Value, vector_of
from qcompile.compiler.mlir.tensors import Shape, TensorType
from qcompile.compiler.weights.layout import PANEL

_TILE_BYTES = ptx.WARP * RUN_BYTES
"""The size of one chunk of one row tile, of which each lane reads a run."""
_TILES_READ_AHEAD = 6
_TILES_WRITTEN_TOGETHER = 4
"""The row tiles whose residuals are in flight at once. More would not fit in the registers."""


def matmul_kernel(
    name: str, platform: Platform, leading: Shape, outputs: Sequence[Output], has_scales: bool, tiling: Tiling
) -> str:
    """Generate the matmul for several rows.

    Operands: packed rows; if `has_scales`, their scales `[rows]`; with experts, the result of `expert_tiles_kernel`;
    then for each output its weights, biases and residual.
    Results: `[rows, width]` for each output.
    """
    kernel = WarpKernel(name, platform, leading, warps=tiling.across * tiling.along)
    matmul = _Matmul(kernel, outputs, has_scales, tiling)
    with kernel.code.when(matmul.first_row < matmul.end_row):
        for result in block_results(kernel, outputs, tiling.block_panels, kernel.block(1)):
            matmul.compute(result)
    row_blocks = most_tiles(kernel.host_rows(), tiling.height, first_matrix(outputs).experts)
    # Rows vary fastest, so that blocks which read the same weights run together.
    return kernel.finish(row_blocks, count_blocks(outputs, tiling.block_panels))


@dataclass(frozen=True)
class _Panel:
    """One of a warp's panels."""

    reader: PanelReader
    first_address: Value
    """The address of the warp's first panel in the same projection."""
    place: int
    """How many panels after that one it is."""


@dataclass(frozen=True)
class _ResultRow:
    """One of the rows whose sums a lane holds."""

    row: Value
    tile: int
    parity: int
    """Which of the lane's two rows in that tile it is."""


@dataclass(frozen=True)
class _RowOperands:
    """What a row's sums are finished with."""

    scale: Value | None
    residuals: list[list[Value]]
    """The residual at each of the lane's pairs of columns."""


class _Matmul:
    """Emits the body of `matmul_kernel`. A block has the rows from `first_row` on, but none from `end_row` on."""

    def __init__(self, kernel: WarpKernel, outputs: Sequence[Output], has_scales: bool, tiling: Tiling) -> None:
        matrix = first_matrix(outputs)
        self._kernel = kernel
        self._tiling = tiling
        self._element = operand_element(matrix)
        self._steps = PanelReader(matrix).steps
        self._chunk_runs = tiling.height * RUNS_IN_CHUNK
        """The runs in one chunk of all the block's rows."""
        self._warp_across = kernel.warp % tiling.across
        self._warp_along = kernel.warp // tiling.across

        self._source = ptx.address_of(kernel.input_rows(packed_words(matrix.inputs), item=I32))
        self._scales = ptx.address_of(kernel.input_rows()) if has_scales else None
        self._expert: Value | None = None
        if matrix.experts:
            tiles = kernel.input(TensorType((*kernel.leading[-1:], TILE_FIELDS), I32))
            fields = [tiles[kernel.block(0) * TILE_FIELDS + field] for field in range(TILE_FIELDS)]
            self._expert, self.first_row, self.end_row = fields
        else:
            self.first_row = kernel.block(0) * tiling.height
            self.end_row = kernel.row_count
        projections = max(len(output.projections) for output in outputs)
        self._shared = kernel.shared(tiling.shared_bytes(projections) // RUN_BYTES, RUN_ITEM)

    def compute(self, result: MatmulResult) -> None:
        """Emit all of a block's work on one result."""
        kernel = self._kernel
        tiling = self._tiling
        sums = self._multiply(self._own_panels(result))
        ptx.wait_for_copies(kernel.code, pending_groups=0)
        if tiling.along > 1:
            self._hand_over(sums)
        is_first_along = kernel.thread_number < tiling.across * ptx.WARP
        with kernel.code.when(is_first_along):
            if tiling.along > 1:
                self._collect(sums)
            self._write(result, sums)

    def _own_panels(self, result: MatmulResult) -> list[_Panel]:
        """Return this warp's panels in each projection. A warp past the end of the matrix repeats its last ones."""
        tiling = self._tiling
        first_panel = (result.block * tiling.across + self._warp_across) * tiling.panels
        addresses = result.panel_addresses(first_panel.min(result.panels - tiling.panels), self._expert)
        panels = []
        for reader, address in zip(result.readers, addresses, strict=True):
            panels += [_Panel(reader=reader, first_address=address, place=place) for place in range(tiling.panels)]
        return panels

    def _multiply(self, panels: list[_Panel]) -> list[Value]:
        """Emit the main loop. Return four sums for each panel and row tile, over this warp's share of the inputs."""
        kernel = self._kernel
        tiling = self._tiling
        weights = self._fill_pipeline(panels)
        first_sum = len(weights)
        stage_registers = len(weights) // tiling.weight_stages

        # Registers cannot be indexed, so the loop is unrolled once round those that hold the weights.
        state = weights + kernel.zeros(len(panels) * tiling.row_tiles * ptx.MMA_SUMS)
        stages = tiling.stages(self._steps)
        with kernel.code.loop(0, stages, tiling.weight_stages, carry=state, unroll=1) as first_stage:
            sums = state[first_sum:]
            for unrolled in range(tiling.weight_stages):
                registers = slice(unrolled * stage_registers, (unrolled + 1) * stage_registers)
                state[registers] = self._add_stage(panels, first_stage.to(I32) + unrolled, state[registers], sums)
            state[first_sum:] = sums
        return state[first_sum:]

    def _fill_pipeline(self, panels: list[_Panel]) -> Registers:
        """Start the copies and the loads for the first stages. Return the registers of the weights."""
        kernel = self._kernel
        tiling = self._tiling
        weights: Registers = []
        for stage in range(max(tiling.weight_stages, tiling.input_stages - 1)):
            if stage < tiling.input_stages - 1:
                self._copy_inputs(kernel.integer(stage))
            if stage < tiling.weight_stages:
                weights += self._load_weights(Loader(kernel), panels, kernel.integer(stage))
        return weights

    def _add_stage(self, panels: list[_Panel], stage: Value, weights: Registers, sums: list[Value]) -> Registers:
        """Add a stage's products to `sums`. Return the loads that take the place of its weights."""
        kernel = self._kernel
        tiling = self._tiling
        ptx.wait_for_copies(kernel.code, pending_groups=tiling.input_stages - 2)
        kernel.barrier()
        self._copy_inputs(stage + (tiling.input_stages - 1))
        first_run = self._buffer_of(stage) + self._warp_along * (CHUNKS_IN_STEP * self._chunk_runs) + kernel.lane
        inputs = self._read_inputs(ptx.address_of(self._shared) + first_run * RUN_BYTES)

        next_weights: Registers = []
        if tiling.weight_stages == 1:
            next_weights = self._load_weights(Loader(kernel), panels, stage + 1)
            ptx.sync_warp(kernel.code)
        for chunk in range(CHUNKS_IN_STEP):
            operands = _unpack_chunk(self._kernel, panels, weights, chunk)
            # With several stages in registers, the next loads can wait until this one's registers are free.
            if tiling.weight_stages > 1 and chunk == CHUNKS_IN_STEP - 1:
                later_stage = stage + tiling.weight_stages
                loader = Loader(kernel, used=iter(weights), condition=later_stage < tiling.stages(self._steps))
                next_weights = self._load_weights(loader, panels, later_stage)
            for tile in range(tiling.row_tiles):
                self._add_tile(operands, next(inputs), tile, sums)
        return next_weights

    def _add_tile(self, operands: list[Operands], run: Registers, tile: int, sums: list[Value]) -> None:
        """Multiply one chunk of every panel by one row tile. A chunk takes two `mma`, each with half of the run."""
        for half, right in enumerate((run[:2], run[2:])):
            for panel, lefts in enumerate(operands):
                accumulators = self._sums_of(panel, tile)
                sums[accumulators] = ptx.mma(lefts[half], right, sums[accumulators], self._element)

    def _read_inputs(self, address: Value) -> Iterator[Registers]:
        """Yield the lane's run for each row tile of the first chunk, and then of the second.

        They pass through a few sets of registers. Left to itself, ptxas reads so far ahead that it spills.
        """
        offsets = range(0, CHUNKS_IN_STEP * self._tiling.row_tiles * _TILE_BYTES, _TILE_BYTES)
        always = self._kernel.row_count > 0  # As far as ptxas can tell, it may not hold.
        ahead = [ptx.load(address, RUN_BYTES, offset) for offset in offsets[:_TILES_READ_AHEAD]]
        for offset in offsets[_TILES_READ_AHEAD:]:
            words = ahead.pop(0)
            yield words
            ahead.append(ptx.reload(address, RUN_BYTES, offset, words, always))
        yield from ahead

    def _sums_of(self, panel: int, tile: int) -> slice:
        """Return where the accumulators for a panel and a row tile are, among a lane's sums."""
        start = (panel * self._tiling.row_tiles + tile) * ptx.MMA_SUMS
        return slice(start, start + ptx.MMA_SUMS)

    def _load_weights(self, loader: Loader, panels: list[_Panel], stage: Value) -> Registers:
        """Start the loads for this warp's step of a stage, in each of its panels."""
        step = stage * self._tiling.along + self._warp_along
        registers = []
        for panel in panels:
            registers += panel.reader.load(loader, panel.first_address, step, later_panels=panel.place)
        return registers

    def _buffer_of(self, stage: Value) -> Value:
        """Return where a stage's inputs start in shared memory, in runs. They lie as `[chunks, rows, 4]`."""
        return stage % self._tiling.input_stages * self._tiling.stage_runs

    def _copy_inputs(self, stage: Value) -> None:
        """Start to copy a stage's inputs to shared memory, with zeros past the last row and past the last chunk."""
        kernel = self._kernel
        stage_chunks = CHUNKS_IN_STEP * self._tiling.along
        # A thread stays in one chunk, so it needs only one address.
        threads_per_chunk = kernel.threads // stage_chunks
        chunk_in_stage = kernel.thread_number // threads_per_chunk
        run = kernel.thread_number % threads_per_chunk
        chunk = stage * stage_chunks + chunk_in_stage

        shared_start = ptx.address_of(self._shared)
        target = shared_start + (self._buffer_of(stage) + chunk_in_stage * self._chunk_runs + run) * RUN_BYTES
        source = ptx.advance(self._source, self.first_row * RUNS_IN_CHUNK + run, RUN_BYTES)
        source += chunk.to(I64) * (kernel.row_count * (RUNS_IN_CHUNK * RUN_BYTES)).to(I64)
        chunk_exists = chunk < CHUNKS_IN_STEP * self._steps
        runs_left = chunk_exists.select((self.end_row - self.first_row) * RUNS_IN_CHUNK - run, 0)
        with kernel.code.when(run < self._chunk_runs):
            for later_runs in range(0, self._chunk_runs, threads_per_chunk):
                ptx.start_copy(target, source, is_present=runs_left > later_runs, offset=later_runs * RUN_BYTES)
        ptx.commit_copies(kernel.code)

    def _handover_start(self, warp_along: Value, sum_count: int) -> Value:
        """Return where this lane's sums from a later warp along the inputs start in shared memory."""
        items_per_warp = sum_count // ptx.MMA_SUMS * ptx.WARP
        return ((warp_along - 1) * self._tiling.across + self._warp_across) * items_per_warp + self._kernel.lane

    def _hand_over(self, sums: list[Value]) -> None:
        """Make all but the first warp along the inputs leave their sums in shared memory, where the inputs were."""
        kernel = self._kernel
        kernel.barrier()
        with kernel.code.when(self._warp_along > 0):
            start = self._handover_start(self._warp_along, len(sums))
            for item, first in enumerate(range(0, len(sums), ptx.MMA_SUMS)):
                words = vector_of(sums[first : first + ptx.MMA_SUMS]).bitcast(I32)
                self._shared[start + item * ptx.WARP] = words
        kernel.barrier()

    def _collect(self, sums: list[Value]) -> None:
        """Add to `sums` those that the later warps along the inputs have handed over."""
        with self._kernel.code.loop(1, self._tiling.along, carry=sums) as warp_along:
            start = self._handover_start(warp_along.to(I32), len(sums))
            for item, first in enumerate(range(0, len(sums), ptx.MMA_SUMS)):
                handed_over = self._shared[start + item * ptx.WARP].bitcast(F32).scalars()
                for index, addend in enumerate(handed_over, first):
                    sums[index] += addend

    def _write(self, result: MatmulResult, sums: list[Value]) -> None:
        """Finish and store the sums. A lane has two neighbouring columns of each panel, in two rows of each tile."""
        kernel = self._kernel
        tiling = self._tiling
        first_column = result.block * (tiling.block_panels * PANEL) + kernel.warp * (tiling.panels * PANEL)
        columns = [first_column + kernel.quad * 2 + place * PANEL for place in range(tiling.panels)]
        biases = [result.read_biases(column, count=2) for column in columns]
        for first_tile in range(0, tiling.row_tiles, _TILES_WRITTEN_TOGETHER):
            end_tile = min(first_tile + _TILES_WRITTEN_TOGETHER, tiling.row_tiles)
            rows = self._own_rows(range(first_tile, end_tile))
            loaded = [self._read_row_operands(result, own.row, columns) for own in rows]
            for own, operands in zip(rows, loaded, strict=True):
                for place, column in enumerate(columns):
                    products = self._products(result, sums, own, place, operands.scale)
                    is_wanted = own.row < self.end_row
                    result.write(own.row, column, is_wanted, products, biases[place], operands.residuals[place])

    def _own_rows(self, tiles: range) -> list[_ResultRow]:
        """Return the lane's two rows in each of these row tiles."""
        rows = []
        for tile in tiles:
            for parity in range(2):
                row = self.first_row + self._kernel.in_quad * 2 + (tile * MMA_ROWS + parity)
                rows.append(_ResultRow(row=row, tile=tile, parity=parity))
        return rows

    def _read_row_operands(self, result: MatmulResult, row: Value, columns: list[Value]) -> _RowOperands:
        """Load a row's scale and residuals. Past the block's last row, that one's are read."""
        row = row.min(self.end_row - 1)
        scale = None
        if self._scales:
            (scale,) = ptx.load(ptx.advance(self._scales, row, ptx.WORD_BYTES), ptx.WORD_BYTES, type=F32)
        residuals = [result.read_residual(row, column, count=2) for column in columns]
        return _RowOperands(scale=scale, residuals=residuals)

    def _products(
        self, result: MatmulResult, sums: list[Value], row: _ResultRow, place: int, scale: Value | None
    ) -> list[list[Value]]:
        """Return each projection's products for one row, at the lane's two columns of one panel."""
        products = []
        for projection in range(len(result.weights)):
            accumulators = sums[self._sums_of(projection * self._tiling.panels + place, row.tile)]
            pair = accumulators[row.parity :: 2]
            products.append([product * scale for product in pair] if scale else pair)
        return products


def _unpack_chunk(kernel: WarpKernel, panels: list[_Panel], weights: Registers, chunk: int) -> list[Operands]:
    """Unpack and scale one chunk of a stage's weights, for each panel."""
    operands = []
    start = 0
    for panel in panels:
        operands.append(panel.reader.operands(kernel, weights[start:], chunk, scaled=True))
        start += panel.reader.registers
    return operands
