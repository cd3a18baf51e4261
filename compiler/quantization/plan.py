"""Everything that is decided before the weights are written: widths, rescaling, and what calibration finds."""

import logging
from collections.abc import Callable, Sequence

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
    if recipe.imported:
        return QuantizationPlan(Rescaling())
    links = find_links(skeleton.graph, skeleton.ends)
    widths.widen(skeleton, widths.usually_sensitive(links))
    return QuantizationPlan(_equalized(skeleton, links))


def plan_with_text(
    skeleton: Skeleton, model: FloatModel, recipe: Recipe, find_windows: Callable[[], Tensor], saved: SavedWork
) -> QuantizationPlan:
    links = find_links(skeleton.graph, skeleton.ends)
    spare = widths.spare_bytes(skeleton, recipe.bits_per_weight) if recipe.bits_per_weight else None
    windows = saved.once("text", lambda: {"windows": find_windows()})["windows"]

    if spare is None:
        wide = widths.usually_sensitive(links)
    else:
        errors = saved.once("errors", lambda: _measured_errors(model, windows, skeleton, links))
        wide = widths.best_value(widths.narrow_matrices(skeleton), {k: float(v) for k, v in errors.items()}, spare)
    widths.widen(skeleton, wide)

    if not recipe.calibrates_blocks:
        return QuantizationPlan(_equalized(skeleton, links))
    from qcompile.compiler.quantization.calibration import calibrate  # Brevitas' GPTQ is slow to import.

    calibrate(model, windows, skeleton, links, recipe, saved)
    results = saved.results()
    quantized = (name for name, each in skeleton.matrices.items() if each.format.is_quantized)
    if missed := [name for name in quantized if name not in results.shapes and name not in skeleton.pinned]:
        logging.getLogger("qcompile").warning("rounded to the nearest, without calibration: %s", some_of(missed))
    factors = {name: results.read(name).clone() for name in results.shapes if name.endswith((ROWS, COLUMNS))}
    return QuantizationPlan(Rescaling(factors), results)


def _equalized(skeleton: Skeleton, links: Sequence[Link]) -> Rescaling:
    rescaling, matrices = Rescaling(), skeleton.matrices
    for link in links:
        if narrow := [name for name in link.sinks if matrices[name].format.bits == 4]:
            rescaling.add(link, equalizing_factors(link, (skeleton.stored[name].read() for name in narrow)))
    return rescaling


def _measured_errors(
    model: FloatModel, windows: Tensor, skeleton: Skeleton, links: Sequence[Link]
) -> dict[str, Tensor]:
    rescaling, matrices = _equalized(skeleton, links), widths.narrow_matrices(skeleton)

    def error_of(name: str) -> Tensor:
        rescaled = rescaling.apply(name, skeleton.stored[name].values())
        return rescaling.apply(name, rounding_error(rescaled, matrices[name].format), power=-1)

    return {name: torch.tensor(error) for name, error in added_divergence(model, windows, matrices, error_of).items()}
