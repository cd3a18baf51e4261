"""The product for few rows on subgroups. It waits on memory, so it keeps many loads in flight, and has no barrier
until the end.

A workgroup takes one panel of each projection. Four neighbouring threads, one for each quad, form a *slice*. A slice
takes a *chunk* at a time: four runs of one group. Each of its threads loads its quad's weights for the whole chunk,
and prepares one run of the activations, which it hands to the other three by shuffles.

Where it can, it multiplies in pairs of f16. A chunk's activations are then scaled by a power of two to lie under 8,
and a sum in f16 has 16 terms, so it stays under 8 * 255 * 16 = 32,640. All further sums are f32.
"""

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
from qcompile.compiler.weights.layout import PANEL, ceil_div

ReadRun = Callable[[Value, Value], list[Value]]
"""Gives a row's activations in one run."""

_CHUNK = QUADS
"""In runs."""
_ACTIVATION_BITS = 3
_MOST_PREFETCHED_BITS = 4
"""With more bits to an input, over all projections, one chunk in flight is enough, and two would crowd registers."""


def suits_subgroups(platform: Platform, outputs: Sequence[Output]) -> bool:
    """A chunk must not straddle two groups."""
    matrices = [projection.matrix for output in outputs for projection in output.projections]
    return platform.has_subgroups and all(
        not each.format.is_quantized or each.groups == 1 or each.format.group_size % (_CHUNK * RUN) == 0
        for each in matrices
    )


def matvec_threads(inputs: int) -> int:
    """Short rows would leave most of a wide workgroup without a chunk."""
    return WIDE_WORKGROUP if inputs >= WIDE_WORKGROUP * RUN else THREADS


@dataclass(frozen=True)
class _Activations:
    """One row's part of a chunk."""

    runs: list[list[Value]]
    """Each has 8 f32, or 4 pairs of f16."""
    total: Value | None = None
    """In f32: their sum, for the zero points."""
    unit: Value | None = None
    """In f16: what a 1 stands for."""


