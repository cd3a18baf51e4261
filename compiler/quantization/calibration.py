"""Runs the float model over some text, and quantizes each block from the inputs that its matrices saw."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from qcompile.compiler.frontends.language.float_model import FloatModel
from qcompile.compiler.graph.skeleton import Skeleton
from qcompile.compiler.passes.assign_formats import input_scale_name
from qcompile.compiler.quantization.gptq import gptq
from qcompile.compiler.quantization.links import Link
from qcompile.compiler.quantization.rescaling import Rescaling, awq_factors, equalizing_factors, smoothquant_factors
from qcompile.compiler.quantization.saved_work import SavedWork
from qcompile.compiler.quantization.weights_file import packed_codes
from qcompile.compiler.weights.layout import QuantizedWeight
from qcompile.compiler.weights.numbers import LARGEST_FP8
from qcompile.compiler.weights.rounding import quantize, row_chunks
from qcompile.errors import ModelError
from qcompile.progress import progress_bar
from qcompile.runtime.artifact.formats import WeightFormat
from qcompile.runtime.artifact.recipe import Recipe


def calibrate(
    model: FloatModel, windows: Tensor, skeleton: Skeleton, links: Sequence[Link], recipe: Recipe, saved: SavedWork
) -> None:
    """Quantize the blocks in turn, and leave their results in `saved`. Blocks that are already there are skipped."""
    blocks_done = saved.blocks_done
    if blocks_done:
        logging.getLogger("qcompile").info("resuming after %d of %d blocks", blocks_done, len(model.blocks))
    bar = progress_bar("calibrate", len(model.blocks), " blocks", blocks_done)
    inputs: dict[str, Tensor] = {}

    def record_input(name: str, operand: Tensor, result: Tensor) -> None:
        if operand.is_floating_point() and name in skeleton.stored:
            inputs[name] = operand

    def calibrate_block(index: int, run: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        if index < blocks_done:
            return saved.hidden() if index == blocks_done - 1 else hidden
        inputs.clear()
        hidden = run(hidden)
        if not hidden.isfinite().all():
            raise ModelError(f"block {index} gives NaN or infinity in fp32. The checkpoint is damaged: use another")
        results = _BlockQuantizer(skeleton, recipe, inputs).quantize(links)
        saved.save_block(results, hidden)
        bar.update()
        return hidden

    with bar, torch.no_grad(), model.watched(record_input, calibrate_block):
        model.logits(windows, last=1)


class _BlockQuantizer:
    """Rescales and rounds the matrices of one block."""

    def __init__(self, skeleton: Skeleton, recipe: Recipe, inputs: Mapping[str, Tensor]) -> None:
        self._skeleton = skeleton
        self._recipe = recipe
        self._inputs = inputs
        """The activations that each matrix was given. Matrices that read the same ones have the same object."""
        self._rescaling = Rescaling()
        self._weights = {name: skeleton.stored[name].values() for name in inputs}
        formats = {name: skeleton.matrices[name].format for name in inputs}
        self._formats = {name: format for name, format in formats.items() if format.is_quantized}
        """The format of each matrix that is to be quantized."""

    def quantize(self, links: Sequence[Link]) -> dict[str, Tensor]:
        """Return the rescaling's factors, the packed matrices and their input scales, by name."""
        for link in links:
            factors = self._factors(link)
            if factors is not None:
                self._rescaling.add(link, factors)
        results = dict(self._rescaling.factors)
        for names in self._siblings():
            results |= self._quantize_siblings(names)
        return results

    def _input_rows(self, name: str) -> Tensor:
        return self._inputs[name].flatten(0, -2)

    def _factors(self, link: Link) -> Tensor | None:
        """Choose the link's factors by the recipe's method, or return None if this block does not rescale it."""
        sinks = [(self._weights[name], self._formats[name]) for name in link.sinks if name in self._formats]
        if not sinks:
            return None
        weights = [weight for weight, _ in sinks]
        inputs = self._input_rows(link.sinks[0])
        if self._recipe.uses_smoothquant:
            return smoothquant_factors(link, weights, inputs)
        if self._recipe.method != "rtn":
            return awq_factors(link, sinks, inputs)
        if any(format.bits == 4 for _, format in sinks):
            return equalizing_factors(link, weights)
        return None

    def _siblings(self) -> list[list[str]]:
        """Group the matrices that read the same activations and have the same format, such as q, k and v."""
        groups: dict[tuple[int, WeightFormat], list[str]] = {}
        for name, format in self._formats.items():
            groups.setdefault((id(self._inputs[name]), format), []).append(name)
        return list(groups.values())

    def _quantize_siblings(self, names: list[str]) -> dict[str, Tensor]:
        """Return each matrix packed, and the scale of its inputs if the graph rounds those to fp8."""
        format = self._formats[names[0]]
        inputs = self._rescaling.inputs_of(names[0], self._input_rows(names[0]))
        weights = [self._rescaling.apply(name, self._weights[name]) for name in names]
        results = {}
        for name, chunks in zip(names, self._round(weights, format, inputs), strict=True):
            packed = np.concatenate([packed_codes(name, chunk, format) for chunk in chunks])
            results[name] = torch.from_numpy(packed)
            if input_scale_name(name) in self._skeleton.stored:
                input_scale = (inputs.abs().max() / LARGEST_FP8).clamp_min(1e-30)
                results[input_scale_name(name)] = input_scale[None]
        return results

    def _round(self, weights: list[Tensor], format: WeightFormat, inputs: Tensor) -> Iterator[list[QuantizedWeight]]:
        """Yield each matrix quantized, as one or more chunks of rows."""
        if self._recipe.method == "gptq":
            stacked = gptq(torch.cat(weights), format, inputs)  # As one matrix, since they share its costly Hessian.
            start = 0
            for weight in weights:
                yield [stacked[start : start + len(weight)]]
                start += len(weight)
        else:
            importance = inputs.square().mean(0) if self._recipe.method == "awq" else None
            for weight in weights:
                yield [quantize(rows, format, importance) for rows in row_chunks(weight)]
