"""The weight formats, as an artifact describes them. `compiler/weights/codecs.py` packs and decodes each one."""

from dataclasses import dataclass
from typing import Literal

import msgspec

Precision = str
"""A key of `PRECISIONS`."""
ZeroPoint = Literal["int", "float", "none"]
ScaleType = Literal["fp16", "bf16", "fp32", "e5m3"]
"""e5m3 is an f16 without its sign and its last seven bits."""

SCALE_BITS: dict[ScaleType, int] = {"fp16": 16, "bf16": 16, "fp32": 32, "e5m3": 8}
_INTEGER_KERNEL_STEP = 32
"""How many inputs an integer kernel takes at a time."""


@dataclass(frozen=True, kw_only=True)
class PrecisionTraits:
    """What a precision is. Code asks for these traits, and never compares a precision's name."""

    kind: Literal["integer", "table", "minifloat", "float"]
    """What is stored for a weight: an unsigned integer, an index into a table, a small float, or the weight itself."""
    bits: int
    scale_type: ScaleType = "fp16"
    """The type of the scales that qcompile computes. An imported checkpoint keeps its own."""
    scale_per_row: bool = False
    """Whether a whole row shares a scale, whatever `--group-size` says."""
    smoothquant: bool = False
    """Whether calibration text is used for SmoothQuant."""
    widens_to: Precision | None = None
    """For an integer precision: the wider one that its most sensitive matrices get instead."""
    is_only_imported: bool = False
    """Whether only a checkpoint that has it already can be compiled to it."""
    sub_block: int = 0
    """How many inputs share small multipliers of their group's scale and minimum, or 0 if there are none."""
    multiplier_bits: int = 0
    """The bits of a sub-block's multipliers together."""

    @property
    def is_quantized(self) -> bool:
        return self.kind != "float"

    @property
    def takes_group_size(self) -> bool:
        return self.is_quantized and not self.scale_per_row and not self.is_only_imported

    @property
    def takes_zero_point(self) -> bool:
        return self.kind == "integer" and self.takes_group_size

    def fits_group(self, size: int) -> bool:
        """Whether a group of so many codes fills whole words, in each plane of bits."""
        return size % (8 if self.bits in (4, 8) else 32) == 0


def _in_sub_blocks(kind: Literal["integer", "table"], bits: int, inputs: int, multiplier_bits: int) -> PrecisionTraits:
    return PrecisionTraits(
        kind=kind, bits=bits, is_only_imported=True, sub_block=inputs, multiplier_bits=multiplier_bits
    )


PRECISIONS: dict[Precision, PrecisionTraits] = {
    "int2": PrecisionTraits(kind="integer", bits=2, scale_type="e5m3", widens_to="int4"),
    "int3": PrecisionTraits(kind="integer", bits=3, scale_type="e5m3", widens_to="int5"),
    "int4": PrecisionTraits(kind="integer", bits=4, widens_to="int6"),
    "int5": PrecisionTraits(kind="integer", bits=5, scale_type="e5m3", widens_to="int8"),
    "int6": PrecisionTraits(kind="integer", bits=6, scale_type="e5m3", widens_to="int8"),
    "int8": PrecisionTraits(kind="integer", bits=8),
    "w8a8": PrecisionTraits(kind="integer", bits=8, scale_type="fp32", scale_per_row=True, smoothquant=True),
    "fp8": PrecisionTraits(kind="minifloat", bits=8, scale_type="fp32", scale_per_row=True),
    "nf4": PrecisionTraits(kind="table", bits=4, scale_type="e5m3"),
    "mxfp4": PrecisionTraits(kind="table", bits=4, scale_type="e5m3", is_only_imported=True),
    "q2_k": _in_sub_blocks("integer", bits=2, inputs=16, multiplier_bits=8),
    "q3_k": _in_sub_blocks("integer", bits=3, inputs=16, multiplier_bits=8),
    "q4_k": _in_sub_blocks("integer", bits=4, inputs=32, multiplier_bits=16),
    "q5_k": _in_sub_blocks("integer", bits=5, inputs=32, multiplier_bits=16),
    "q6_k": _in_sub_blocks("integer", bits=6, inputs=16, multiplier_bits=8),
    "iq4_xs": _in_sub_blocks("table", bits=4, inputs=32, multiplier_bits=8),
    "iq4_nl": PrecisionTraits(kind="table", bits=4, is_only_imported=True),
    "fp16": PrecisionTraits(kind="float", bits=16),
    "bf16": PrecisionTraits(kind="float", bits=16),
    "fp32": PrecisionTraits(kind="float", bits=32),
}


def check_precision(precision: Precision) -> None:
    """Raise a `ValueError`, which msgspec reports as invalid input, if there is no such precision."""
    if precision not in PRECISIONS:
        raise ValueError(f"Invalid enum value {precision!r}")


class WeightFormat(msgspec.Struct, frozen=True):
    """How the numbers of one weight matrix are stored.

    A quantized format has a code for each weight, and a scale for each group of inputs. A float one has no groups.

    In an integer format `weight = scale * (code - zero_point)`, and codes are unsigned. A zero point of "none" is
    symmetric: it is `2 ** (bits - 1)`, and is not stored. In the others `weight = scale * value_of(code)`.
    A format with sub-blocks has a minimum in place of a float zero point: see `compiler/weights/sub_blocks.py`.
    """

    precision: Precision
    group_size: int = 0
    zero_point: ZeroPoint = "none"
    scale_type: ScaleType = "fp16"

    def __post_init__(self) -> None:
        check_precision(self.precision)

    @classmethod
    def per_row(
        cls, precision: Precision, inputs: int, zero_point: ZeroPoint = "none", scale_type: ScaleType = "fp32"
    ) -> "WeightFormat":
        """Return the format with one group for a whole row, padded if integer kernels multiply it."""
        padding = 0 if PRECISIONS[precision].kind == "minifloat" else -inputs % _INTEGER_KERNEL_STEP
        return cls(precision, group_size=inputs + padding, zero_point=zero_point, scale_type=scale_type)

    @property
    def traits(self) -> PrecisionTraits:
        return PRECISIONS[self.precision]

    @property
    def bits(self) -> int:
        return self.traits.bits

    @property
    def scale_bits(self) -> int:
        return SCALE_BITS[self.scale_type]

    @property
    def zero_point_bits(self) -> int:
        return {"none": 0, "int": self.field_bits, "float": 16}[self.zero_point]

    @property
    def field_bits(self) -> int:
        """The bits of the nibble or the byte that holds an integer zero point, or an unpacked code."""
        return 4 if self.bits <= 4 else 8

    @property
    def inputs_per_scale(self) -> int:
        return self.traits.sub_block or self.group_size

    @property
    def sub_blocks(self) -> int:
        """How many sub-blocks a group has, or 0."""
        return self.traits.sub_block and self.group_size // self.traits.sub_block

    @property
    def implied_zero_point(self) -> int:
        """The zero point when none is stored: the middle code of an integer format, and 0 in the others."""
        return 1 << (self.bits - 1) if self.is_integer else 0

    @property
    def is_quantized(self) -> bool:
        return self.traits.is_quantized

    @property
    def is_integer(self) -> bool:
        return self.traits.kind == "integer"

    def __str__(self) -> str:
        if not self.is_quantized or self.sub_blocks:
            return self.precision
        grouped = f"{self.precision}, groups of {self.group_size}"
        if not self.is_integer:
            return grouped
        symmetry = "symmetric" if self.zero_point == "none" else f"{self.zero_point} zero point"
        return f"{grouped}, {symmetry}"
