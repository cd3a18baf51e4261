"""Everything that decides an artifact's weights, besides the source model."""

from typing import Literal

import msgspec

from qcompile.runtime.artifact.formats import FLOAT_PRECISIONS, Precision, WeightFormat, ZeroPoint
from qcompile.runtime.artifact.paging import CacheFormat

Method = Literal["rtn", "awq", "gptq"]
DEFAULT_GROUP_SIZE = 64


def default_head(precision: Precision, imported: str | None) -> Precision | None:
    return None if imported else precision if precision in FLOAT_PRECISIONS else "int8"


def default_cache(precision: Precision) -> CacheFormat:
    return "fp32" if precision == "fp32" else "fp16"


class Recipe(msgspec.Struct, frozen=True):
    precision: Precision
    group_size: int
    zero_point: ZeroPoint
    lm_head: Precision | None
    """None keeps an imported checkpoint's own."""
    kv_cache: CacheFormat
    method: Method = "rtn"
    calibration: str | None = None
    """The SHA-256 of the user's calibration text."""
    layers: tuple[tuple[str, Precision], ...] = ()
    """Patterns of names, and the precision of what they match."""
    bits_per_weight: float | None = None
    activations: Literal["fp8"] | None = None
    imported: str | None = None
    """The method of a checkpoint that was quantized elsewhere."""
    chat_template: str | None = None
    """The SHA-256 of a template that replaced the model's."""
    lora: str | None = None
    """The SHA-256 of the adapter that was merged."""

    def format(self, precision: Precision, inputs: int) -> WeightFormat:
        if precision in ("w8a8", "fp8"):
            return WeightFormat.per_row(precision, inputs)
        if precision == "nf4":
            return WeightFormat(precision, self.group_size, scale_type="e5m3")
        if precision in FLOAT_PRECISIONS:
            return WeightFormat(precision)
        return WeightFormat(precision, self.group_size, self.zero_point)

    @property
    def calibrates_blocks(self) -> bool:
        return self.method != "rtn" or bool(self.activations or (self.precision == "w8a8" and self.calibration))

    @property
    def needs_text(self) -> bool:
        return self.calibrates_blocks or self.bits_per_weight is not None

    def unusual_options(self) -> list[tuple[str, str]]:
        """Each option that is not the default and names no file, with its value, which is empty for a flag."""
        options = [
            ("method", self.method != "rtn" and self.method),
            ("group-size", self.group_size != DEFAULT_GROUP_SIZE and str(self.group_size)),
            ("symmetric", self.zero_point == "none" and ""),
            ("zero-point", self.zero_point == "float" and "float"),
            ("lm-head", self.lm_head != default_head(self.precision, self.imported) and self.lm_head),
            *(("layer", f"{pattern}={precision}") for pattern, precision in self.layers),
            ("bits-per-weight", self.bits_per_weight and f"{self.bits_per_weight:g}"),
            ("activations", self.activations),
            ("kv-cache", self.kv_cache != default_cache(self.precision) and self.kv_cache),
        ]
        return [(name, value) for name, value in options if isinstance(value, str)]

    def flags(self) -> list[str]:
        options = [("precision", self.precision), *self.unusual_options()]
        return [word for name, value in options for word in (f"--{name}", value) if word]
