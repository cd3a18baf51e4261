"""Reads packed weights straight into `mma`'s left operand. `layout.py` has their layout.

The operand's 16 rows are a panel. Lane 4g + t takes the panel's rows 2g and 2g + 1, and run t of each chunk.
Loading and unpacking are separate, so that a kernel can keep many loads in flight.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from qcompile.compiler.backends.gpu.common.operands import PAIRS, RUN
from qcompile.compiler.backends.gpu.tensor_cores import ptx
from qcompile.compiler.backends.gpu.tensor_cores.activations import CHUNK, STEP
from qcompile.compiler.backends.gpu.tensor_cores.warps import WarpKernel
from qcompile.compiler.mlir.builder import BF16, F16, F32, Type, Value
from qcompile.compiler.weights.layout import E5M3_SHIFT, NF4_VALUES, PANEL, PackedMatrix, ceil_div
from qcompile.compiler.weights.numbers import FP8_UNIT

Registers = list[Value]
Operands = tuple[list[Value], list[Value]]
"""The left operands of the two `mma` that multiply one chunk."""

BOTH_HALVES = 0x10001
PAIR_OF_1024 = 0x6400 * BOTH_HALVES
"""An f16 whose last bit counts 1. A small integer becomes a float by landing in it."""
_PAIR_OF_64 = 0x5400 * BOTH_HALVES
"""The same for an integer that lies four bits higher."""
_TWICE = (0x1010, 0x3232)
"""Selectors that repeat a word's low or its high half."""
_SIDE_BY_SIDE = (0x5410, 0x7632)
"""Selectors that pair the low or the high halves of two words."""
_SMALL_SCALE = 2.0**-10


def suits_tensor_cores(matrix: PackedMatrix) -> bool:
    """fp32 would lose its digits, and a chunk must have one scale."""
    format = matrix.format
    if not format.is_quantized:
        return format.precision != "fp32"
    return format.group_size % CHUNK == 0 or (format.precision == "fp8" and matrix.groups == 1)


def operand_element(matrix: PackedMatrix) -> Type:
    return BF16 if matrix.format.precision == "bf16" else F16


def pair_halves(first: Value, second: Value, half: int) -> Value:
    return ptx.pick_bytes(first, second, _SIDE_BY_SIDE[half])


def fp8_pair(word: Value) -> Value:
    """The high byte of each half, an e4m3, as f16 in `FP8_UNIT`s."""
    return ((word >> 1) & 0x3F803F80) | (word & (0x80008000 - 2**32))


@dataclass(frozen=True)
class _Place:
    """Where a chunk starts. What is known at compile time is kept apart, since a load adds a constant for free."""

    record: Value
    input: Value
    """Inside the record."""
    later_inputs: int = 0
    later_bytes: int = 0


@dataclass(frozen=True)
class _Chunk:
    """What a lane has loaded for one chunk."""

    codes: Registers
    scales: Registers
    zero_points: Registers


