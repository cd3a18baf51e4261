"""Everything that is decided before the weights are written: widths, rescaling, and what calibration finds."""

import logging
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from qcompile.compiler.frontends.language.float_model import FloatModel
from qcompile.compiler.graph.skeleton import Skeleton
from qcompile.compiler.passes.assign_formats import some_of
from qcompile.compiler.quantization import widths
from qcompile.compiler.quantization.links import Link, find_links
from qcompile.compiler.quantization.rescaling import COLUMNS, ROWS, Rescaling, equalizing_factors
from qcompile.compiler.quantization.saved_work import SavedWork
from qcompile.compiler.quantization.sensitivity import added_divergence
from qcompile.compiler.quantization.weights_file import QuantizationPlan
from qcompile.compiler.weights.rounding import rounding_error
from qcompile.runtime.artifact.recipe import Recipe


def plan_without_text(skeleton: Skeleton, recipe: Recipe) -> QuantizationPlan:
    """Plan from the weights alone: widen the matrices that are usually sensitive, and equalize the 4-bit ones."""
    if recipe.imported:
        return QuantizationPlan(Rescaling())
    links = find_links(skeleton.graph, skeleton.ends)
    widths.widen(skeleton, widths.usually_sensitive(links))
    return QuantizationPlan(_equalized(skeleton, links))


def plan_with_text(
    skeleton: Skeleton, model: FloatModel, recipe: Recipe, find_windows: Callable[[], Tensor], saved: SavedWork
) -> QuantizationPlan:
    """Plan with calibration text, resuming from `saved`. `find_windows` gives its tokens, `[windows, length]`."""
    links = find_links(skeleton.graph, skeleton.ends)
    # This refuses too small a budget before any time goes into the text.
    spare_bytes = widths.spare_bytes(skeleton, recipe.bits_per_weight) if recipe.bits_per_weight else None
    text = saved.once("text", lambda: {"windows": find_windows()})
    windows = text["windows"]

    if spare_bytes is None:
        to_widen = widths.usually_sensitive(links)
    else:
        measured = saved.once("errors", lambda: _measured_errors(model, windows, skeleton, links))
        errors = {name: float(error) for name, error in measured.items()}
        to_widen = widths.best_value(widths.narrow_matrices(skeleton), errors, spare_bytes)
    widths.widen(skeleton, to_widen)

    if not recipe.calibrates_blocks:
        return QuantizationPlan(_equalized(skeleton, links))
    from qcompile.compiler.quantization.calibration import calibrate  # Brevitas' GPTQ is slow to import.

    calibrate(model, windows, skeleton, links, recipe, saved)
    results = saved.results()
    _warn_of_uncalibrated(skeleton, results.shapes)
    factors = {name: results.read(name).clone() for name in results.shapes if name.endswith((ROWS, COLUMNS))}
    return QuantizationPlan(Rescaling(factors), calibrated=results)


def _warn_of_uncalibrated(skeleton: Skeleton, calibrated: Collection[str]) -> None:
    quantized = [name for name, matrix in skeleton.matrices.items() if matrix.format.is_quantized]
    missed = [name for name in quantized if name not in calibrated and name not in skeleton.pinned]
    if missed:
        logging.getLogger("qcompile").warning("rounded to the nearest, without calibration: %s", some_of(missed))


def _equalized(skeleton: Skeleton, links: Sequence[Link]) -> Rescaling:
    """Return the rescaling that evens out the columns of the 4-bit matrices, but for experts."""
    rescaling = Rescaling()
    matrices = skeleton.matrices
    for link in links:
        narrow_sinks = [name for name in link.sinks if matrices[name].format.bits == 4]
        if narrow_sinks and not link.has_experts:
            weights = (skeleton.stored[name].read() for name in narrow_sinks)  # One is in memory at a time.
            rescaling.add(link, equalizing_factors(link, weights))
    return rescaling


def _measured_errors(
    model: FloatModel, windows: Tensor, skeleton: Skeleton, links: Sequence[Link]
) -> dict[str, Tensor]:
    """Estimate the KL divergence that each matrix adds if it stays at 4 bits."""
    rescaling = _equalized(skeleton, links)
    matrices = widths.narrow_matrices(skeleton)

    def error_of(name: str) -> Tensor:
        rescaled = rescaling.apply(name, skeleton.stored[name].values())
        error = rounding_error(rescaled, matrices[name].format)
        return rescaling.apply(name, error, power=-1)

    divergences = added_divergence(model, windows, matrices, error_of)
    return {name: torch.tensor(divergence) for name, divergence in divergences.items()}
