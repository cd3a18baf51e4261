"""The matmul on cooperative matrices, for more than a few rows. Operands are f16, and sums are f32.

One launch turns the activations into f16, each row scaled by a power of two so that it cannot overflow. In the next, a
workgroup goes along the inputs in steps. In each, it unpacks a tile of weights and copies a tile of activations to
workgroup memory, and its subgroups multiply them. Meanwhile the loads for later steps are in flight.

A *line* is a row of either tile. A gate and its up projection take turns in the tile of weights.
"""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain, islice, product

from qcompile.compiler.backends.common.dispatch_groups import Output
from qcompile.compiler.backends.gpu.common.kernel import FlatArray, GpuKernel, widest_item
from qcompile.compiler.backends.gpu.common.operands import QUAD, QUADS, RUN, Weights, activation_run, pack_run
from qcompile.compiler.backends.gpu.common.platforms import Platform
from qcompile.compiler.backends.gpu.common.products import ResultBlock, Store, finish_matmul, first_matrix
from qcompile.compiler.backends.gpu.common.words import as_halves, as_word, power_of_two_below
from qcompile.compiler.backends.gpu.portable.matvec import Norm, dot
from qcompile.compiler.backends.gpu.subgroups.clusters import WIDE_WORKGROUP, across_workgroup, largest_magnitude
from qcompile.compiler.backends.gpu.subgroups.matrices import Matrices
from qcompile.compiler.mlir.builder import BF16, F32, I32, Value
from qcompile.compiler.mlir.tensors import Shape, TensorType
from qcompile.compiler.weights.codecs import quantized_codec, weight_codec
from qcompile.compiler.weights.layout import PANEL, ceil_div

_RUN_OF_HALVES = I32 * 4
"""The type of a run in f16, which is also an item of the workgroup memory."""
_FLOATS_PER_ITEM = 4
_ACTIVATION_BITS = 15
"""Activations in f16 lie under 2 to this power. The largest f16 is just under 2**16."""
_SQUARE = 16
_SQUARE_AREA = _SQUARE**2
_TEAMS = 8
_MOST_WORDS_IN_FLIGHT = 32
"""The words of weights that a thread may be loading at once."""


@dataclass(frozen=True)
class TileShape:
    """The tiles of a workgroup, and how its 8 teams of subgroups share them."""

    height: int
    """The rows in a tile of activations."""
    lines: int
    """The lines in a tile of weights, which are the block's outputs."""
    step: int
    """The runs in a line of either tile."""
    down: int
    """How many teams have different rows."""
    across: int
    """How many teams have different outputs. If `down * across` leaves teams over, they share out the runs too."""
    most_stages: int
    """How many steps' loads can be in flight."""


FEW_ROWS = TileShape(height=16, lines=32, step=32, down=1, across=2, most_stages=4)
"""The shape for a matmul that waits on memory. It has narrow blocks to fill the card, and long steps."""
MANY_ROWS = TileShape(height=64, lines=128, step=8, down=2, across=4, most_stages=1)


def suits_matrices(platform: Platform, outputs: Sequence[Output]) -> bool:
    """Whether the platform has cooperative matrices, and all the weights may be multiplied in f16."""
    formats = [projection.matrix.format for output in outputs for projection in output.projections]
    return bool(platform.matrix_size) and all(weight_codec(format).fits_f16 for format in formats)