@dataclass(frozen=True)
class Loader:
    """Makes a step's loads: afresh, or, if a condition holds, into the registers of a step that has been used."""

    kernel: WarpKernel
    used: Iterator[Value] | None = None
    condition: Value | None = None

    def __call__(self, address: Value, size: int, offset: int) -> Registers:
        if self.used is None or self.condition is None:
            return ptx.load(address, size, offset)
        return ptx.reload(address, size, offset, list(islice(self.used, max(1, size // 4))), self.condition)


class PanelReader:
    """Reads one step of a panel at a time."""

    def __init__(self, matrix: PackedMatrix) -> None:
        format = matrix.format
        self.matrix = matrix
        self.element = operand_element(matrix)
        self.steps = ceil_div(matrix.inputs, STEP)
        self.panel_bytes = matrix.bytes // (matrix.panels * (matrix.experts or 1))
        self._format = format
        self._group_size = format.group_size or matrix.inputs
        self._lies_in_columns = format.precision in ("fp8", "fp16", "bf16")
        self._code_registers = RUN if self._lies_in_columns else format.bits // 2
        self._scale_registers = ceil_div(format.scale_bits, 16) if format.is_quantized else 0
        self._group_registers = self._scale_registers + (format.zero_point != "none")
        self.groups_in_step = 1 if self._group_size % STEP == 0 or self._group_size >= matrix.inputs else 2
        self.registers = 2 * self._code_registers + self.groups_in_step * self._group_registers
        """How many `load` gives."""

    def load(self, loader: Loader, panel: Value, step: Value, later_panels: int = 0) -> Registers:
        """Start the loads for a step of the panel at this address, or of one that many after it.

        Past the last input they repeat earlier weights, which the caller must multiply by zero.
        """
        if self._group_size % STEP == 0:
            record, first = self._locate(panel, step.min(self.steps - 1) * STEP)
            places = [_Place(record, first, later_inputs=chunk * CHUNK) for chunk in range(2)]
        else:
            last_chunk = ceil_div(self.matrix.inputs, CHUNK) - 1
            places = [_Place(*self._locate(panel, (step * 2 + chunk).min(last_chunk) * CHUNK)) for chunk in range(2)]
        return self._load_step(loader, places, later_panels * self.panel_bytes)

    def load_later(self, loader: Loader, panel: Value, step: Value, later: int) -> Registers:
        """The same for `step + later`, which must exist. In the usual layouts, it shares `step`'s addresses."""
        if self.matrix.inputs % STEP or STEP < self._group_size < self.matrix.inputs:
            return self.load(loader, panel, step + later)
        record, first = self._locate(panel, step * STEP)
        places = []
        for input in (later * STEP, later * STEP + CHUNK):
            records, inputs = divmod(input, self._group_size)
            places.append(_Place(record, first, inputs, later_bytes=records * self.matrix.record_words * 4))
        return self._load_step(loader, places, 0)

    def _load_step(self, loader: Loader, places: list[_Place], offset: int) -> Registers:
        load_codes = self._load_columns if self._lies_in_columns else self._load_vectors
        registers = [word for place in places for word in load_codes(loader, place, offset + place.later_bytes)]
        for place in places[: self.groups_in_step]:
            registers += self._load_group(loader, place.record, offset + place.later_bytes)
        return registers

    def _locate(self, panel: Value, input: Value) -> tuple[Value, Value]:
        """The address of the record that holds an input, and the input's place in it."""
        if self._group_size >= self.matrix.inputs:
            return panel, input
        return ptx.advance(panel, input // self._group_size, self.matrix.record_words * 4), input % self._group_size

    def _load_vectors(self, loader: Loader, place: _Place, offset: int) -> Registers:
        """A word for each of the lane's rows, from each vector that its run has a part of."""
        input_bytes = PANEL * self._format.bits // 8
        address = ptx.advance(
            place.record, (place.input + loader.kernel.in_quad * RUN) * input_bytes + loader.kernel.quad * 8
        )
        offset += place.later_inputs * input_bytes
        return [
            word for vector in range(self._format.bits // 4) for word in loader(address, 8, offset + vector * PANEL * 4)
        ]

    def _load_columns(self, loader: Loader, place: _Place, offset: int) -> Registers:
        """For each input of the lane's run, the weights of its two rows."""
        size = 2 * self._format.bits // 8
        input_bytes = PANEL * self._format.bits // 8
        run = place.input + loader.kernel.in_quad * RUN
        registers = []
        for at in range(RUN):
            if self._group_size % CHUNK:
                input, later = (run + at).min(self._group_size - 1), 0
            else:
                input, later = run, place.later_inputs + at
            address = ptx.advance(place.record, input * input_bytes + loader.kernel.quad * size)
            registers += loader(address, size, offset + later * input_bytes)
        return registers

    def _load_group(self, loader: Loader, record: Value, offset: int) -> Registers:
        """The scales of the lane's two rows, and then their zero points."""
        if not self._format.is_quantized:
            return []
        matrix = self.matrix
        fields = [(matrix.scale_offset, self._format.scale_bits), (matrix.zero_point_offset, matrix.zero_point_bits)]
        registers = []
        for start, bits in fields:
            if size := 2 * bits // 8:
                registers += loader(ptx.advance(record, loader.kernel.quad, size), size, offset + start * 4)
        return registers

    def _chunk(self, registers: Sequence[Value], chunk: int) -> _Chunk:
        codes = registers[chunk * self._code_registers :][: self._code_registers]
        group_start = 2 * self._code_registers + chunk % self.groups_in_step * self._group_registers
        group = list(registers[group_start:][: self._group_registers])
        return _Chunk(list(codes), group[: self._scale_registers], group[self._scale_registers :])

    def operands(self, registers: Sequence[Value], chunk: int, *, scaled: bool) -> Operands:
        """Unpack the first or the second chunk of a step. Unless they are `scaled`, the caller applies `scales`."""
        loaded = self._chunk(registers, chunk)
        rows = [self._run(loaded, row) for row in range(2)]
        if scaled and self._format.is_quantized:
            for row in range(2):
                for factor in self._scale_pairs(loaded, row):
                    rows[row] = [ptx.multiply_pairs(pair, factor) for pair in rows[row]]
        upper, lower = rows
        return [upper[0], lower[0], upper[1], lower[1]], [upper[2], lower[2], upper[3], lower[3]]

    def scales(self, registers: Sequence[Value], chunk: int) -> list[Value]:
        """The f32 scales of the lane's two rows, or none if the weights are floats."""
        return self._scales(self._chunk(registers, chunk)) if self._format.is_quantized else []

    def _scales(self, loaded: _Chunk) -> list[Value]:
        if self._format.scale_type == "fp32":
            scales = [word.bitcast(F32) for word in loaded.scales]
        elif self._format.scale_type == "bf16":
            scales = [(loaded.scales[0] << 16).bitcast(F32), (loaded.scales[0] & -0x10000).bitcast(F32)]
        else:
            scales = ptx.unpack_pair(self._f16_scales(loaded))
        return [scale * FP8_UNIT for scale in scales] if self._format.precision == "fp8" else scales

    def _f16_scales(self, loaded: _Chunk) -> Value:
        (word,) = loaded.scales
        return ptx.pick_bytes(word, 0, 0x4140) << E5M3_SHIFT if self._format.scale_type == "e5m3" else word

    def _scale_pairs(self, loaded: _Chunk, row: int) -> list[Value]:
        """Factors whose product is a row's scale. One that is no f16 takes two, or a small one would lose digits."""
        if self._format.scale_type in ("fp16", "e5m3") and self._format.precision != "fp8":
            return [ptx.pick_bytes(self._f16_scales(loaded), 0, _TWICE[row])]
        scale = self._scales(loaded)[row]
        is_small = scale.apply("math.absf") < _SMALL_SCALE
        factors = is_small.select(scale * (1 / _SMALL_SCALE), scale), is_small.select(scale.like(_SMALL_SCALE), 1.0)
        return [ptx.pack_pair(factor, factor) for factor in factors]

    def _run(self, loaded: _Chunk, row: int) -> list[Value]:
        """One row's run as four pairs, without its scale."""
        codes = loaded.codes
        match self._format.precision:
            case "fp16" | "bf16":
                return [pair_halves(codes[first], codes[second], row) for first, second in PAIRS]
            case "fp8":
                selector = (0x4400, 0x5511)[row]
                return [fp8_pair(ptx.pick_bytes(codes[first], codes[second], selector)) for first, second in PAIRS]
            case "nf4":
                return _nf4_run(codes[row])
            case "int4":
                words = codes[row], codes[row] >> 8
                low = [ptx.mask_and_set(word, 0x000F000F, PAIR_OF_1024) for word in words]
                high = [ptx.mask_and_set(word, 0x00F000F0, _PAIR_OF_64) for word in words]
                return self._centred(low, loaded, row, PAIR_OF_1024) + self._centred(high, loaded, row, _PAIR_OF_64)
        pairs = [
            ptx.pick_bytes(word, PAIR_OF_1024, selector) for word in codes[row::2] for selector in (0x5250, 0x5351)
        ]
        return self._centred(pairs, loaded, row, PAIR_OF_1024)

    def _centred(self, pairs: list[Value], loaded: _Chunk, row: int, base: int) -> list[Value]:
        """Turn `base + code` into `code - zero_point`."""
        bits = self._format.bits
        unit = BOTH_HALVES * (16 if base == _PAIR_OF_64 else 1)
        subtrahends: list[Value | int]
        if self._format.zero_point == "none":
            subtrahends = [base + 2 ** (bits - 1) * unit]
        elif self._format.zero_point == "int":
            subtrahends = [((loaded.zero_points[0] >> bits * row) & (2**bits - 1)) * unit + base]
        else:
            subtrahends = [base, ptx.pick_bytes(loaded.zero_points[0], 0, _TWICE[row])]
        for subtrahend in subtrahends:
            pairs = [ptx.subtract_pairs(pair, subtrahend) for pair in pairs]
        return pairs


def _nf4_run(word: Value) -> list[Value]:
    """Look up each nibble's f16 a byte at a time, in tables that are the operands of `prmt`."""
    entries = np.array(NF4_VALUES, "<f2").view(np.uint8)
    tables = [entries[byte::2].copy().view("<u4").tolist() for byte in range(2)]
    word = ptx.pick_bytes(word, 0, 0x3120)  # Its nibbles are now inputs 0, 4, 2, 6 and 1, 5, 3, 7.
    low_pairs, high_pairs = [], []
    for nibbles in (word, word >> 16):
        in_eight = nibbles & 0x7777
        which_eight = ptx.mask_and_set(nibbles >> 1, 0x4444, 0x3210)
        low_bytes, high_bytes = (
            ptx.pick_bytes(
                ptx.pick_bytes(table[0], table[1], in_eight), ptx.pick_bytes(table[2], table[3], in_eight), which_eight
            )
            for table in tables
        )
        low_pairs.append(ptx.pick_bytes(low_bytes, high_bytes, 0x6240))
        high_pairs.append(ptx.pick_bytes(low_bytes, high_bytes, 0x7351))
    return low_pairs + high_pairs
