"""The matmul for few rows on subgroups.

It waits on memory, so it keeps many loads in flight, and has no barrier until the end. `common/operands.py` defines
runs and quads.

A workgroup takes one panel of each projection. Four neighbouring threads, one for each quad, form a *slice*. A slice
takes a *chunk* at a time: four runs of one group. Each of its threads loads its quad's weights for the whole chunk,
and prepares one run of the activations, which it hands to the other three by shuffles.

Where it can, it multiplies in pairs of f16. A chunk's activations are then scaled by a power of two to lie under 8,
and a sum in f16 has 16 terms, so it stays under 8 * 255 * 16 = 32,640. All further sums are f32.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import islice

from qcompile.compiler.backends.common.dispatch_groups import Output
from qcompile.compiler.backends.gpu.common.kernel import THREADS, GpuKernel
from qcompile.compiler.backends.gpu.common.operands import QUAD, QUADS, RUN, Weights, activation_run, pack_run
from qcompile.compiler.backends.gpu.common.platforms import Platform
from qcompile.compiler.backends.gpu.common.products import ResultBlock, Store
from qcompile.compiler.backends.gpu.common.words import as_halves, power_of_two_below
from qcompile.compiler.backends.gpu.portable.matvec import Norm, dot, product_sum
from qcompile.compiler.backends.gpu.subgroups.clusters import (
    CLUSTER,
    WIDE_WORKGROUP,
    across_array,
    across_lanes,
    largest_magnitude,
)
from qcompile.compiler.mlir.builder import F32, Value
from qcompile.compiler.weights.layout import PANEL, PackedMatrix, ceil_div

ReadRun = Callable[[Value, Value], list[Value]]
"""A function that takes a row and a run, and returns the 8 activations there."""

_RUNS_IN_CHUNK = QUADS
_ACTIVATION_BITS = 3
"""Activations in f16 lie under 2 to this power."""
_MOST_PREFETCHED_BITS = 4
"""The most bits to an input, over all projections, at which the next chunk is loaded early.

With more, one chunk in flight is enough, and two would crowd the registers.
"""


def suits_subgroups(platform: Platform, outputs: Sequence[Output]) -> bool:
    """Whether the platform has subgroups, and no chunk of these weights straddles two groups."""
    matrices = [projection.matrix for output in outputs for projection in output.projections]
    return platform.has_subgroups and all(_has_one_scale_per_chunk(matrix) for matrix in matrices)


def _has_one_scale_per_chunk(matrix: PackedMatrix) -> bool:
    if not matrix.format.is_quantized or matrix.groups == 1:
        return True
    return matrix.format.group_size % (_RUNS_IN_CHUNK * RUN) == 0


def matvec_threads(inputs: int) -> int:
    """Return the size of a workgroup. Short rows would leave most of a wide one without a chunk."""
    return WIDE_WORKGROUP if inputs >= WIDE_WORKGROUP * RUN else THREADS


@dataclass(frozen=True)
class _Activations:
    """One row's activations in a chunk."""

    runs: list[list[Value]]
    """The four runs, each as 8 f32 or as 4 pairs of f16."""
    total: Value | None = None
    """The sum of all four, which the zero points need. Only activations in f32 have it."""
    unit: Value | None = None
    """What a 1 stands for. Only activations in f16 have it."""


@dataclass(frozen=True)
class _WeightChunk:
    """The words that a thread has loaded for its quad, in one chunk of one projection."""

    weights: Weights
    group: list[Value]
    """The scales and zero points."""
    runs: list[list[Value]]


