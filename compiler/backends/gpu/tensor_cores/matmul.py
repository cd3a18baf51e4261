"""The matmul for two rows or more. The same loop serves a few rows and thousands; only its `Tiling` differs.

Weights go from memory straight to registers, some stages ahead of their use, and are unpacked once for all the rows
of a tile. Packed activations are copied to shared memory some stages ahead too. A stage has one barrier.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from qcompile.compiler.backends.common.dispatch_groups import Output
from qcompile.compiler.backends.gpu.common.experts import TILE_FIELDS, most_tiles
from qcompile.compiler.backends.gpu.common.platforms import Platform
from qcompile.compiler.backends.gpu.tensor_cores import ptx
from qcompile.compiler.backends.gpu.tensor_cores.activations import RUN_ITEM, packed_words
from qcompile.compiler.backends.gpu.tensor_cores.results import MatmulResult, block_results, count_blocks
from qcompile.compiler.backends.gpu.tensor_cores.tiling import MMA_ROWS, RUN_BYTES, Tiling
from qcompile.compiler.backends.gpu.tensor_cores.warps import WarpKernel
from qcompile.compiler.backends.gpu.tensor_cores.weights import Loader, PanelReader, Registers, operand_element
from qcompile.compiler.mlir.builder import F32, I32, I64, Value, vector_of
from qcompile.compiler.mlir.tensors import Shape, TensorType
from qcompile.compiler.weights.layout import PANEL

_TILE_BYTES = ptx.WARP * RUN_BYTES
_TILES_READ_AHEAD = 6
_TILES_WRITTEN_TOGETHER = 4
"""Their residuals are in flight at once. More would not fit in the registers."""


def matmul_kernel(
    name: str, platform: Platform, leading: Shape, outputs: Sequence[Output], has_scales: bool, tiling: Tiling
) -> str:
    """(packed rows, [their scales,] [the experts' tiles,] then for each output: its weights, biases and residual)
    -> a result per output
    """
    kernel = WarpKernel(name, platform, leading, tiling.across * tiling.along)
    matmul = _Matmul(kernel, outputs, has_scales, tiling)
    with kernel.code.when(matmul.top < matmul.bottom):
        for result in block_results(kernel, outputs, tiling.block_panels, kernel.block(1)):
            matmul.compute(result)
    row_tiles = most_tiles(kernel.host_rows(), tiling.height, outputs[0].projections[0].matrix.experts)
    # Rows vary fastest, so that blocks which read the same weights run together.
    return kernel.finish(row_tiles, count_blocks(outputs, tiling.block_panels))


@dataclass(frozen=True)
class _Panel:
    """One of a warp's panels."""

    reader: PanelReader
    first_address: Value
    """Of the warp's first panel in the same projection."""
    place: int


class _Matmul:
    def __init__(self, kernel: WarpKernel, outputs: Sequence[Output], has_scales: bool, tiling: Tiling) -> None:
        matrix = outputs[0].projections[0].matrix
        self._kernel = kernel
        self._tiling = tiling
        self._element = operand_element(matrix)
        self._steps = PanelReader(matrix).steps
        self._across = kernel.warp % tiling.across
        self._along = kernel.warp // tiling.across

        self._source = ptx.address_of(kernel.input_rows(packed_words(matrix.inputs), item=I32))
        self._scales = ptx.address_of(kernel.input_rows()) if has_scales else None
        self._expert: Value | None = None
        if matrix.experts:
            tiles = kernel.input(TensorType((*kernel.leading[-1:], TILE_FIELDS), I32))
            self._expert, self.top, self.bottom = (tiles[kernel.block(0) * TILE_FIELDS + at] for at in range(3))
        else:
            self.top = kernel.block(0) * tiling.height
            self.bottom = kernel.row_count
        projections = max(len(output.projections) for output in outputs)
        self._shared = kernel.shared(tiling.shared_bytes(projections) // RUN_BYTES, RUN_ITEM)

    def compute(self, result: MatmulResult) -> None:
        kernel, tiling = self._kernel, self._tiling
        first_panel = (result.block * tiling.across + self._across) * tiling.panels
        starts = result.panel_addresses(first_panel.min(result.panels - tiling.panels), self._expert)
        panels = [
            _Panel(reader, start, place)
            for reader, start in zip(result.readers, starts, strict=True)
            for place in range(tiling.panels)
        ]
        sums = self._multiply(panels)
        ptx.wait_for_copies(kernel.code, 0)
        if tiling.along > 1:
            self._hand_over(sums)
        with kernel.code.when(kernel.thread_number < tiling.across * ptx.WARP):  # The first warps along the inputs.
            if tiling.along > 1:
                self._collect(sums)
            self._write(result, sums)

    def _multiply(self, panels: list[_Panel]) -> list[Value]:
        """Returns four sums for each panel and each 8 rows, over this warp's share of the inputs."""
        kernel, tiling = self._kernel, self._tiling
        loads: Registers = []
        for stage in range(max(tiling.weight_stages, tiling.input_stages - 1)):
            if stage < tiling.input_stages - 1:
                self._copy_inputs(kernel.integer(stage))
            if stage < tiling.weight_stages:
                loads += self._load(Loader(kernel), panels, kernel.integer(stage))
        stage_registers = len(loads) // tiling.weight_stages

        # Registers cannot be indexed, so the loop is unrolled once round those that hold the weights.
        state = loads + kernel.zeros(len(panels) * tiling.row_tiles * 4)
        with kernel.code.loop(0, tiling.stages(self._steps), tiling.weight_stages, carry=state, unroll=1) as first:
            sums = state[len(loads) :]
            for at in range(tiling.weight_stages):
                own = slice(at * stage_registers, (at + 1) * stage_registers)
                state[own] = self._stage(panels, first.to(I32) + at, state[own], sums)
            state[len(loads) :] = sums
        return state[len(loads) :]

    def _stage(self, panels: list[_Panel], stage: Value, loaded: Registers, sums: list[Value]) -> Registers:
        """Add a stage to `sums`. Returns the loads that take the place of its weights."""
        kernel, tiling = self._kernel, self._tiling
        ptx.wait_for_copies(kernel.code, tiling.input_stages - 2)
        kernel.barrier()
        self._copy_inputs(stage + (tiling.input_stages - 1))
        chunk_runs = tiling.height * 4
        first_run = self._buffer_of(stage) + self._along * (2 * chunk_runs) + kernel.lane
        inputs = self._read_inputs(ptx.address_of(self._shared) + first_run * RUN_BYTES)
        # With several stages in registers, the next loads can wait until this one's registers are free.
        replacements = self._load(Loader(kernel), panels, stage + 1) if tiling.weight_stages == 1 else []
        if replacements:
            ptx.sync_warp(kernel.code)
        for chunk in range(2):
            operands, start = [], 0
            for panel in panels:
                operands.append(panel.reader.operands(loaded[start:], chunk, scaled=True))
                start += panel.reader.registers
            if chunk == 1 and not replacements:
                later = stage + tiling.weight_stages
                loader = Loader(kernel, iter(loaded), later < tiling.stages(self._steps))
                replacements = self._load(loader, panels, later)
            for tile in range(tiling.row_tiles):
                words = next(inputs)
                for half in range(2):
                    for number, both in enumerate(operands):
                        own = self._sums_of(number, tile)
                        sums[own] = ptx.mma(both[half], words[2 * half : 2 * half + 2], sums[own], self._element)
        return replacements

    def _read_inputs(self, address: Value) -> Iterator[Registers]:
        """Yield the right operand for each tile of the first chunk, and then of the second.

        They pass through a few sets of registers. Left to itself, ptxas reads so far ahead that it spills.
        """
        offsets = range(0, 2 * self._tiling.row_tiles * _TILE_BYTES, _TILE_BYTES)
        always = self._kernel.row_count > 0  # As far as ptxas can tell, it may not hold.
        ahead = [ptx.load(address, RUN_BYTES, offset) for offset in offsets[:_TILES_READ_AHEAD]]
        for offset in offsets[_TILES_READ_AHEAD:]:
            words = ahead.pop(0)
            yield words
            ahead.append(ptx.reload(address, RUN_BYTES, offset, words, always))
        yield from ahead

    def _sums_of(self, panel: int, tile: int) -> slice:
        start = (panel * self._tiling.row_tiles + tile) * 4
        return slice(start, start + 4)

    def _load(self, loader: Loader, panels: list[_Panel], stage: Value) -> Registers:
        step = stage * self._tiling.along + self._along
        return [
            word
            for each in panels
            for word in each.reader.load(loader, each.first_address, step, later_panels=each.place)
        ]

    def _buffer_of(self, stage: Value) -> Value:
        """Where a stage's inputs start in shared memory, in runs. They lie as `[chunks, rows, 4]`."""
        return stage % self._tiling.input_stages * self._tiling.stage_runs

    def _copy_inputs(self, stage: Value) -> None:
        """Rows past the tile's last, and chunks past the row's, are filled with zeros."""
        kernel, tiling = self._kernel, self._tiling
        chunk_runs = tiling.height * 4
        sharers = kernel.threads // (2 * tiling.along)  # A thread stays in one chunk, so it needs only one address.
        own_chunk = kernel.thread_number // sharers
        run = kernel.thread_number % sharers
        chunk = stage * (2 * tiling.along) + own_chunk
        target = ptx.address_of(self._shared) + (self._buffer_of(stage) + own_chunk * chunk_runs + run) * RUN_BYTES
        source = ptx.advance(self._source, self.top * 4 + run, RUN_BYTES)
        source += chunk.to(I64) * (kernel.row_count * (4 * RUN_BYTES)).to(I64)
        runs_left = (chunk < 2 * self._steps).select((self.bottom - self.top) * 4 - run, 0)
        with kernel.code.when(run < chunk_runs):
            for later in range(0, chunk_runs, sharers):
                ptx.start_copy(target, source, runs_left > later, later * RUN_BYTES)
        ptx.commit_copies(kernel.code)

    def _handed_over(self, along: Value, count: int) -> Value:
        """Where this lane's sums from a later warp along the inputs start in shared memory."""
        return ((along - 1) * self._tiling.across + self._across) * (count // 4 * ptx.WARP) + self._kernel.lane

    def _hand_over(self, sums: list[Value]) -> None:
        """All but the first warp along the inputs leave their sums where the inputs were."""
        kernel = self._kernel
        kernel.barrier()
        with kernel.code.when(self._along > 0):
            start = self._handed_over(self._along, len(sums))
            for at in range(0, len(sums), 4):
                self._shared[start + at // 4 * ptx.WARP] = vector_of(sums[at : at + 4]).bitcast(I32)
        kernel.barrier()

    def _collect(self, sums: list[Value]) -> None:
        with self._kernel.code.loop(1, self._tiling.along, carry=sums) as along:
            start = self._handed_over(along.to(I32), len(sums))
            for at in range(0, len(sums), 4):
                theirs = self._shared[start + at // 4 * ptx.WARP].bitcast(F32).scalars()
                sums[at : at + 4] = map(Value.__add__, sums[at : at + 4], theirs)

    def _write(self, result: MatmulResult, sums: list[Value]) -> None:
        """A lane has two neighbouring columns of each panel, in two rows of each 8."""
        kernel, tiling = self._kernel, self._tiling
        left = result.block * (tiling.block_panels * PANEL) + kernel.warp * (tiling.panels * PANEL)
        columns = [left + kernel.quad * 2 + place * PANEL for place in range(tiling.panels)]
        biases = [result.read_biases(column, 2) for column in columns]
        for first in range(0, tiling.row_tiles, _TILES_WRITTEN_TOGETHER):
            tiles = range(first, min(first + _TILES_WRITTEN_TOGETHER, tiling.row_tiles))
            rows = {
                (tile, at): self.top + kernel.in_quad * 2 + (tile * MMA_ROWS + at) for tile in tiles for at in (0, 1)
            }
            loaded = [self._read_row(result, row.min(self.bottom - 1), columns) for row in rows.values()]
            for ((tile, at), row), (scale, residuals) in zip(rows.items(), loaded, strict=True):
                for place, column in enumerate(columns):
                    panels = range(place, len(result.weights) * tiling.panels, tiling.panels)
                    products = [sums[self._sums_of(panel, tile)][at::2] for panel in panels]
                    if scale:
                        products = [[product * scale for product in side] for side in products]
                    result.write(row, column, row < self.bottom, products, biases[place], residuals[place])

    def _read_row(
        self, result: MatmulResult, row: Value, columns: list[Value]
    ) -> tuple[Value | None, list[list[Value]]]:
        """A row's scale, and its residual at each pair of columns."""
        scale = ptx.load(ptx.advance(self._scales, row, 4), 4, type=F32)[0] if self._scales else None
        return scale, [result.read_residual(row, column, 2) for column in columns]
