"""Which formats a CPU multiplies as integers, and the form in which it quantizes their activations."""

import math
from dataclasses import dataclass

from qcompile.compiler.weights.codecs import IntegerCodec, TableCodec, weight_codec
from qcompile.runtime.artifact.formats import WeightFormat

_FEWEST_ACTIVATIONS_TO_A_SCALE = 32
_MOST_ACTIVATIONS_TO_A_SCALE = 128
LARGEST_SUM_OF_EIGHT = 248
"""The bound on the eight magnitudes behind a 16-bit sum, in the bounded form.

Rounding adds up to 4, and that times 128 still fits. As a multiple of 8, it keeps a constant row exact.
"""


@dataclass(frozen=True)
class RowForm:
    """How rows are quantized for a matmul."""

    group_size: int = 0
    """How many values share a scale, or 0 if they stay floats."""
    rotation: int = 0
    """The block size of a `Hadamard` that is applied first, or 0."""
    is_bounded: bool = False
    """Whether the scale also keeps short sums of the codes small, so that their products with bytes fit in 16 bits."""
    is_paired: bool = False
    """Whether the codes leave room in their byte to add a 4-bit weight. They go from -128 to 112."""


FLOATS = RowForm()


def takes_integers(format: WeightFormat) -> bool:
    """Whether the kernels multiply this format as integers, with activations quantized to match."""
    return isinstance(weight_codec(format), IntegerCodec | TableCodec)


def activation_group_size(*formats: WeightFormat) -> int:
    """Return how many activations share a scale for matrices that read the same ones, or 0 if they stay floats.

    With 8-bit weights in groups, rounding the activations causes most of the error, so they get the smallest groups.
    """
    if not all(takes_integers(format) for format in formats):
        return 0
    if all(format.bits == 8 and format.traits.takes_group_size for format in formats):
        return _FEWEST_ACTIVATIONS_TO_A_SCALE
    return math.gcd(_MOST_ACTIVATIONS_TO_A_SCALE, *(format.inputs_per_scale for format in formats))
