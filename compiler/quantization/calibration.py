"""Runs the float model over some text, and quantizes each block from the inputs that its matrices saw."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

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
from qcompile.compiler.weights.layout import LARGEST_FP8, QuantizedWeight
from qcompile.compiler.weights.rounding import quantize, row_chunks
from qcompile.errors import ModelError
from qcompile.progress import progress_bar
from qcompile.runtime.artifact.formats import WeightFormat
from qcompile.runtime.artifact.recipe import Recipe


def calibrate(
    model: FloatModel, windows: Tensor, skeleton: Skeleton, links: Sequence[Link], recipe: Recipe, saved: SavedWork
) -> None:
    """Leaves each block's results in `saved`, and skips the blocks that are already there."""
    done, inputs = saved.blocks_done, dict[str, Tensor]()
    if done:
        logging.getLogger("qcompile").info("resuming after %d of %d blocks", done, len(model.blocks))
    bar = progress_bar("calibrate", len(model.blocks), " blocks", done)

    def observe(name: str, operand: Tensor, result: Tensor) -> None:
        if operand.is_floating_point() and name in skeleton.stored:
            inputs[name] = operand

    def through_block(index: int, run: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        if index < done:
            return saved.hidden() if index == done - 1 else hidden
        inputs.clear()
        hidden = run(hidden)
        if not hidden.isfinite().all():
            raise ModelError(f"block {index} gives NaN or infinity in fp32. The checkpoint is damaged: use another")
        saved.save_block(_Block(skeleton, recipe, inputs).quantize(links), hidden)
        bar.update()
        return hidden

    with bar, torch.no_grad(), model.watched(observe, through_block):
        model.logits(windows, 1)


@dataclass
class _Block:
    skeleton: Skeleton
    recipe: Recipe
    inputs: Mapping[str, Tensor]
    """For each matrix. Matrices that read the same rows have the same object."""

    def __post_init__(self) -> None:
        self.rescaling = Rescaling()
        self.weights = {name: self.skeleton.stored[name].values() for name in self.inputs}
        formats = {name: self.skeleton.matrices[name].format for name in self.inputs}
        self.formats = {name: format for name, format in formats.items() if format.is_quantized}

    def quantize(self, links: Sequence[Link]) -> dict[str, Tensor]:
        """Packed matrices and input scales by their names, and the factors of the rescaling."""
        for link in links:
            if not self.formats.keys().isdisjoint(link.sinks) and (factors := self._factors(link)) is not None:
                self.rescaling.add(link, factors)
        siblings: dict[tuple[int, WeightFormat], list[str]] = {}
        for name, format in self.formats.items():
            siblings.setdefault((id(self.inputs[name]), format), []).append(name)
        results = dict(self.rescaling.factors)
        for (_, format), names in siblings.items():
            results |= self._quantize_siblings(names, format)
        return results

    def _factors(self, link: Link) -> Tensor | None:
        sinks = [(self.weights[name], self.formats[name]) for name in link.sinks if name in self.formats]
        weights, inputs = [weight for weight, _ in sinks], self.inputs[link.sinks[0]].flatten(0, -2)
        if self.recipe.precision == "w8a8" and self.recipe.method != "awq":
            return smoothquant_factors(link, weights, inputs)
        if self.recipe.method != "rtn":
            return awq_factors(link, sinks, inputs)
        return equalizing_factors(link, weights) if any(format.bits == 4 for _, format in sinks) else None

    def _quantize_siblings(self, names: list[str], format: WeightFormat) -> Iterator[tuple[str, Tensor]]:
        inputs = self.rescaling.inputs_of(names[0], self.inputs[names[0]].flatten(0, -2))
        weights = [self.rescaling.apply(name, self.weights[name]) for name in names]
        for name, parts in zip(names, self._codes(weights, format, inputs), strict=True):
            yield name, torch.from_numpy(np.concatenate([packed_codes(name, part, format) for part in parts]))
            if input_scale_name(name) in self.skeleton.stored:
                yield input_scale_name(name), (inputs.abs().max() / LARGEST_FP8).clamp_min(1e-30)[None]

    def _codes(self, weights: list[Tensor], format: WeightFormat, inputs: Tensor) -> Iterator[list[QuantizedWeight]]:
        if self.recipe.method == "gptq":  # As one matrix, since they share its costly covariance.
            whole, start = gptq(torch.cat(weights), format, inputs), 0
            for weight in weights:
                yield [whole[start : start + len(weight)]]
                start += len(weight)
            return
        importance = inputs.square().mean(0) if self.recipe.method == "awq" else None
        for weight in weights:
            yield [quantize(rows, format, importance) for rows in row_chunks(weight)]