class SubgroupMatvec:
    """The `Product` for blocks of `height` rows and one panel. Given a norm, it applies that to the rows first."""

    def __init__(
        self, kernel: GpuKernel, read: ReadRun, height: int, norm: Norm | None, outputs: Sequence[Output]
    ) -> None:
        self.height = height
        self._kernel = kernel
        self._read = read
        self._norm = norm
        self._quad = kernel.thread % QUADS
        self._clusters = kernel.threads // CLUSTER
        self._stride = self._clusters + 1  # Spreads the sums over the banks.
        projections = max(len(output.projections) for output in outputs)
        self._sums = kernel.shared(projections * height * PANEL * self._stride)
        self._squares = kernel.shared(height * self._clusters) if norm else None

    def width(self, output: Output) -> int:
        return PANEL

    def multiply(self, weights: Sequence[Weights], block: ResultBlock, store: Store) -> None:
        """Emit the loop over the chunks, in which each slice takes one in each round, and then add up the slices."""
        kernel = self._kernel
        slices = kernel.threads // QUADS
        first_chunk = kernel.thread // QUADS
        rounds = ceil_div(weights[0].runs, _RUNS_IN_CHUNK * slices)
        bits_per_input = sum(projection.matrix.format.bits for projection in weights)
        prefetches = rounds > 1 and bits_per_input <= _MOST_PREFETCHED_BITS

        # The loop carries the totals `[projections, rows, 4]`, each row's sum of squares, and any prefetched words.
        first_square = len(weights) * self.height * QUAD
        first_word = first_square + self.height
        state = [kernel.code.constant(0.0, F32)] * first_word
        if prefetches:
            state += self._load(weights, block, first_chunk)
        with kernel.code.loop(0, rounds, carry=state) as round:
            totals = state[:first_square]
            squares = state[first_square:first_word]
            chunk = round * slices + first_chunk
            if prefetches:
                words = state[first_word:]
                next_chunk = (round + 1).min(rounds - 1) * slices + first_chunk
                next_words = self._load(weights, block, next_chunk)
            else:
                words = self._load(weights, block, chunk)
                next_words = []
            self._add_chunk(_split_words(weights, words), block, chunk, totals, squares)
            state[:] = totals + squares + next_words

        cluster = kernel.thread // CLUSTER
        lane = kernel.thread % CLUSTER
        self._share_sums(cluster, lane, totals=state[:first_square], squares=state[first_square:first_word])
        self._add_clusters(len(weights), weights[0].matrix.inputs, lane, store)

    def _runs_of(self, weights: Sequence[Weights], chunk: Value) -> tuple[Value, int]:
        """Return a chunk's first run, and the distance between its runs.

        If groups allow it, two neighbouring slices take turns, so that a cluster loads consecutive memory.
        """
        if all(projection.runs_per_group % (2 * _RUNS_IN_CHUNK) == 0 for projection in weights):
            return chunk // 2 * (2 * _RUNS_IN_CHUNK) + chunk % 2, 2
        return chunk * _RUNS_IN_CHUNK, 1

    def _load(self, weights: Sequence[Weights], block: ResultBlock, chunk: Value) -> list[Value]:
        """Load a chunk's weights: for each projection, the words of its group and then those of its runs."""
        last_run = weights[0].runs - 1
        first_run, distance = self._runs_of(weights, chunk)
        # Past the last run it loads any finite weights, since the activations there are zero.
        first_run = (first_run <= last_run).select(first_run, 0)
        words = []
        for projection in weights:
            words += projection.load_group(block.first_panel, self._quad, first_run)
            for later in range(0, _RUNS_IN_CHUNK * distance, distance):
                if projection.runs_per_group % _RUNS_IN_CHUNK:
                    words += projection.load_run(block.first_panel, self._quad, (first_run + later).min(last_run))
                else:
                    words += projection.load_run(block.first_panel, self._quad, first_run, later)
        return words

    def _add_chunk(
        self, loaded: list[_WeightChunk], block: ResultBlock, chunk: Value, totals: list[Value], squares: list[Value]
    ) -> None:
        """Add a chunk's products to `totals`, and with a norm its squared activations to `squares`."""
        weights = [projection.weights for projection in loaded]
        in_halves = all(projection.has_half_codes for projection in weights)
        rows = []
        for row in range(self.height):
            inputs, squares[row] = self._own_run(weights, block.row(row), chunk, squares[row])
            rows.append(self._share_halves(inputs) if in_halves else self._share_floats(inputs))

        add_products = self._add_in_halves if in_halves else self._add_in_floats
        per_projection = self.height * QUAD
        for number, projection in enumerate(loaded):
            own = slice(number * per_projection, (number + 1) * per_projection)
            totals[own] = add_products(projection, rows, totals[own])

    def _own_run(
        self, weights: Sequence[Weights], row: Value, chunk: Value, squares: Value
    ) -> tuple[list[Value], Value]:
        """Return this thread's activations, times the norm's weight, and `squares` with theirs added."""
        runs = weights[0].runs
        first_run, distance = self._runs_of(weights, chunk)
        run = first_run + self._quad * distance
        inputs = self._read(row, run.min(runs - 1))
        if runs % self._kernel.threads:
            inputs = [(run < runs).select(number, 0.0) for number in inputs]
        if not self._norm:
            return inputs, squares
        factors = activation_run(self._norm.weight, weights[0].matrix.inputs, 0, run.min(runs - 1))
        weighted = [number * factor for number, factor in zip(inputs, factors, strict=True)]
        return weighted, dot(inputs, inputs, squares)

    def _from_each_thread(self, values: list[Value]) -> list[list[Value]]:
        """Return the `values` of each of the slice's four threads."""
        platform = self._kernel.platform
        first_lane = platform.lane(self._kernel.code) & -QUADS
        by_thread = []
        for thread in range(QUADS):
            by_thread.append([platform.shuffle(value, first_lane + thread) for value in values])
        return by_thread

    def _share_floats(self, inputs: list[Value]) -> _Activations:
        """Give each thread of the slice all four runs in f32, given its own."""
        total = across_lanes(self._kernel, reduce(operator.add, inputs), operator.add, lanes=QUADS)
        return _Activations(runs=self._from_each_thread(inputs), total=total)

    def _share_halves(self, inputs: list[Value]) -> _Activations:
        """Give each thread of the slice all four runs in f16, given its own in f32."""
        largest = across_lanes(self._kernel, largest_magnitude(inputs), Value.max, lanes=QUADS)
        factor, unit = power_of_two_below(largest, _ACTIVATION_BITS)
        own_words = pack_run(self._kernel.platform, [number * factor for number in inputs])
        runs = []
        for words in self._from_each_thread(own_words):
            runs.append([as_halves(word) for word in words])
        return _Activations(runs=runs, unit=unit)

    def _add_in_floats(self, chunk: _WeightChunk, rows: list[_Activations], totals: list[Value]) -> list[Value]:
        """Return `totals`, which is `[rows, 4]`, plus a chunk's products in f32."""
        weights = chunk.weights
        # Quantized weights are summed apart from the totals, since their scale applies only to this chunk.
        sums = [self._kernel.code.constant(0.0, F32)] * len(totals) if chunk.group else totals[:]
        for run, words in enumerate(chunk.runs):
            for column, values in enumerate(weights.values(words)):
                for row, activations in enumerate(rows):
                    index = row * QUAD + column
                    sums[index] = dot(values, activations.runs[run], sums[index])

        scales = weights.scales(chunk.group)
        zero_points = weights.zero_points(chunk.group, self._quad)
        for column, (scale, zero_point) in enumerate(zip(scales, zero_points, strict=True)):
            for row, activations in enumerate(rows):
                index = row * QUAD + column
                if zero_point and activations.total:
                    sums[index] = (-zero_point).fma(activations.total, sums[index])
                if scale:
                    sums[index] = sums[index].fma(scale, totals[index])
        return sums

    def _add_in_halves(self, chunk: _WeightChunk, rows: list[_Activations], totals: list[Value]) -> list[Value]:
        """Return `totals`, which is `[rows, 4]`, plus a chunk's products in f16."""
        codes = [chunk.weights.half_codes(chunk.group, words, self._quad) for words in chunk.runs]
        totals = totals[:]
        for column, scale in enumerate(chunk.weights.scales(chunk.group)):
            for row, activations in enumerate(rows):
                assert scale and activations.unit
                # A sum for each run rounds less than one long sum.
                sums = [product_sum(run[column], inputs) for run, inputs in zip(codes, activations.runs, strict=True)]
                pair = (sums[0] + sums[1]) + (sums[2] + sums[3])
                low, high = pair.to(F32).scalars()
                index = row * QUAD + column
                totals[index] = ((low + high) * scale).fma(activations.unit, totals[index])
        return totals

    def _share_sums(self, cluster: Value, lane: Value, totals: list[Value], squares: list[Value]) -> None:
        """Make each cluster add its two slices, and leave the sums in workgroup memory."""
        kernel = self._kernel
        totals = [total + kernel.platform.shuffle_xor(total, QUADS) for total in totals]
        with kernel.code.when(lane < QUADS):
            for index, total in enumerate(totals):
                row, column = divmod(index, QUAD)  # The rows of all projections are counted through.
                number = self._quad * QUAD + (row * PANEL + column)
                self._sums[number * self._stride + cluster] = total
        if self._squares:
            squares = [across_lanes(kernel, row_squares, operator.add) for row_squares in squares]
            with kernel.code.when(lane.equals(0)):
                for row, row_squares in enumerate(squares):
                    self._squares[cluster + row * self._clusters] = row_squares
        kernel.barrier()

    def _add_clusters(self, projections: int, inputs: int, lane: Value, store: Store) -> None:
        """Make a cluster take one number of the block at a time, add up all clusters' sums for it, and store it."""
        kernel = self._kernel
        numbers = self.height * PANEL
        with kernel.each(numbers * CLUSTER) as task:
            number = task // CLUSTER
            products = []
            for projection in range(projections):
                start = (number + projection * numbers) * self._stride
                products.append(across_array(kernel, self._sums, start, self._clusters, operator.add))
            if self._norm and self._squares:
                start = number // PANEL * self._clusters
                squares = across_array(kernel, self._squares, start, self._clusters, operator.add)
                factor = self._norm.factor(squares, inputs)
                products = [product * factor for product in products]
            with kernel.code.when(lane.equals(0)):
                store(number // PANEL, number % PANEL, products)


def _split_words(weights: Sequence[Weights], words: list[Value]) -> list[_WeightChunk]:
    """Sort the words that `SubgroupMatvec._load` gave by projection."""
    remaining = iter(words)
    chunks = []
    for projection in weights:
        group = list(islice(remaining, projection.group_words))
        runs = [list(islice(remaining, projection.run_words)) for _ in range(_RUNS_IN_CHUNK)]
        chunks.append(_WeightChunk(weights=projection, group=group, runs=runs))
    return chunks
