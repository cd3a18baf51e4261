"""The product on cooperative matrices, for more than a few rows. Operands are f16, and sums are f32.

One launch turns the activations into f16, each row scaled by a power of two so that it cannot overflow. In the next, a
workgroup goes along the inputs in steps. In each, it unpacks a tile of weights and copies a tile of activations to
workgroup memory, and its subgroups multiply them. Meanwhile the loads for later steps are in flight.

A *line* is a row of either tile. A gate and its up projection take turns in the tile of weights.
"""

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
_FLOATS_PER_ITEM = 4
_ACTIVATION_BITS = 15
"""The largest f16 is just under 2**16."""
_SQUARE = 16
_TEAMS = 8
_MOST_WORDS_IN_FLIGHT = 32
"""Of weights, in a thread."""


@dataclass(frozen=True)
class TileShape:
    height: int
    lines: int
    """Of weights."""
    step: int
    """In runs."""
    down: int
    across: int
    """How the 8 teams of subgroups share the rows and the lines. If that leaves some over, they share the runs too."""
    most_stages: int
    """How many steps' loads can be in flight."""


FEW_ROWS = TileShape(height=16, lines=32, step=32, down=1, across=2, most_stages=4)
"""It waits on memory, so it has narrow blocks to fill the card, and long steps."""
MANY_ROWS = TileShape(height=64, lines=128, step=8, down=2, across=4, most_stages=1)


def suits_matrices(platform: Platform, outputs: Sequence[Output]) -> bool:
    """Whether the platform has cooperative matrices, and all the weights may be multiplied in f16."""
    formats = [projection.matrix.format for output in outputs for projection in output.projections]
    return bool(platform.matrix_size) and all(weight_codec(format).fits_f16 for format in formats)


def to_halves_kernel(name: str, platform: Platform, leading: Shape, width: int, epsilon: float | None) -> str:
    """(rows, [norm's weight]) -> (their runs as `pack_run` makes them, what a 1 stands for in each row)"""
    kernel = GpuKernel(name, platform, leading, WIDE_WORKGROUP)
    row = kernel.workgroup(0)
    runs = ceil_div(width, RUN)
    source = kernel.input_rows(width, item=widest_item(width))
    norm = None if epsilon is None else Norm(kernel.input(TensorType((width,)), source.item), epsilon)
    halves = kernel.output_rows(runs * _RUN_OF_HALVES.lanes, item=_RUN_OF_HALVES)
    units = kernel.output_rows()

    def weighted(numbers: list[Value], run: Value) -> list[Value]:
        return list(map(Value.__mul__, numbers, activation_run(norm.weight, width, 0, run))) if norm else numbers

    state = [kernel.code.constant(0.0, F32)] * 2
    with kernel.code.loop(kernel.thread, runs, kernel.threads, carry=state) as run:
        largest, squares = state
        numbers = activation_run(source, width, row, run)
        state[:] = largest.max(largest_magnitude(weighted(numbers, run))), dot(numbers, numbers, squares)
    largest, squares = state
    factor, unit = power_of_two_below(across_workgroup(kernel, largest, Value.max), _ACTIVATION_BITS)
    if norm:
        unit *= norm.factor(across_workgroup(kernel, squares, Value.__add__), width)

    with kernel.each(runs) as run:
        numbers = weighted(activation_run(source, width, row, run), run)
        halves[row * runs + run] = pack_run(platform, [number * factor for number in numbers])
    with kernel.each(1):
        units[row] = unit
    return kernel.finish(kernel.host_rows())


def matrix_tiles_kernel(
    name: str, platform: Platform, leading: Shape, outputs: Sequence[Output], shape: TileShape
) -> str:
    """(the results of `to_halves_kernel`, then the operands of `finish_matmul`) -> a result per output"""
    kernel = GpuKernel(name, platform, leading, WIDE_WORKGROUP)
    runs = ceil_div(first_matrix(outputs).inputs, RUN)
    halves = kernel.input_rows(runs * _RUN_OF_HALVES.lanes, item=_RUN_OF_HALVES)
    tiles = _Tiles(kernel, halves, kernel.input_rows(), runs, shape)
    return finish_matmul(kernel, tiles, outputs, platform.subgroup_size)


