"""Everything that is decided before the weights are written: widths, rescaling, and what calibration finds."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from qcompile.compiler.frontends.language.float_model import FloatModel, whole_stack
from qcompile.compiler.graph.skeleton import Skeleton
from qcompile.compiler.passes.assign_formats import some_of
from qcompile.compiler.quantization import widths
from qcompile.compiler.quantization.calibration import calibrate
from qcompile.compiler.quantization.kept import kept
from qcompile.compiler.quantization.links import Link, find_links
from qcompile.compiler.quantization.rescaling import Rescaling, balancing_factors, equalizing_factors
from qcompile.compiler.quantization.rotation import rotate_inputs, rotation_blocks
from qcompile.compiler.quantization.saved_work import SavedWork
from qcompile.compiler.quantization.sensitivity import added_divergence
from qcompile.compiler.quantization.weights_file import QuantizationPlan
from qcompile.compiler.weights.layout import PackedMatrix
from qcompile.compiler.weights.rounding import rounding_error
from qcompile.runtime.artifact.recipe import Recipe

_log = logging.getLogger("qcompile")


def plan_without_text(skeleton: Skeleton, recipe: Recipe) -> QuantizationPlan:
    """Plan from the weights alone: widen the matrices that are usually sensitive, and equalize the narrow ones."""
    if recipe.imported:
        return QuantizationPlan()
    links = find_links(skeleton.graph, skeleton.ends)
    widths.set_widths(skeleton, widths.widened_by_rule(skeleton, links))
    return QuantizationPlan(lambda: _equalized(skeleton, links))


def plan_with_text(
    skeleton: Skeleton,
    model: FloatModel,
    recipe: Recipe,
    find_windows: Callable[[], Tensor],
    saved: SavedWork,
    identity: object,
) -> QuantizationPlan:
    """Plan with calibration text, resuming from `saved`.

    `find_windows` gives its tokens, `[windows, length]`. `identity` stands for the model and for this compiler.
    """
    links = find_links(skeleton.graph, skeleton.ends)
    free = widths.free_matrices(skeleton, recipe)
    widths.bytes_for(free, skeleton, recipe)  # This refuses too small a budget before any time goes into the text.
    windows = saved.once("text", lambda: {"windows": find_windows()})["windows"]

    if recipe.chooses_widths:
        any_size = msgspec.structs.replace(recipe, size=None, bits_per_weight=None)
        measured = kept(
            "the layers' sensitivity",
            [identity, any_size, windows.tolist()],
            lambda: _measured_errors(model, windows, skeleton, free, recipe, links),
        )
        widths.set_widths(skeleton, _widths_by_error(skeleton, recipe, free, measured))
    else:
        widths.set_widths(skeleton, widths.widened_by_rule(skeleton, links))

    if not recipe.calibrates_blocks:
        return QuantizationPlan(lambda: _equalized(skeleton, links))

    rotations = _rotations(skeleton, recipe)
    rotate_inputs(skeleton, rotations)
    calibrate(model, windows, skeleton, links, recipe, rotations, saved)
    results = saved.results()
    _warn_of_uncalibrated(skeleton, results.shapes)
    rescaling = Rescaling.rotating(rotations)
    rescaling.factors |= {name: results.read_any(name).clone() for name in results.shapes if Rescaling.is_key(name)}
    return QuantizationPlan(lambda: rescaling, calibrated=results)


def _rotations(skeleton: Skeleton, recipe: Recipe) -> dict[str, int]:
    return rotation_blocks(skeleton) if recipe.method == "best" else {}


def _widths_by_error(
    skeleton: Skeleton, recipe: Recipe, free: Mapping[str, PackedMatrix], measured: NDArray[np.float64]
) -> dict[str, PackedMatrix]:
    """Choose the widths of the `free` matrices. One whose `measured` error is NaN keeps its own."""
    errors = {name: float(error) for name, error in zip(free, measured, strict=True) if not np.isnan(error)}
    if unmeasured := [name for name in free if name not in errors]:
        _log.warning("the calibration text shows nothing of these, so they keep their width: %s", some_of(unmeasured))
    chosen = {name: free[name] for name in errors}
    return widths.least_error(chosen, errors, widths.bytes_for(chosen, skeleton, recipe))


def _warn_of_uncalibrated(skeleton: Skeleton, calibrated: Collection[str]) -> None:
    quantized = [name for name, matrix in skeleton.matrices.items() if matrix.format.is_quantized]
    expected = {*calibrated, *skeleton.pinned, *skeleton.ends}
    if missed := [name for name in quantized if name not in expected]:
        _log.warning("rounded to the nearest, without calibration: %s", some_of(missed))


def _equalized(skeleton: Skeleton, links: Sequence[Link]) -> Rescaling:
    """Return the rescaling that evens out the columns of the matrices of under 8 bits, but for experts.

    Ahead of attention, a norm's weight is taken for the size of its channel's activations. Elsewhere that is no help.
    """
    rescaling = Rescaling()
    matrices = skeleton.matrices
    values = {link.sources[0] for link in links if link.kind == "value"}
    for link in links:
        narrow_sinks = [name for name in link.sinks if matrices[name].format.bits < 8]
        if narrow_sinks and not link.has_experts:
            weights = (skeleton.stored[name].read() for name in narrow_sinks)  # One is in memory at a time.
            feeds_attention = link.kind == "norm" and not values.isdisjoint(link.sinks)
            magnitudes = skeleton.stored[link.sources[0]].values().abs() if feeds_attention else None
            rescaling.add(link, equalizing_factors(link, weights, magnitudes))
    return rescaling


def _measured_errors(
    model: FloatModel,
    windows: Tensor,
    skeleton: Skeleton,
    matrices: Mapping[str, PackedMatrix],
    recipe: Recipe,
    links: Sequence[Link],
) -> NDArray[np.float64]:
    """Estimate the KL divergence that each matrix adds at its present width, rescaled about as the method will."""
    rescaling = (
        Rescaling.rotating(_rotations(skeleton, recipe)) if recipe.calibrates_blocks else _equalized(skeleton, links)
    )
    link_into = {sink: link for link in links for sink in link.sinks}

    def error_of(name: str, operand: Tensor) -> Tensor:
        weight = skeleton.stored[name].values()
        if recipe.calibrates_blocks and (link := link_into.get(name)):
            rescaling.add_to_sink(link, name, balancing_factors(link, [weight], operand.flatten(0, -2)))
        error = rounding_error(rescaling.apply(name, weight), matrices[name].format)
        return rescaling.undo(name, error)

    def variance_of(name: str) -> float:
        first_expert = skeleton.stored[name].read()[0].float()
        return float(rounding_error(first_expert, matrices[name].format).square().mean())

    dense = [name for name, matrix in matrices.items() if not matrix.experts]
    stacks = {name: whole_stack(name) for name, matrix in matrices.items() if matrix.experts}
    with model.in_quick_arithmetic():
        errors = added_divergence(model, windows, dense, error_of, set(stacks.values()))
    by_variance = {name: errors[whole] * variance_of(name) for name, whole in stacks.items() if whole in errors}
    errors |= {name: error * matrices[name].outputs for name, error in by_variance.items()}
    return np.array([errors.get(name, np.nan) for name in matrices])
