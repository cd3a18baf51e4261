"""Reads packed weights straight into `mma`'s left operand. `compiler/weights/` has their layout.

The operand's 16 rows are a panel. Lane 4g + t takes the panel's rows 2g and 2g + 1, and run t of each chunk.
Loading and unpacking are separate, so that a kernel can keep many loads in flight.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from qcompile.compiler.backends.common.dispatch_groups import Output
from qcompile.compiler.backends.gpu.common.operands import BOTH_HALVES, PAIR_OF_64, PAIR_OF_1024, PAIRS, RUN
from qcompile.compiler.backends.gpu.tensor_cores import ptx
from qcompile.compiler.backends.gpu.tensor_cores.activations import CHUNK, CHUNKS_IN_STEP, STEP
from qcompile.compiler.backends.gpu.tensor_cores.warps import WarpKernel
from qcompile.compiler.mlir.builder import BF16, F16, Type, Value
from qcompile.compiler.weights.codecs import TableCodec, quantized_codec, weight_codec
from qcompile.compiler.weights.layout import PANEL, PackedMatrix, ceil_div
from qcompile.compiler.weights.numbers import NumberCodec
from qcompile.compiler.weights.planes import planes_of, run_from
from qcompile.compiler.weights.sub_blocks import sub_block_factors

Registers = list[Value]
Operands = tuple[list[Value], list[Value]]
"""The left operands of the two `mma` that multiply one chunk."""

_TWICE = (0x1010, 0x3232)
"""Selectors that repeat a word's low or its high half."""
_SIDE_BY_SIDE = (0x5410, 0x7632)
"""Selectors that pair the low or the high halves of two words."""
_HIGH_BYTES_OF_ROW = (0x4400, 0x5511)
"""Selectors that put the first or the second byte of two words into the high bytes of a pair."""
_EVEN_AND_ODD_BYTES = (0x5250, 0x5351)
"""Selectors that put a word's bytes 0 and 2, or 1 and 3, into the mantissas of `PAIR_OF_1024`."""
_SMALL_SCALE = 2.0**-10


def suits_tensor_cores(matrix: PackedMatrix) -> bool:
    """Whether `PanelReader` can read a matrix. fp32 would lose its digits, and a chunk must have one scale."""
    format = matrix.format
    codec = weight_codec(format)
    if not codec.has_tuned_kernels:
        return False
    if not format.is_quantized:
        return format.bits == 16
    return format.group_size % CHUNK == 0 or (codec.column_number is not None and matrix.groups == 1)


def operand_element(matrix: PackedMatrix) -> Type:
    """Return the type that `mma` multiplies a matrix in."""
    number = weight_codec(matrix.format).column_number
    return BF16 if number and number.element == BF16 else F16


def pair_halves(first: Value, second: Value, half: int) -> Value:
    """Return a word with the low halves of two words, or with their high halves."""
    return ptx.pick_bytes(first, second, _SIDE_BY_SIDE[half])


def fp8_pair(word: Value) -> Value:
    """Convert the high byte of each half, an e4m3, to an f16 in its codec's `unit`s."""
    return ((word >> 1) & 0x3F803F80) | (word & (0x80008000 - 2**32))


@dataclass(frozen=True)
class _Place:
    """The start of a chunk. What is known at compile time is kept apart, since a load adds a constant for free."""

    record: Value
    """The address of the record that holds the chunk."""
    input: Value
    """The chunk's first input, counted inside the record."""
    later_inputs: int = 0
    later_bytes: int = 0


@dataclass(frozen=True)
class _Chunk:
    """What a lane has loaded for one chunk."""

    codes: Registers
    scales: Registers
    zero_points: Registers
    multipliers: Registers


@dataclass(frozen=True)
class Loader:
    """Makes a step's loads: afresh, or, if a condition holds, into the registers of a step that has been used."""

    kernel: WarpKernel
    used: Iterator[Value] | None = None
    condition: Value | None = None

    def __call__(self, address: Value, size: int, offset: int) -> Registers:
        """Start a load of `size` bytes at `address + offset`."""
        if self.used is None or self.condition is None:
            return ptx.load(address, size, offset)
        registers = list(islice(self.used, ptx.words_in(size)))
        return ptx.reload(address, size, offset, registers, self.condition)