def to_halves_kernel(name: str, platform: Platform, leading: Shape, width: int, epsilon: float | None) -> str:
    """Generate the kernel that turns f32 rows into f16. Given an epsilon, it applies RMS norm first.

    Operands: rows `[rows, width]`, and with an epsilon the norm's weight `[width]`.
    Results: the rows' runs as `pack_run` makes them, and each row's *unit*, which is what a 1 stands for.

    A workgroup has one row, and reads it twice: to choose the unit, and to convert it.
    """
    kernel = GpuKernel(name, platform, leading, WIDE_WORKGROUP)
    row = kernel.workgroup(0)
    runs = ceil_div(width, RUN)
    source = kernel.input_rows(width, item=widest_item(width))
    norm = None
    if epsilon is not None:
        norm = Norm(weight=kernel.input(TensorType((width,)), source.item), epsilon=epsilon)
    halves = kernel.output_rows(runs * _RUN_OF_HALVES.lanes, item=_RUN_OF_HALVES)
    units = kernel.output_rows()

    def times_norm_weight(numbers: list[Value], run: Value) -> list[Value]:
        if not norm:
            return numbers
        factors = activation_run(norm.weight, width, 0, run)
        return [number * factor for number, factor in zip(numbers, factors, strict=True)]

    state = [kernel.code.constant(0.0, F32)] * 2
    with kernel.code.loop(kernel.thread, runs, kernel.threads, carry=state) as run:
        largest, squares = state
        numbers = activation_run(source, width, row, run)
        largest = largest.max(largest_magnitude(times_norm_weight(numbers, run)))
        squares = dot(numbers, numbers, squares)
        state[:] = [largest, squares]
    largest, squares = state
    factor, unit = power_of_two_below(across_workgroup(kernel, largest, Value.max), _ACTIVATION_BITS)
    if norm:
        unit *= norm.factor(across_workgroup(kernel, squares, operator.add), width)

    with kernel.each(runs) as run:
        numbers = times_norm_weight(activation_run(source, width, row, run), run)
        halves[row * runs + run] = pack_run(platform, [number * factor for number in numbers])
    with kernel.each(1):
        units[row] = unit
    return kernel.finish(kernel.host_rows())


def matrix_tiles_kernel(
    name: str, platform: Platform, leading: Shape, outputs: Sequence[Output], shape: TileShape
) -> str:
    """Generate the matmul on cooperative matrices.

    Operands: the two results of `to_halves_kernel`, and then those that `finish_matmul` declares.
    Results: `[rows, width]` for each output.
    """
    kernel = GpuKernel(name, platform, leading, WIDE_WORKGROUP)
    runs = ceil_div(first_matrix(outputs).inputs, RUN)
    halves = kernel.input_rows(runs * _RUN_OF_HALVES.lanes, item=_RUN_OF_HALVES)
    units = kernel.input_rows()
    tiles = _Tiles(kernel, halves, units, runs, shape)
    return finish_matmul(kernel, tiles, outputs, platform.subgroup_size)


