"""The inner loops of a matmul: some rows of activations times a block of panels, a register tile at a time.

Each output has its own lane and is summed input by input, or group by group, whatever the tile's shape.
A list that has an item for each row and panel of a tile goes row by row.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from qcompile.compiler.backends.cpu import winograd
from qcompile.compiler.backends.cpu.amx import TILE_PANELS, TILE_ROWS, TileUnit
from qcompile.compiler.backends.cpu.isa import PREFETCH_WORDS, Dot, InstructionSet, Quads
from qcompile.compiler.backends.cpu.kernel import Buffer, tiles
from qcompile.compiler.backends.cpu.panels import (
    INPUTS_PER_STEP,
    Factors,
    PackedPanel,
    Panel,
    StagedPanel,
    load_scales,
    multiplied_bits,
)
from qcompile.compiler.backends.cpu.tasks import FEW_ROWS
from qcompile.compiler.mlir.builder import F32, I8, I32, INDEX, Code, Index, Value
from qcompile.compiler.weights.activation_groups import RowForm
from qcompile.compiler.weights.codecs import weight_codec
from qcompile.compiler.weights.layout import PANEL, PackedMatrix, ceil_div

SPARE_ROWS = 3
"""How far a padded tile can reach past the last row."""
_LARGE_MATRIX = 1 << 20
"""With this many weights, unpacking them once less is worth the time to compile an instruction set's odd heights."""
_SHORT_PANEL_WORDS = 4096
"""Shorter panels are read one after another, as a single stream. Side by side, they come from memory more slowly."""


class _GroupProduct(NamedTuple):
    """What one group of inputs adds to the 16 results of one row and panel: `unscaled * scale`."""

    unscaled: Value
    """`dot(codes, activations) - zero_point * sum(activations)`, as f32."""
    scale: Value
    """The weights' scales times the activations' scale."""

    def add_to(self, total: Value) -> Value:
        return self.unscaled.fma(self.scale, total)