class _Tiles:
    """It works in *squares* of 16 x 16. If matrices are smaller, several subgroups share each square as a *team*."""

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
        """The activations and then the weights. At the end, the sums pass through it."""

        parts = _SQUARE // self._matrices.size
        subgroup = kernel.thread // kernel.platform.subgroup_size
        self._team = subgroup // parts**2
        self._top_in_square = subgroup // parts % parts * self._matrices.size
        self._left_in_square = subgroup % parts * self._matrices.size
        self._layers = _TEAMS // (shape.down * shape.across)
        """How many teams share a square's inputs."""
        self._tops = range(0, shape.height, shape.down * _SQUARE)
        self._lefts = range(0, shape.lines, shape.across * _SQUARE)
        """Of the first team's squares. The other teams' lie between."""

    def width(self, output: Output) -> int:
        return self._shape.lines

    def multiply(self, weights: Sequence[Weights], block: ResultBlock, store: Store) -> None:
        kernel, code, step = self._kernel, self._kernel.code, self._shape.step
        affordable = max(1, _MOST_WORDS_IN_FLIGHT // sum(each.run_words for each in weights))
        stages = min(self._shape.most_stages, affordable, ceil_div(self._runs, step))
        squares = len(self._tops) * len(self._lefts)
        count = len(weights) * squares
        state = [self._matrices.zeros()] * count
        for stage in range(stages):
            state += self._load(weights, block, code.index(stage * step))

        with code.loop(0, self._runs, stages * step, carry=state) as start:
            sums = [state[first : first + squares] for first in range(0, count, squares)]
            loaded = iter(state[count:])
            in_flight = []
            for stage in range(stages):
                first_run = start + stage * step
                self._store_activations(loaded, first_run, is_whole=self._runs % (stages * step) == 0)
                for at, each in enumerate(weights):
                    self._store_weights(each, loaded)
                    if at == len(weights) - 1:
                        in_flight += self._load(weights, block, first_run + stages * step)
                    kernel.barrier()
                    sums[at] = self._add_tile(sums[at])
                    kernel.barrier()
            state[:] = [*chain(*sums), *in_flight]

        for at, (top, left) in enumerate(product(self._tops, self._lefts)):
            self._finish_squares(state[at:count:squares], block, top, left, store)

    def _activation_tasks(self) -> list[tuple[Value, Value]]:
        """The rows and the runs of the tile that this thread copies."""
        step = self._shape.step
        tasks = (self._kernel.thread + first for first in range(0, self.height * step, self._kernel.threads))
        return [(task // step, task % step) for task in tasks]

    def _weight_task(self) -> tuple[Value, Value, Value]:
        """The panel, the quad and the run of the tile that this thread unpacks."""
        thread, step = self._kernel.thread, self._shape.step
        return thread // (QUADS * step), thread % QUADS, thread // QUADS % step

    def _load(self, weights: Sequence[Weights], block: ResultBlock, first_run: Value) -> list[Value]:
        """A step's activations, and for each projection the words of a group and of a run."""
        last = self._runs - 1
        loaded = [
            self._halves[block.row(down) * self._runs + (first_run + run).min(last)]
            for down, run in self._activation_tasks()
        ]
        panel, quad, run = self._weight_task()
        for each in weights:
            place = (block.first_panel + panel).min(each.matrix.type.size(0) - 1), quad, (first_run + run).min(last)
            loaded += each.load_group(*place) + each.load_run(*place)
        return loaded

    def _store_activations(self, loaded: Iterator[Value], first_run: Value, is_whole: bool) -> None:
        for down, run in self._activation_tasks():
            words = next(loaded).scalars()
            if not is_whole:
                words = [(first_run + run < self._runs).select(word, 0) for word in words]
            self._memory[down * self._stride + run] = words

    def _store_weights(self, weights: Weights, loaded: Iterator[Value]) -> None:
        platform = self._kernel.platform
        panel, quad, run = self._weight_task()
        group = list(islice(loaded, weights.group_words))
        words = list(islice(loaded, weights.run_words))
        if weights.has_half_codes and quantized_codec(weights.matrix.format).scale_number.element != BF16:
            scales = [as_halves(platform.pack_halves(scale, scale)) for scale in weights.scales(group) if scale]
            codes = weights.half_codes(group, words, quad)
            lines = [[as_word(pair * scale) for pair in pairs] for pairs, scale in zip(codes, scales, strict=True)]
        else:
            lines = [pack_run(platform, row.weights()) for row in weights.decode(group, words, quad)]
        first_line = panel * PANEL + quad * QUAD + self.height
        for at, line in enumerate(lines):
            self._memory[(first_line + at) * self._stride + run] = line

    def _add_tile(self, sums: list[Value]) -> list[Value]:
        matrices, shape, stride = self._matrices, self._shape, self._stride
        own_top = self._team // shape.across % shape.down * _SQUARE + self._top_in_square
        own_left = self._team % shape.across * _SQUARE + self._left_in_square + self.height
        runs = shape.step // self._layers
        first_run = self._team // (shape.down * shape.across) * runs
        sums = sums[:]
        with self._kernel.code.loop(0, runs, matrices.size // RUN, carry=sums) as run:
            rows = [
                matrices.load_left(self._memory, (own_top + top) * stride + first_run + run, stride)
                for top in self._tops
            ]
            columns = [
                matrices.load_right(self._memory, (own_left + left) * stride + first_run + run, stride)
                for left in self._lefts
            ]
            sums[:] = [
                matrices.multiply_add(*pair, old) for pair, old in zip(product(rows, columns), sums, strict=True)
            ]
        return sums

    def _finish_squares(self, sums: list[Value], block: ResultBlock, top: int, left: int, store: Store) -> None:
        """Store one square of every team. `sums` has it for each projection."""
        kernel, shape = self._kernel, self._shape
        area = _SQUARE**2
        for at, matrix in enumerate(sums):
            start = (self._team + at * _TEAMS) * area + self._top_in_square * _SQUARE + self._left_in_square
            self._matrices.store(matrix, self._memory, start // _FLOATS_PER_ITEM, _SQUARE // _FLOATS_PER_ITEM)
        kernel.barrier()
        layer = shape.down * shape.across * area
        with kernel.each(layer) as place:
            down = place // area // shape.across * _SQUARE + place % area // _SQUARE + top
            across = place // area % shape.across * _SQUARE + place % _SQUARE + left
            unit = self._units[block.row(down)]
            sides = [
                reduce(Value.__add__, (self._float(place + first + at * layer) for at in range(self._layers))) * unit
                for first in range(0, len(sums) * _TEAMS * area, _TEAMS * area)
            ]
            store(down, across, sides)
        kernel.barrier()

    def _float(self, index: Value) -> Value:
        word, *others = self._memory[index // _FLOATS_PER_ITEM].scalars()
        for at, other in enumerate(others, 1):
            word = (index % _FLOATS_PER_ITEM).equals(at).select(other, word)
        return word.bitcast(F32)
