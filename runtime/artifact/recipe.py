"""Everything that decides an artifact's weights, besides the source model."""

from typing import Literal

import msgspec

from qcompile.runtime.artifact.formats import PRECISIONS, Precision, WeightFormat, ZeroPoint, check_precision
from qcompile.runtime.artifact.paging import CacheFormat, check_cache_format

Method = Literal["rtn", "awq", "gptq", "best"]
Task = Literal["generate", "embed", "rerank"]
DEFAULT_GROUP_SIZE = 64


def default_head(precision: Precision) -> Precision:
    """Return the usual precision of the head and the embedding."""
    return "int8" if PRECISIONS[precision].is_quantized else precision


def default_cache(precision: Precision) -> CacheFormat:
    """Return the KV cache's format without `--kv-cache`: 16 bits, unless the weights have more."""
    return "fp32" if PRECISIONS[precision].bits > 16 else "fp16"


class Recipe(msgspec.Struct, frozen=True):
    precision: Precision
    group_size: int
    zero_point: ZeroPoint
    lm_head: Precision | None
    """None keeps an imported checkpoint's own, or lets a recipe that `chooses_widths` choose."""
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
    size: int | None = None
    """The most bytes that the weights file may take."""
    task: Task = "generate"

    def __post_init__(self) -> None:
        check_precision(self.precision)
        check_cache_format(self.kv_cache)
        if self.lm_head is not None:
            check_precision(self.lm_head)
        for _, precision in self.layers:
            check_precision(precision)

    def format(self, precision: Precision, inputs: int) -> WeightFormat:
        """Return the format of a matrix that has this precision and that many inputs."""
        traits = PRECISIONS[precision]
        if not traits.is_quantized:
            return WeightFormat(precision)
        if traits.scale_per_row:
            return WeightFormat.per_row(precision, inputs, scale_type=traits.scale_type)
        zero_point: ZeroPoint = self.zero_point if traits.takes_zero_point else "none"
        return WeightFormat(precision, self.group_size, zero_point=zero_point, scale_type=traits.scale_type)

    @property
    def calibrates_blocks(self) -> bool:
        """Whether text is run through the model's blocks, to quantize each by what it sees."""
        if self.method != "rtn" or self.activations:
            return True
        return PRECISIONS[self.precision].smoothquant and bool(self.calibration)

    @property
    def uses_smoothquant(self) -> bool:
        """Whether calibration rescales channels with SmoothQuant. AWQ has a rescaling of its own."""
        return PRECISIONS[self.precision].smoothquant and self.calibrates_blocks and self.method != "awq"

    @property
    def uses_gptq(self) -> bool:
        return self.method in ("gptq", "best")

    @property
    def chooses_widths(self) -> bool:
        """Whether each matrix gets its width by its measured sensitivity."""
        if self.size or self.bits_per_weight:
            return True
        return self.method == "best" and PRECISIONS[self.precision].widens_to is not None

    @property
    def unasked_head(self) -> Precision | None:
        """What `lm_head` is without `--lm-head`."""
        return None if self.imported or self.chooses_widths else default_head(self.precision)

    @property
    def needs_text(self) -> bool:
        return self.calibrates_blocks or self.chooses_widths

    def unusual_options(self) -> list[tuple[str, str]]:
        """Return each option that is not the default and names no file, with its value, which is empty for a flag."""
        options: list[tuple[str, str]] = []
        if self.method != "rtn":
            options.append(("method", self.method))
        if self.group_size != DEFAULT_GROUP_SIZE:
            options.append(("group-size", str(self.group_size)))
        if self.zero_point == "none":
            options.append(("symmetric", ""))
        elif self.zero_point == "float":
            options.append(("zero-point", "float"))
        if self.lm_head and self.lm_head != self.unasked_head:
            options.append(("lm-head", self.lm_head))
        for pattern, precision in self.layers:
            options.append(("layer", f"{pattern}={precision}"))
        if self.bits_per_weight:
            options.append(("bits-per-weight", f"{self.bits_per_weight:g}"))
        if self.size:
            options.append(("size", f"{self.size / 1e6:.6f}".rstrip("0").rstrip(".") + "MB"))
        if self.activations:
            options.append(("activations", self.activations))
        if self.kv_cache != default_cache(self.precision):
            options.append(("kv-cache", self.kv_cache))
        return options

    def flags(self) -> list[str]:
        """Return the command-line words that ask for this recipe, except those that name files."""
        words = ["--precision", self.precision]
        if self.task != "generate":
            words += ["--task", self.task]
        for name, value in self.unusual_options():
            words.append(f"--{name}")
            if value:
                words.append(value)
        return words