@dataclass(frozen=True, kw_only=True)
class PanelBlock:
    """Emits the product of some rows of activations with some neighbouring panels of one matrix."""

    isa: InstructionSet
    matrix: PackedMatrix
    weights: Buffer
    first_panel: Value
    panel_count: int
    activations: Buffer
    form: RowForm
    """The form of the activations. `activations.py` has their layout."""
    sources: Buffer | None
    """The row of `activations` that stands for each row, or None if they are in order."""
    first_row: Value
    row_count: Value
    products: Buffer
    """The result, `[projections, rows, columns]`. They are counted from the block's first. It has `SPARE_ROWS`."""
    projection: Index
    """The projection of `products` to write."""
    destination: Buffer | None
    """Rows of floats to prefetch meanwhile, which the products then go to."""

    @property
    def _code(self) -> Code:
        return self.weights.code

    @property
    def _group_size(self) -> int:
        return self.form.group_size

    @property
    def _groups(self) -> int:
        """The number of groups in a row of quantized activations."""
        return ceil_div(self.matrix.inputs, self._group_size)

    @property
    def _is_paired(self) -> bool:
        """Whether staged tiles take Winograd's inner product."""
        return self.isa.can_pair(self.matrix.format)

    @property
    def _pads_staged_tiles(self) -> bool:
        """Whether the last tile repeats a row. Most experts have rows left over, and few to share a second pass."""
        return self.matrix.experts > 0 and self.isa.staged_tile.rows <= SPARE_ROWS + 1

    def multiply(self, stage: Buffer, tile_unit: TileUnit | None) -> None:
        """Emit the whole product. If there are many rows of quantized activations, they go through `stage`."""
        code = self._code
        staged_rows = code.index(0)
        if self.panel_count == 1:  # Only a slice is so narrow, and it has hardly any rows.
            self._multiply_directly(staged_rows, panels_by_height={1: 1})
            return
        if self._group_size:
            has_many_rows = self.row_count > FEW_ROWS
            rows_left_over = 0 if self._pads_staged_tiles else self.row_count % self.isa.staged_tile.rows
            staged_rows = has_many_rows.select(self.row_count - rows_left_over, 0)
            if tile_unit:
                takes_tiles = has_many_rows & tile_unit.is_permitted
                with code.when(takes_tiles):
                    self._multiply_on_tiles(stage, tile_unit)
                staged_rows = takes_tiles.select(self.row_count, staged_rows)
                has_many_rows ^= takes_tiles
            with code.when(has_many_rows):
                self._multiply_staged(stage, staged_rows)
        self._multiply_directly(staged_rows, self._direct_tiles())

    def _direct_tiles(self) -> dict[int, int]:
        """Return the panels of a tile for few rows, for each number of rows that it can have."""
        matrix = self.matrix
        panels_by_height = self.isa.matmul_tiles
        if self._group_size:
            is_short = matrix.groups * matrix.record_words < _SHORT_PANEL_WORDS
            streamed = panels_by_height if is_short else self.isa.single_stream_heights
            panels_by_height = panels_by_height | dict.fromkeys(streamed, 1)
        if matrix.inputs * matrix.outputs >= _LARGE_MATRIX and matrix.format.bits < 8:
            return panels_by_height | dict.fromkeys(self.isa.odd_heights, 1)
        return panels_by_height

    def _multiply_directly(self, first: Value, panels_by_height: dict[int, int]) -> None:
        """Multiply the block's rows from `first` on, with the accumulators in registers throughout.

        This suits few rows, which wait on memory: the weights stream through the registers.
        """
        code = self._code
        end = self.row_count
        pads = 4 in panels_by_height and 3 not in panels_by_height
        if pads:  # Four rows, with the last one twice, cost less than two and then one.
            end += (end - first) % 4 // 3
        for height, row in tiles(code, first, end, heights=sorted(panels_by_height, reverse=True)):
            width = panels_by_height[height]
            with code.loop(0, self.panel_count, step=width) as panel:
                rows = self._tile_rows(row, height, padding=int(pads and height >= 4))
                panels = [panel + across for across in range(width)]
                totals = [code.constant(0.0, F32 * PANEL)] * (height * width)
                if self._group_size:
                    self._add_integers(totals, rows, panels)
                elif self.matrix.format.is_quantized:
                    self._add_minifloats(totals, rows, panels)
                else:
                    self._add_floats(totals, rows, panels)
                for place, total in zip(self._result_places(row, height, panel, width), totals, strict=True):
                    self.products.store(place, total)

    def _multiply_staged(self, stage: Buffer, row_count: Value) -> None:
        """Multiply the block's first `row_count` rows group by group, with the accumulators in `products`.

        This suits many rows, which wait on arithmetic: each group of weights is unpacked once for all of them.
        """
        code = self._code
        height, width = self.isa.staged_tile
        multiply_group = self._paired_products if self._is_paired else self._group_products
        with self._staged_groups(stage, row_count) as group, code.loop(0, row_count, step=height) as row:
            rows = self._tile_rows(row, height, padding=height - 1 if self._pads_staged_tiles else 0)
            # A narrow tile uses the same rows for several turns, which hides the wait for them.
            if width > 1 and not self.sources:
                self._prefetch_next_rows(rows, group)
            if self.destination:
                column = (self.first_panel % self.matrix.panels + group % self.panel_count) * PANEL
                for down in range(height):
                    self.destination.prefetch([self.first_row + row + down, column], from_memory=True)
            with code.loop(0, self.panel_count, step=width) as panel:
                panels = [StagedPanel(stage, panel + across) for across in range(width)]
                products = multiply_group(rows, panels, group)
                self._accumulate(self._result_places(row, height, panel, width), products)

    def _multiply_on_tiles(self, stage: Buffer, unit: TileUnit) -> None:
        """Multiply all the block's rows as `_multiply_staged` does, but with AMX for the integers.

        A turn of the loop gathers one tile's rows, multiplies the tile before, and scales the one before that. So no
        load waits for a store that has only just been made.
        """
        code = self._code
        tile_count = self.row_count.ceil_div(TILE_ROWS)
        unit.configure()
        with (
            self._staged_groups(stage, self.row_count) as group,
            code.loop(0, self.panel_count, step=TILE_PANELS) as panel,
        ):
            panels = [StagedPanel(stage, panel + across) for across in range(TILE_PANELS)]
            factors = [each.factors() for each in panels]
            with code.loop(0, tile_count + 2) as turn:
                with self._rows_of_tile(turn) as (row, row_in_tile):
                    (source_row,) = self._tile_rows(row, 1)
                    unit.set_row(
                        turn, row_in_tile, self.activations.load([source_row, group, 0], self._group_size // 4)
                    )
                with code.when((turn > 0) & (turn <= tile_count)):
                    unit.multiply(turn - 1, panels)
                with code.when(turn > 1), self._rows_of_tile(turn - 2) as (row, row_in_tile):
                    products = self._scaled(unit.dots(turn - 2, row_in_tile), self._tile_rows(row, 1), factors, group)
                    self._accumulate(self._result_places(row, 1, panel, TILE_PANELS), products)
        unit.release()

    @contextmanager
    def _rows_of_tile(self, tile: Value) -> Iterator[tuple[Value, Value]]:
        """Emit a loop over the rows that the block has in AMX's nth tile. Yield a row's place in each of the two."""
        first = tile * TILE_ROWS
        with self._code.loop(first, (first + TILE_ROWS).min(self.row_count)) as row:
            yield row, row - first

    @contextmanager
    def _staged_groups(self, stage: Buffer, row_count: Value) -> Iterator[Value]:
        """Clear the products of that many rows, and emit a loop that unpacks each group into the stage."""
        code = self._code
        with code.loop(0, row_count) as row:
            self.products.store([self.projection, row, 0], code.constant(0.0, F32 * (self.panel_count * PANEL)))
        with code.loop(0, self._groups) as group:
            with code.loop(0, self.panel_count) as panel:
                packed = self._packed_panel(panel, group, side_by_side=self.panel_count)
                StagedPanel(stage, panel).fill(packed, self._group_size, with_surplus=self._is_paired)
            yield group

    def _accumulate(self, places: Sequence[list[Index]], products: Iterator[_GroupProduct]) -> None:
        for place, product in zip(places, products, strict=True):
            self.products.store(place, product.add_to(self.products.load(place, PANEL)))

    def _tile_rows(self, row: Value, height: int, padding: int = 0) -> list[Value]:
        """Return the rows of `activations` in the tile that starts at that row of the block.

        Up to `padding` of them may lie past the block's last row, and then repeat it.
        """
        rows = [self.first_row + row + down for down in range(height)]
        for down in range(height - padding, height):
            rows[down] = rows[down].min(self.first_row + self.row_count - 1)
        return [self.sources.load([each]).to(INDEX) for each in rows] if self.sources else rows

    def _result_places(self, row: Value, height: int, panel: Value, width: int) -> list[list[Index]]:
        """Return where each of a tile's results goes in `products`."""
        places: list[list[Index]] = []
        for down in range(height):
            for across in range(width):
                places.append([self.projection, row + down, (panel + across) * PANEL])
        return places

    def _prefetch_next_rows(self, rows: Sequence[Value], group: Value) -> None:
        """Prefetch both ends of the group in the next tile's rows, which lie too far apart for the CPU to guess."""
        for row in rows:
            for word in (0, self._group_size // 4):
                self.activations.prefetch([row + len(rows), group, word])

    def _add_floats(self, totals: list[Value], rows: Sequence[Value], panels: Sequence[Value]) -> None:
        """Add a tile's products over all inputs, for weights that are not quantized."""
        with self._code.loop(0, self.matrix.inputs, carry=totals) as input:
            stored = [self.weights.load([self.first_panel + panel, input, 0], PANEL) for panel in panels]
            self._add_input(totals, rows, [weights.to(F32) for weights in stored], input)

    def _add_minifloats(self, totals: list[Value], rows: Sequence[Value], panels: Sequence[Value]) -> None:
        """Add a tile's products over all inputs, for codes that are 8-bit floats."""
        with self._code.loop(0, self.matrix.groups, carry=totals) as group:
            matrix_panels = [self.first_panel + panel for panel in panels]
            sums = self._minifloat_sums(rows, matrix_panels, group)
            scales = [load_scales(self.matrix, self.weights, panel, group) for panel in matrix_panels]
            for index, unscaled in enumerate(sums):
                totals[index] = unscaled.fma(scales[index % len(panels)], totals[index])

    def _minifloat_sums(self, rows: Sequence[Value], matrix_panels: Sequence[Value], group: Value) -> list[Value]:
        """Return a tile's products over one group of 8-bit floats, before their scales."""
        code = self._code
        group_size = self.matrix.format.group_size
        number = weight_codec(self.matrix.format).column_number
        assert number
        # Where a register holds more than 16 f16, two inputs are decoded together.
        inputs_per_load = math.gcd(self.isa.lanes // 8 or 1, group_size, self.matrix.inputs)
        words_per_input = PANEL // 4
        sums = [code.constant(0.0, F32 * PANEL)] * (len(rows) * len(matrix_panels))
        inputs_in_group = (code.index(self.matrix.inputs) - group * group_size).min(group_size)
        with code.loop(0, inputs_in_group, step=inputs_per_load, carry=sums) as input:
            decoded = []
            for panel in matrix_panels:
                first_word = input * words_per_input
                self.weights.prefetch([panel, group, first_word + PREFETCH_WORDS], from_memory=True)
                words = self.weights.load([panel, group, first_word], inputs_per_load * words_per_input)
                decoded.append(number.decode(words.bitcast(I8)).split(PANEL))
            for offset in range(inputs_per_load):
                weights = [panel_inputs[offset] for panel_inputs in decoded]
                self._add_input(sums, rows, weights, group * group_size + input + offset)
        return sums

    def _add_input(self, totals: list[Value], rows: Sequence[Value], weights: Sequence[Value], input: Value) -> None:
        """Add one input's products in f32. `weights` has a vector for each panel."""
        for down, row in enumerate(rows):
            activation = self.activations.load([row, input])
            for index, weight in enumerate(weights, start=down * len(weights)):
                totals[index] = weight.fma(activation, totals[index])

    def _add_integers(self, totals: list[Value], rows: Sequence[Value], panels: Sequence[Value]) -> None:
        """Add a tile's products over all inputs, for quantized activations."""
        with self._code.loop(0, self._groups, carry=totals) as group:
            packed = [self._packed_panel(panel, group, side_by_side=len(panels)) for panel in panels]
            for index, product in enumerate(self._group_products(rows, packed, group)):
                totals[index] = product.add_to(totals[index])

    def _packed_panel(self, panel: Value, group: Value, side_by_side: int) -> Panel:
        return PackedPanel(
            matrix=self.matrix,
            weights=self.weights,
            panel=self.first_panel + panel,
            activation_group=group,
            activation_group_size=self._group_size,
            isa=self.isa,
            signed_bytes=self.isa.dot_for(self.form).signed_bytes,
            panels_side_by_side=side_by_side,
        )

    def _group_products(self, rows: Sequence[Value], panels: Sequence[Panel], group: Value) -> Iterator[_GroupProduct]:
        """Return a tile's products over one group."""
        bits = multiplied_bits(self.matrix.format)
        dot = self.isa.dot_for(self.form)(
            self._code, lanes=self.isa.lanes, bits=bits, rows=len(rows), panels=len(panels), group_size=self._group_size
        )
        dots = self._integer_dots(dot, rows, panels, group)
        factors = [each.factors() for each in panels]
        if dot.centring:
            middle = float(dot.centring.middle_code)
            factors = [Factors(scale, minus_zero_point + middle) for scale, minus_zero_point in factors]
        return self._scaled(dots, rows, factors, group)

    def _paired_products(
        self, rows: Sequence[Value], panels: Sequence[StagedPanel], group: Value
    ) -> Iterator[_GroupProduct]:
        """Return what `_group_products` does, in fewer multiplications."""
        row_starts = [self.activations.load([row, group, self._group_size // 4 + 2]) for row in rows]
        sums = winograd.start_sums(row_starts, [panel.surplus() for panel in panels])
        with self._code.loop(0, self._group_size // INPUTS_PER_STEP, carry=sums) as step:
            activations = [self._activation_quads(row, group, step) for row in rows]
            winograd.add_products(sums, [panel.codes(step) for panel in panels], activations)
        return self._scaled(sums, rows, [panel.factors() for panel in panels], group)

    def _scaled(
        self, dots: Sequence[Value], rows: Sequence[Value], factors: Sequence[Factors], group: Value
    ) -> Iterator[_GroupProduct]:
        """Yield the products for a tile's dot products. Each is emitted only when it is asked for, beside its use."""
        remaining = iter(dots)
        code_words = self._group_size // 4
        for row in rows:
            row_scale = self.activations.load([row, group, code_words]).bitcast(F32)
            row_sum = self.activations.load([row, group, code_words + 1]).bitcast(F32)
            for scale, minus_zero_point in factors:
                unscaled = minus_zero_point.fma(row_sum, next(remaining).to(F32))
                yield _GroupProduct(unscaled=unscaled, scale=scale * row_scale)

    def _integer_dots(self, dot: Dot, rows: Sequence[Value], panels: Sequence[Panel], group: Value) -> list[Value]:
        """Return a tile's exact dot products of codes and activations over one group."""
        code = self._code
        run_length = dot.run_length
        dots: list[Value] = []
        for start in range(0, self._group_size, run_length):
            if dot.centring:
                start_word = self._group_size // 4 + 2 + start // run_length
                sums = dot.start([self.activations.load([row, group, start_word]) for row in rows])
            else:
                sums = dot.start([code.constant(0, I32)] * len(rows))
            with code.loop(start // INPUTS_PER_STEP, (start + run_length) // INPUTS_PER_STEP, carry=sums) as step:
                activations = [self._activation_quads(row, group, step) for row in rows]
                weights = [panel.codes(step) for panel in panels]
                dot.add(sums, weights, activations)
            run_dots = dot.finish(sums)
            if dots:
                run_dots = [earlier + latest for earlier, latest in zip(dots, run_dots, strict=True)]
            dots = run_dots
        return dots

    def _activation_quads(self, row: Value, group: Value, step: Value) -> Quads:
        """Load a group's nth eight activations."""
        first, second = (self.activations.load([row, group, step * 2 + half]) for half in range(2))
        return first, second