class _Tiles:
    """The `Product` on cooperative matrices.

    It works in *squares* of 16 x 16. A *team* is the subgroups that share a square: one, or several if matrices are
    smaller than that. Teams that have the same square, but different runs of a tile, are in different *layers*.
    """

    def __init__(self, kernel: GpuKernel, halves: FlatArray, units: FlatArray, runs: int, shape: TileShape) -> None:
        self.height = shape.height
        self._kernel = kernel
        self._halves = halves
        self._units = units
        self._runs = runs
        self._shape = shape
        self._matrices = Matrices(kernel)
        self._stride = shape.step + 1  # Spreads the lines over the banks.
        self._memory = kernel.shared((shape.height + shape.lines) * self._stride, _RUN_OF_HALVES)
        """The tile of activations and then that of weights. At the end, the sums pass through it."""

        matrices_per_side = _SQUARE // self._matrices.size
        subgroup = kernel.thread // kernel.platform.subgroup_size
        self._team = subgroup // matrices_per_side**2
        self._top_in_square = subgroup // matrices_per_side % matrices_per_side * self._matrices.size
        self._left_in_square = subgroup % matrices_per_side * self._matrices.size
        self._teams_per_layer = shape.down * shape.across
        self._layers = _TEAMS // self._teams_per_layer
        # Where the first team's squares start in the block. The other teams' lie between them.
        self._tops = range(0, shape.height, shape.down * _SQUARE)
        self._lefts = range(0, shape.lines, shape.across * _SQUARE)

    def width(self, output: Output) -> int:
        return self._shape.lines

    def multiply(self, weights: Sequence[Weights], block: ResultBlock, store: Store) -> None:
        """Emit the loop along the inputs, unrolled once for each stage of loads in flight, and then the stores."""
        code = self._kernel.code
        step = self._shape.step
        affordable_stages = max(1, _MOST_WORDS_IN_FLIGHT // sum(projection.run_words for projection in weights))
        stages = min(self._shape.most_stages, affordable_stages, ceil_div(self._runs, step))
        runs_in_flight = stages * step

        # The loop carries the accumulators `[projections, squares]`, and then the loads of each stage.
        squares = len(self._tops) * len(self._lefts)
        accumulators = len(weights) * squares
        state = [self._matrices.zeros()] * accumulators
        for stage in range(stages):
            state += self._load(weights, block, code.index(stage * step))

        with code.loop(0, self._runs, runs_in_flight, carry=state) as start:
            sums = [state[first : first + squares] for first in range(0, accumulators, squares)]
            loaded = iter(state[accumulators:])
            next_loads = []
            for stage in range(stages):
                first_run = start + stage * step
                self._store_activations(loaded, first_run, may_pass_the_end=self._runs % runs_in_flight != 0)
                for number, projection in enumerate(weights):
                    self._store_weights(projection, loaded)
                    if number == len(weights) - 1:  # The stage's registers are now free.
                        next_loads += self._load(weights, block, first_run + runs_in_flight)
                    self._kernel.barrier()
                    sums[number] = self._add_tile(sums[number])
                    self._kernel.barrier()
            state[:] = [*chain.from_iterable(sums), *next_loads]

        for square, (top, left) in enumerate(product(self._tops, self._lefts)):
            self._finish_squares(state[square:accumulators:squares], block, top, left, store)

    def _activation_tasks(self) -> list[tuple[Value, Value]]:
        """Return the row and the run of each item that this thread copies to the tile of activations."""
        step = self._shape.step
        tasks = []
        for first in range(0, self.height * step, self._kernel.threads):
            item = self._kernel.thread + first
            tasks.append((item // step, item % step))
        return tasks

    def _weight_task(self) -> tuple[Value, Value, Value]:
        """Return the panel, the quad and the run that this thread unpacks into the tile of weights."""
        thread = self._kernel.thread
        panel = thread // (QUADS * self._shape.step)
        quad = thread % QUADS
        run = thread // QUADS % self._shape.step
        return panel, quad, run

    def _load(self, weights: Sequence[Weights], block: ResultBlock, first_run: Value) -> list[Value]:
        """Load a step's activations, and for each projection the words of a group and of a run."""
        last_run = self._runs - 1
        loaded = []
        for row, run in self._activation_tasks():
            loaded.append(self._halves[block.row(row) * self._runs + (first_run + run).min(last_run)])
        panel, quad, run = self._weight_task()
        for projection in weights:
            safe_panel = (block.first_panel + panel).min(projection.matrix.type.size(0) - 1)
            safe_run = (first_run + run).min(last_run)
            loaded += projection.load_group(safe_panel, quad, safe_run)
            loaded += projection.load_run(safe_panel, quad, safe_run)
        return loaded

    def _store_activations(self, loaded: Iterator[Value], first_run: Value, *, may_pass_the_end: bool) -> None:
        """Take a step's activations from `loaded`, and write them to their tile, with zeros past the last run."""
        for row, run in self._activation_tasks():
            words = next(loaded).scalars()
            if may_pass_the_end:
                words = [(first_run + run < self._runs).select(word, 0) for word in words]
            self._memory[row * self._stride + run] = words

    def _store_weights(self, weights: Weights, loaded: Iterator[Value]) -> None:
        """Take a step of one projection's weights from `loaded`, and write them to their tile as f16."""
        panel, quad, run = self._weight_task()
        group = list(islice(loaded, weights.group_words))
        words = list(islice(loaded, weights.run_words))
        lines = self._dequantize(weights, group, words, quad)
        first_line = panel * PANEL + quad * QUAD + self.height
        for offset, line in enumerate(lines):
            self._memory[(first_line + offset) * self._stride + run] = line

    def _dequantize(self, weights: Weights, group: list[Value], words: list[Value], quad: Value) -> list[list[Value]]:
        """Return a run of each of the quad's lines, as four words of f16."""
        platform = self._kernel.platform
        in_halves = weights.has_half_codes and quantized_codec(weights.matrix.format).scale_number.element != BF16
        if not in_halves:
            return [pack_run(platform, line.weights()) for line in weights.decode(group, words, quad)]
        scales = [as_halves(platform.pack_halves(scale, scale)) for scale in weights.scales(group) if scale]
        lines = []
        for pairs, scale in zip(weights.half_codes(group, words, quad), scales, strict=True):
            lines.append([as_word(pair * scale) for pair in pairs])
        return lines

    def _add_tile(self, sums: list[Value]) -> list[Value]:
        """Return the accumulators of this subgroup's squares, plus the product of the two tiles."""
        matrices = self._matrices
        shape = self._shape
        first_row = self._team // shape.across % shape.down * _SQUARE + self._top_in_square
        first_line = self._team % shape.across * _SQUARE + self._left_in_square + self.height
        runs_per_layer = shape.step // self._layers
        first_run = self._team // self._teams_per_layer * runs_per_layer
        sums = sums[:]
        with self._kernel.code.loop(0, runs_per_layer, matrices.size // RUN, carry=sums) as run:
            activations = []
            for top in self._tops:
                index = (first_row + top) * self._stride + first_run + run
                activations.append(matrices.load_left(self._memory, index, self._stride))
            weights = []
            for left in self._lefts:
                index = (first_line + left) * self._stride + first_run + run
                weights.append(matrices.load_right(self._memory, index, self._stride))
            for square, (rows, columns) in enumerate(product(activations, weights)):
                sums[square] = matrices.multiply_add(rows, columns, sums[square])
        return sums

    def _finish_squares(self, sums: list[Value], block: ResultBlock, top: int, left: int, store: Store) -> None:
        """Store one square of every team. `sums` has it for each projection.

        The squares pass through workgroup memory, as f32 `[projections, teams, 16, 16]`, where the layers are added.
        """
        kernel = self._kernel
        across = self._shape.across
        for projection, matrix in enumerate(sums):
            square_start = (self._team + projection * _TEAMS) * _SQUARE_AREA
            start = square_start + self._top_in_square * _SQUARE + self._left_in_square
            self._matrices.store(matrix, self._memory, start // _FLOATS_PER_ITEM, _SQUARE // _FLOATS_PER_ITEM)
        kernel.barrier()

        layer_size = self._teams_per_layer * _SQUARE_AREA
        with kernel.each(layer_size) as index:
            row = index // _SQUARE_AREA // across * _SQUARE + index % _SQUARE_AREA // _SQUARE + top
            column = index // _SQUARE_AREA % across * _SQUARE + index % _SQUARE + left
            unit = self._units[block.row(row)]
            products = []
            for projection in range(len(sums)):
                first = projection * _TEAMS * _SQUARE_AREA
                by_layer = (self._load_float(index + first + layer * layer_size) for layer in range(self._layers))
                products.append(reduce(operator.add, by_layer) * unit)
            store(row, column, products)
        kernel.barrier()

    def _load_float(self, index: Value) -> Value:
        """Load one f32 from the workgroup memory, whose items have four."""
        word, *others = self._memory[index // _FLOATS_PER_ITEM].scalars()
        for position, other in enumerate(others, 1):
            word = (index % _FLOATS_PER_ITEM).equals(position).select(other, word)
        return word.bitcast(F32)
