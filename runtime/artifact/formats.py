"""How the numbers of one weight matrix are stored."""

from typing import Literal

import msgspec

Precision = Literal["int4", "int8", "w8a8", "fp8", "nf4", "fp16", "bf16", "fp32"]
ZeroPoint = Literal["int", "float", "none"]
ScaleType = Literal["fp16", "bf16", "fp32", "e5m3"]
"""e5m3 is an f16 without its sign and its last seven bits."""

PRECISION_BITS = {"int4": 4, "int8": 8, "w8a8": 8, "fp8": 8, "nf4": 4, "fp16": 16, "bf16": 16, "fp32": 32}
FLOAT_PRECISIONS = ("fp16", "bf16", "fp32")


class WeightFormat(msgspec.Struct, frozen=True):
    """A quantized format has a code for each weight, and a scale for each group of inputs. A float one has no groups.

    In an integer format `weight = scale * (code - zero_point)`, and codes are unsigned. A zero point of "none" is
    symmetric: it is `2 ** (bits - 1)`, and is not stored. In fp8 and nf4 `weight = scale * value_of(code)`.
    """

    precision: Precision
    group_size: int = 0
    zero_point: ZeroPoint = "none"
    scale_type: ScaleType = "fp16"

    @classmethod
    def per_row(
        cls, precision: Precision, inputs: int, zero_point: ZeroPoint = "none", scale_type: ScaleType = "fp32"
    ) -> "WeightFormat":
        """One group for a whole row. Integer kernels take 32 inputs at a time, so theirs is padded to that."""
        return cls(precision, inputs if precision == "fp8" else inputs + -inputs % 32, zero_point, scale_type)

    @property
    def bits(self) -> int:
        return PRECISION_BITS[self.precision]

    @property
    def scale_bits(self) -> int:
        return 8 if self.scale_type == "e5m3" else PRECISION_BITS[self.scale_type]

    @property
    def is_quantized(self) -> bool:
        return self.precision not in FLOAT_PRECISIONS

    @property
    def is_integer(self) -> bool:
        return self.precision in ("int4", "int8", "w8a8")

    def __str__(self) -> str:
        if not self.is_integer:
            return f"{self.precision}, groups of {self.group_size}" if self.is_quantized else self.precision
        kind = "symmetric" if self.zero_point == "none" else f"{self.zero_point} zero point"
        return f"{self.precision}, groups of {self.group_size}, {kind}"