class SubgroupMatvec:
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
        kernel = self._kernel
        slices = kernel.threads // QUADS
        first_chunk = kernel.thread // QUADS
        rounds = ceil_div(weights[0].runs, _CHUNK * slices)
        in_halves = all(each.has_half_codes for each in weights)
        add_chunk = self._add_in_halves if in_halves else self._add_in_floats
        prefetches = rounds > 1 and sum(each.matrix.format.bits for each in weights) <= _MOST_PREFETCHED_BITS

        count = len(weights) * self.height * QUAD
        state = [kernel.code.constant(0.0, F32)] * (count + self.height)
        if prefetches:
            state += self._load(weights, block, first_chunk)
        with kernel.code.loop(0, rounds, carry=state) as round:
            totals, squares, words = state[:count], state[count:][: self.height], state[count + self.height :]
            chunk = round * slices + first_chunk
            next_words = []
            if prefetches:
                next_words = self._load(weights, block, (round + 1).min(rounds - 1) * slices + first_chunk)
            else:
                words = self._load(weights, block, chunk)
            rows = []
            for down in range(self.height):
                inputs, squares[down] = self._own_run(weights, block.row(down), chunk, squares[down])
                rows.append(self._share_halves(inputs) if in_halves else self._share_floats(inputs))
            remaining = iter(words)
            for at, each in enumerate(weights):
                group = list(islice(remaining, each.group_words))
                runs = [list(islice(remaining, each.run_words)) for _ in range(_CHUNK)]
                own = slice(at * self.height * QUAD, (at + 1) * self.height * QUAD)
                totals[own] = add_chunk(each, group, runs, rows, totals[own])
            state[:] = totals + squares + next_words
        self._add_slices(state[:count], state[count:][: self.height], weights[0].matrix.inputs, store)

    def _runs_of(self, weights: Sequence[Weights], chunk: Value) -> tuple[Value, int]:
        """The chunk's first run, and the distance between its runs.

        If groups allow it, two neighbouring slices take turns, so that a cluster loads consecutive memory.
        """
        if all(each.runs_per_group % (2 * _CHUNK) == 0 for each in weights):
            return chunk // 2 * (2 * _CHUNK) + chunk % 2, 2
        return chunk * _CHUNK, 1

    def _load(self, weights: Sequence[Weights], block: ResultBlock, chunk: Value) -> list[Value]:
        """For each projection, the words of the chunk's group and then those of its runs."""
        last = weights[0].runs - 1
        first, distance = self._runs_of(weights, chunk)
        # Past the last run it loads any finite weights, since the activations there are zero.
        first = (first <= last).select(first, 0)
        words = []
        for each in weights:
            words += each.load_group(block.first_panel, self._quad, first)
            for later in range(0, _CHUNK * distance, distance):
                if each.runs_per_group % _CHUNK:
                    words += each.load_run(block.first_panel, self._quad, (first + later).min(last))
                else:
                    words += each.load_run(block.first_panel, self._quad, first, later)
        return words

    def _own_run(
        self, weights: Sequence[Weights], row: Value, chunk: Value, squares: Value
    ) -> tuple[list[Value], Value]:
        """Return this thread's activations, times the norm's weight, and `squares` with theirs added."""
        runs = weights[0].runs
        first, distance = self._runs_of(weights, chunk)
        run = first + self._quad * distance
        inputs = self._read(row, run.min(runs - 1))
        if runs % self._kernel.threads:
            inputs = [(run < runs).select(each, 0.0) for each in inputs]
        if not self._norm:
            return inputs, squares
        factors = activation_run(self._norm.weight, weights[0].matrix.inputs, 0, run.min(runs - 1))
        return list(map(Value.__mul__, inputs, factors)), dot(inputs, inputs, squares)

    def _from_each_thread(self, values: list[Value]) -> list[list[Value]]:
        """The values of the slice's four threads."""
        platform = self._kernel.platform
        first = platform.lane(self._kernel.code) & -QUADS
        return [[platform.shuffle(value, first + place) for value in values] for place in range(QUADS)]

    def _share_floats(self, inputs: list[Value]) -> _Activations:
        total = across_lanes(self._kernel, reduce(Value.__add__, inputs), Value.__add__, QUADS)
        return _Activations(self._from_each_thread(inputs), total=total)

    def _share_halves(self, inputs: list[Value]) -> _Activations:
        largest = across_lanes(self._kernel, largest_magnitude(inputs), Value.max, QUADS)
        factor, unit = power_of_two_below(largest, _ACTIVATION_BITS)
        words = pack_run(self._kernel.platform, [each * factor for each in inputs])
        return _Activations([list(map(as_halves, run)) for run in self._from_each_thread(words)], unit=unit)

    def _add_in_floats(
        self,
        weights: Weights,
        group: list[Value],
        runs: list[list[Value]],
        rows: list[_Activations],
        totals: list[Value],
    ) -> list[Value]:
        """Add a chunk's products to `totals`, which has a quad for each row."""
        sums = [self._kernel.code.constant(0.0, F32)] * len(totals) if group else totals[:]
        for place, words in enumerate(runs):
            for across, values in enumerate(weights.values(words)):
                for down, row in enumerate(rows):
                    sums[down * QUAD + across] = dot(values, row.runs[place], sums[down * QUAD + across])
        for across, (scale, point) in enumerate(
            zip(weights.scales(group), weights.zero_points(group, self._quad), strict=True)
        ):
            for down, row in enumerate(rows):
                at = down * QUAD + across
                if point and row.total:
                    sums[at] = (-point).fma(row.total, sums[at])
                if scale:
                    sums[at] = sums[at].fma(scale, totals[at])
        return sums

    def _add_in_halves(
        self,
        weights: Weights,
        group: list[Value],
        runs: list[list[Value]],
        rows: list[_Activations],
        totals: list[Value],
    ) -> list[Value]:
        """The same in f16."""
        codes = [weights.half_codes(group, words, self._quad) for words in runs]
        totals = totals[:]
        for across, scale in enumerate(weights.scales(group)):
            for down, row in enumerate(rows):
                assert scale and row.unit
                # A sum for each run rounds less than one long sum.
                sums = [product_sum(run[across], inputs) for run, inputs in zip(codes, row.runs, strict=True)]
                low, high = ((sums[0] + sums[1]) + (sums[2] + sums[3])).to(F32).scalars()
                totals[down * QUAD + across] = ((low + high) * scale).fma(row.unit, totals[down * QUAD + across])
        return totals

    def _add_slices(self, totals: list[Value], squares: list[Value], inputs: int, store: Store) -> None:
        """Each cluster adds its two slices. Then a cluster takes one number of the block, and adds all clusters."""
        kernel = self._kernel
        cluster = kernel.thread // CLUSTER
        lane = kernel.thread % CLUSTER
        totals = [total + kernel.platform.shuffle_xor(total, QUADS) for total in totals]
        with kernel.code.when(lane < QUADS):
            for at, total in enumerate(totals):
                field = self._quad * QUAD + (at // QUAD * PANEL + at % QUAD)
                self._sums[field * self._stride + cluster] = total
        if self._squares:
            squares = [across_lanes(kernel, each, Value.__add__) for each in squares]
            with kernel.code.when(lane.equals(0)):
                for down, each in enumerate(squares):
                    self._squares[cluster + down * self._clusters] = each
        kernel.barrier()

        numbers = self.height * PANEL
        with kernel.each(numbers * CLUSTER) as task:
            place = task // CLUSTER
            sides = [
                across_array(kernel, self._sums, (place + first) * self._stride, self._clusters, Value.__add__)
                for first in range(0, len(totals) * QUADS, numbers)
            ]
            if self._norm and self._squares:
                start = place // PANEL * self._clusters
                total = across_array(kernel, self._squares, start, self._clusters, Value.__add__)
                factor = self._norm.factor(total, inputs)
                sides = [side * factor for side in sides]
            with kernel.code.when(lane.equals(0)):
                store(place // PANEL, place % PANEL, sides)
