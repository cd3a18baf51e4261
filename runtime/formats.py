"""How the numbers of one weight matrix are stored."""

from typing import Literal

import msgspec

Precision = Literal["int4", "int8", "fp16", "bf16", "fp32"]
ZeroPoint = Literal["int", "float", "none"]

PRECISION_BITS: dict[str, int] = {"int4": 4, "int8": 8, "fp16": 16, "bf16": 16, "fp32": 32}


class WeightFormat(msgspec.Struct, frozen=True):
    """An integer format means `weight = scale * (code - zero_point)`, with one pair per group of inputs.

    Codes are unsigned. A zero point of "none" is symmetric: it is `2 ** (bits - 1)`, and is not stored.
    A float format has no groups.
    """

    precision: Precision
    group_size: int = 0
    zero_point: ZeroPoint = "none"

    @property
    def bits(self) -> int:
        return PRECISION_BITS[self.precision]

    @property
    def is_quantized(self) -> bool:
        return self.group_size > 0

    def __str__(self) -> str:
        if not self.is_quantized:
            return self.precision
        kind = "symmetric" if self.zero_point == "none" else f"{self.zero_point} zero point"
        return f"{self.precision}, groups of {self.group_size}, {kind}"