class PanelReader:
    """Reads one step of a panel at a time."""

    def __init__(self, matrix: PackedMatrix) -> None:
        format = matrix.format
        self.matrix = matrix
        self.element = operand_element(matrix)
        self.steps = ceil_div(matrix.inputs, STEP)
        self.panel_bytes = matrix.bytes // (matrix.panels * (matrix.experts or 1))
        self.has_nibble_integers = format.is_integer and format.bits == 4 and not format.sub_blocks
        self._format = format
        self._group_size = format.group_size or matrix.inputs
        self._codec = weight_codec(format)
        self._lies_in_columns = self._codec.column_number is not None
        self._planes = planes_of(format.bits) if format.is_integer and format.bits != format.field_bits else []
        self._code_registers = RUN if self._lies_in_columns else 2 * len(self._planes) or format.bits // 2
        self._chunk_registers = self._code_registers + bool(format.sub_blocks)
        self._scale_registers = ceil_div(format.scale_bits, 16) if format.is_quantized else 0
        self._group_registers = self._scale_registers + (format.zero_point != "none")
        step_is_in_one_group = self._group_size % STEP == 0 or self._group_size >= matrix.inputs
        self.groups_in_step = 1 if step_is_in_one_group else CHUNKS_IN_STEP
        self.registers = CHUNKS_IN_STEP * self._chunk_registers + self.groups_in_step * self._group_registers
        """How many registers `load` gives."""

    def load(self, loader: Loader, panel: Value, step: Value, later_panels: int = 0) -> Registers:
        """Start the loads for a step of the panel at this address, or of one that many after it.

        Past the last input they repeat earlier weights, which the caller must multiply by zero.
        """
        if self._group_size % STEP == 0:
            record, first = self._locate(panel, step.min(self.steps - 1) * STEP)
            places = [_Place(record, first, later_inputs=chunk * CHUNK) for chunk in range(CHUNKS_IN_STEP)]
        else:
            last_chunk = ceil_div(self.matrix.inputs, CHUNK) - 1
            places = []
            for chunk in range(CHUNKS_IN_STEP):
                chunk_in_row = (step * CHUNKS_IN_STEP + chunk).min(last_chunk)
                record, first = self._locate(panel, chunk_in_row * CHUNK)
                places.append(_Place(record, first))
        return self._load_step(loader, places, later_panels * self.panel_bytes)

    def load_later(self, loader: Loader, panel: Value, step: Value, later: int) -> Registers:
        """Start the loads for `step + later`, which must exist. In the usual layouts, they share `step`'s addresses."""
        if self.matrix.inputs % STEP or STEP < self._group_size < self.matrix.inputs:
            return self.load(loader, panel, step + later)
        record, first = self._locate(panel, step * STEP)
        places = []
        for input in (later * STEP, later * STEP + CHUNK):
            records, inputs = divmod(input, self._group_size)
            later_bytes = records * self.matrix.record_words * ptx.WORD_BYTES
            places.append(_Place(record, first, later_inputs=inputs, later_bytes=later_bytes))
        return self._load_step(loader, places, offset=0)

    def _load_step(self, loader: Loader, places: list[_Place], offset: int) -> Registers:
        """Load the codes of both chunks, and then the scales and zero points of each of their groups."""
        load_integers = self._load_planes if self._planes else self._load_vectors
        load_codes = self._load_columns if self._lies_in_columns else load_integers
        registers = []
        for place in places:
            registers += load_codes(loader, place, offset + place.later_bytes)
            if self._format.sub_blocks:
                registers += self._load_multipliers(loader, place, offset + place.later_bytes)
        for place in places[: self.groups_in_step]:
            registers += self._load_group(loader, place.record, offset + place.later_bytes)
        return registers

    def _locate(self, panel: Value, input: Value) -> tuple[Value, Value]:
        """Return the address of the record that holds an input, and the input's place in it."""
        if self._group_size >= self.matrix.inputs:
            return panel, input
        record = ptx.advance(panel, input // self._group_size, self.matrix.record_words * ptx.WORD_BYTES)
        return record, input % self._group_size

    def _load_vectors(self, loader: Loader, place: _Place, offset: int) -> Registers:
        """Load a word for each of the lane's rows, from each vector that its run has a part of."""
        size = 2 * ptx.WORD_BYTES
        input_bytes = PANEL * self._format.bits // 8
        run = place.input + loader.kernel.in_quad * RUN
        address = ptx.advance(place.record, run * input_bytes + loader.kernel.quad * size)
        offset += place.later_inputs * input_bytes
        registers = []
        for vector in range(self._format.bits // 4):
            registers += loader(address, size, offset + vector * PANEL * ptx.WORD_BYTES)
        return registers

    def _load_planes(self, loader: Loader, place: _Place, offset: int) -> Registers:
        """Load a word for each of the lane's rows, from the vector of each plane that holds its run."""
        size = 2 * ptx.WORD_BYTES
        input_bytes = PANEL * self._format.bits // 8
        start = place.input * input_bytes + loader.kernel.quad * size
        registers = []
        for plane in self._planes:
            vector = plane.vector_of(loader.kernel.in_quad * 2)
            address = ptx.advance(place.record, start + vector * (PANEL * ptx.WORD_BYTES))
            registers += loader(address, size, offset + place.later_inputs * input_bytes)
        return registers

    def _load_multipliers(self, loader: Loader, place: _Place, offset: int) -> Registers:
        """Load the multipliers of the lane's two rows, for the sub-block of its run."""
        traits = self._format.traits
        size = 2 * traits.multiplier_bits // 8
        stride = self.matrix.multipliers_words * ptx.WORD_BYTES
        sub_block = (place.input + loader.kernel.in_quad * RUN) // traits.sub_block
        address = ptx.advance(place.record, sub_block * stride + loader.kernel.quad * size)
        offset += self.matrix.multipliers_offset * ptx.WORD_BYTES + place.later_inputs // traits.sub_block * stride
        return loader(address, size, offset)

    def _load_columns(self, loader: Loader, place: _Place, offset: int) -> Registers:
        """Load the weights of the lane's two rows, for each input of its run."""
        size = 2 * self._format.bits // 8
        input_bytes = PANEL * self._format.bits // 8
        run = place.input + loader.kernel.in_quad * RUN
        registers = []
        for input_in_run in range(RUN):
            if self._group_size % CHUNK:
                input = (run + input_in_run).min(self._group_size - 1)
                later = 0
            else:
                input = run
                later = place.later_inputs + input_in_run
            address = ptx.advance(place.record, input * input_bytes + loader.kernel.quad * size)
            registers += loader(address, size, offset + later * input_bytes)
        return registers

    def _load_group(self, loader: Loader, record: Value, offset: int) -> Registers:
        """Load the scales of the lane's two rows, and then their zero points."""
        format = self._format
        if not format.is_quantized:
            return []
        fields = [(self.matrix.scale_offset, format.scale_bits)]
        if format.zero_point_bits:
            fields.append((self.matrix.zero_point_offset, format.zero_point_bits))
        registers = []
        for start, bits in fields:
            size = 2 * bits // 8
            address = ptx.advance(record, loader.kernel.quad, size)
            registers += loader(address, size, offset + start * ptx.WORD_BYTES)
        return registers

    def _chunk(self, registers: Sequence[Value], chunk: int) -> _Chunk:
        """Pick one chunk's registers out of those that `load` gave."""
        own = list(registers[chunk * self._chunk_registers :][: self._chunk_registers])
        group_start = CHUNKS_IN_STEP * self._chunk_registers + chunk % self.groups_in_step * self._group_registers
        group = list(registers[group_start:][: self._group_registers])
        return _Chunk(
            codes=own[: self._code_registers],
            scales=group[: self._scale_registers],
            zero_points=group[self._scale_registers :],
            multipliers=own[self._code_registers :],
        )

    def operands(self, kernel: WarpKernel, registers: Sequence[Value], chunk: int, *, scaled: bool) -> Operands:
        """Unpack the first or the second chunk of a step. Unless they are `scaled`, the caller applies `scales`."""
        loaded = self._chunk(registers, chunk)
        if self._planes:
            runs = [run_from(self._planes, loaded.codes[row::2], kernel.in_quad * 2) for row in range(2)]
            loaded = replace(loaded, codes=[word for pair in zip(*runs, strict=True) for word in pair])
        rows = [self._run(loaded, row) for row in range(2)]
        for row in range(2):
            if self._format.sub_blocks:
                rows[row] = self._in_sub_block(rows[row], loaded, row)
            elif scaled and self._format.is_quantized:
                for factor in self._scale_pairs(loaded, row):
                    rows[row] = [ptx.multiply_pairs(pair, factor) for pair in rows[row]]
        upper, lower = rows
        return [upper[0], lower[0], upper[1], lower[1]], [upper[2], lower[2], upper[3], lower[3]]

    def scales(self, registers: Sequence[Value], chunk: int) -> list[Value]:
        """Return the f32 scales of the lane's two rows, or none if `operands` gives finished weights."""
        is_finished = not self._format.is_quantized or self._format.sub_blocks
        return [] if is_finished else self._scales(self._chunk(registers, chunk))

    def _in_sub_block(self, pairs: list[Value], loaded: _Chunk, row: int) -> list[Value]:
        """Finish a row's run with the scale and the minimum of its sub-block, which the other lanes may not share."""
        item = loaded.multipliers[0] >> row * self._format.traits.multiplier_bits
        group_minimum = ptx.unpack_pair(loaded.zero_points[0])[row] if loaded.zero_points else None
        scale, minimum = sub_block_factors(self._format, item, self._scales(loaded)[row], group_minimum)
        pairs = [ptx.multiply_pairs(pair, ptx.pack_pair(scale, scale)) for pair in pairs]
        return [ptx.subtract_pairs(pair, ptx.pack_pair(minimum, minimum)) for pair in pairs] if minimum else pairs

    def _scales(self, loaded: _Chunk) -> list[Value]:
        codec = quantized_codec(self._format)
        number = codec.scale_number
        if number.f16_shift is None:
            scales = number.unpack_words(loaded.scales, ptx.unpack_pair)[:2]
        else:
            scales = ptx.unpack_pair(_f16_scales(loaded, number))
        return [codec.times_unit(scale) for scale in scales]

    def _scale_pairs(self, loaded: _Chunk, row: int) -> list[Value]:
        """Return pairs of f16 whose product is a row's scale.

        A scale that is no f16 takes two, or a small one would lose digits.
        """
        codec = quantized_codec(self._format)
        if codec.scale_number.f16_shift is not None and codec.unit == 1:
            return [ptx.pick_bytes(_f16_scales(loaded, codec.scale_number), 0, _TWICE[row])]
        scale = self._scales(loaded)[row]
        is_small = scale.apply("math.absf") < _SMALL_SCALE
        raised = is_small.select(scale * (1 / _SMALL_SCALE), scale)
        lowering = is_small.select(scale.like(_SMALL_SCALE), 1.0)
        return [ptx.pack_pair(raised, raised), ptx.pack_pair(lowering, lowering)]

    def _run(self, loaded: _Chunk, row: int) -> list[Value]:
        """Return one row's run as four pairs, without its scale."""
        codes = loaded.codes
        if isinstance(self._codec, TableCodec):
            return _table_run(self._codec.values, codes[row])
        if self._format.is_integer:
            return self._integer_run(loaded, row)
        if not self._format.is_quantized:
            return [pair_halves(codes[first], codes[second], row) for first, second in PAIRS]
        selector = _HIGH_BYTES_OF_ROW[row]
        return [fp8_pair(ptx.pick_bytes(codes[first], codes[second], selector)) for first, second in PAIRS]

    def _integer_run(self, loaded: _Chunk, row: int) -> list[Value]:
        """Return one row's codes minus their zero point. A code becomes an f16 by landing in a mantissa."""
        if self._format.field_bits == 4:
            words = [loaded.codes[row], loaded.codes[row] >> 8]
            low = [ptx.mask_and_set(word, 0x000F000F, PAIR_OF_1024) for word in words]
            high = [ptx.mask_and_set(word, 0x00F000F0, PAIR_OF_64) for word in words]
            return self._centred(low, loaded, row, PAIR_OF_1024) + self._centred(high, loaded, row, PAIR_OF_64)
        pairs = []
        for word in loaded.codes[row::2]:
            pairs += [ptx.pick_bytes(word, PAIR_OF_1024, selector) for selector in _EVEN_AND_ODD_BYTES]
        return self._centred(pairs, loaded, row, PAIR_OF_1024)

    def _centred(self, pairs: list[Value], loaded: _Chunk, row: int, base: int) -> list[Value]:
        """Turn `base + code` into `code - zero_point`."""
        bits = self._format.field_bits
        unit = BOTH_HALVES * (16 if base == PAIR_OF_64 else 1)
        subtrahends: list[Value | int]
        if self._format.zero_point == "none":
            subtrahends = [base + self._format.implied_zero_point * unit]
        elif self._format.zero_point == "int":
            point = (loaded.zero_points[0] >> bits * row) & (2**bits - 1)
            subtrahends = [point * unit + base]
        elif self._format.sub_blocks:  # Its minimum comes off after the scale.
            subtrahends = [base]
        else:
            subtrahends = [base, ptx.pick_bytes(loaded.zero_points[0], 0, _TWICE[row])]
        for subtrahend in subtrahends:
            pairs = [ptx.subtract_pairs(pair, subtrahend) for pair in pairs]
        return pairs


def step_registers(outputs: Sequence[Output]) -> int:
    """Return the most registers that an output needs for one step of one panel of each of its projections."""
    most = 0
    for output in outputs:
        readers = [PanelReader(projection.matrix) for projection in output.projections]
        most = max(most, sum(reader.registers for reader in readers))
    return most


def _f16_scales(loaded: _Chunk, number: NumberCodec) -> Value:
    """Return the two rows' scales as a pair of f16. They are f16 already, or bytes with some of an f16's bits."""
    (word,) = loaded.scales
    if number.f16_shift:
        return ptx.pick_bytes(word, 0, 0x4140) << number.f16_shift
    return word


def _table_run(values: Sequence[float], word: Value) -> list[Value]:
    """Look up each nibble's f16 a byte at a time, in tables that are the operands of `prmt`."""
    entries = np.array(values, "<f2").view(np.uint8)
    low_table = entries[0::2].copy().view("<u4").tolist()
    high_table = entries[1::2].copy().view("<u4").tolist()
    word = ptx.pick_bytes(word, 0, 0x3120)  # Its nibbles are now inputs 0, 4, 2, 6 and 1, 5, 3, 7.
    low_pairs = []
    high_pairs = []
    for nibbles in (word, word >> 16):
        in_eight = nibbles & 0x7777
        which_eight = ptx.mask_and_set(nibbles >> 1, 0x4444, 0x3210)
        low_bytes = _pick_of_sixteen(low_table, in_eight, which_eight)
        high_bytes = _pick_of_sixteen(high_table, in_eight, which_eight)
        low_pairs.append(ptx.pick_bytes(low_bytes, high_bytes, 0x6240))
        high_pairs.append(ptx.pick_bytes(low_bytes, high_bytes, 0x7351))
    return low_pairs + high_pairs


def _pick_of_sixteen(table: Sequence[int], in_eight: Value, which_eight: Value) -> Value:
    """Pick four bytes from a table of four words: from each eight of them, and then between the two."""
    from_first_eight = ptx.pick_bytes(table[0], table[1], in_eight)
    from_last_eight = ptx.pick_bytes(table[2], table[3], in_eight)
    return ptx.pick_bytes(from_first_eight, from_last_eight, which_eight)
