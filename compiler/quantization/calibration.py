"""Runs the float model over some text, and quantizes each block from the inputs that its matrices saw."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from qcompile.compiler.frontends.language.float_model import FloatModel, expert_name, whole_stack
from qcompile.compiler.graph.skeleton import Skeleton
from qcompile.compiler.passes.assign_formats import input_scale_name
from qcompile.compiler.quantization.gptq import Gptq
from qcompile.compiler.quantization.links import Link
from qcompile.compiler.quantization.rescaling import (
    Rescaling,
    awq_factors,
    balancing_factors,
    equalizing_factors,
    rotated,
    smoothquant_factors,
)
from qcompile.compiler.quantization.saved_work import SavedWork
from qcompile.compiler.quantization.weights_file import packed_codes
from qcompile.compiler.weights.layout import QuantizedWeight
from qcompile.compiler.weights.numbers import LARGEST_FP8
from qcompile.compiler.weights.rounding import quantize, row_chunks
from qcompile.errors import ModelError
from qcompile.progress import progress_bar
from qcompile.runtime.artifact.recipe import Recipe

_FEWEST_ROWS = 32
"""With fewer tokens than this, calibrating an expert would fit it to them and to nothing else."""
_SAMPLED_EXPERTS = 8
_HEAD_ROWS_AT_ONCE = 8192


def calibrate(
    model: FloatModel,
    windows: Tensor,
    skeleton: Skeleton,
    links: Sequence[Link],
    recipe: Recipe,
    rotations: Mapping[str, int],
    saved: SavedWork,
) -> None:
    """Quantize the blocks in turn and then the head, into `saved`. Blocks that are already there are skipped."""
    blocks_done = saved.blocks_done
    if blocks_done:
        logging.getLogger("qcompile").info("resuming after %d of %d blocks", blocks_done, len(model.blocks))
    bar = progress_bar("calibrate", len(model.blocks), " blocks", blocks_done)
    inputs: dict[str, Tensor] = {}

    def record_input(name: str, operand: Tensor, result: Tensor) -> None:
        if operand.is_floating_point():
            inputs[name] = operand

    def calibrate_block(index: int, run: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        if index < blocks_done:
            return saved.hidden() if index == blocks_done - 1 else hidden
        inputs.clear()
        hidden = run(hidden)
        if not hidden.isfinite().all():
            raise ModelError(f"block {index} gives NaN or infinity in fp32. The checkpoint is damaged: use another")
        results = _quantize_block(skeleton, recipe, links, rotations, inputs)
        saved.save_block(results, hidden)
        bar.update()
        return hidden

    arithmetic = nullcontext() if recipe.activations else model.in_quick_arithmetic()  # fp8's scales are exact peaks.
    with bar, torch.no_grad(), arithmetic, model.watched(record_input, calibrate_block):
        head_inputs = model.head_inputs(windows)
    narrow = {name for name, matrix in skeleton.matrices.items() if matrix.format.bits < 8}
    heads = [name for name in inputs if name in skeleton.ends and name in narrow]
    if recipe.uses_gptq and head_inputs is not None and len(heads) == 1:
        saved.save_head({heads[0]: _quantize_head(skeleton, heads[0], head_inputs, rotations.get(heads[0], 0))})


def _quantize_head(skeleton: Skeleton, name: str, inputs: Tensor, rotation: int) -> Tensor:
    """Round the head by GPTQ and pack it. It can be larger than a block, so its rows go a part at a time."""
    format = skeleton.matrices[name].format
    solver = Gptq(inputs, rotation)
    parts = torch.split(skeleton.stored[name].read(), _HEAD_ROWS_AT_ONCE)
    rounded = (solver.quantize(rotated(rows.float().contiguous(), rotation), format) for rows in parts)
    return torch.from_numpy(np.concatenate([packed_codes(name, codes, format) for codes in rounded]))


def _quantize_block(
    skeleton: Skeleton, recipe: Recipe, links: Sequence[Link], rotations: Mapping[str, int], seen: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Return a block's factors, packed matrices and input scales, given the inputs that the observer has `seen`.

    A norm's factors hold for all the experts after it, and are chosen from a few. Each expert is then a block itself.
    """
    stacks = _inputs_of_experts(skeleton, seen)
    inputs = {name: rows for name, rows in seen.items() if name in skeleton.matrices}
    weights = {name: skeleton.stored[name].values() for name in inputs}
    stack_weights = {name: skeleton.stored[name].read() for name in stacks}
    quantizer = _Quantizer(
        skeleton, recipe, Rescaling.rotating({name: rotations[name] for name in inputs if name in rotations})
    )
    quantizer.rescale(
        [link for link in links if link.kind != "gate" or not link.has_experts],
        weights | {name: _some_experts(stack) for name, stack in stack_weights.items()},
        {name: torch.cat(list(rows.values())) for name, rows in stacks.items()} | inputs,
    )
    results = quantizer.rescaling.factors | quantizer.quantize(weights, inputs)

    packed: dict[str, list[Tensor]] = {name: [] for name in stacks}
    gates = [link for link in links if link.kind == "gate" and link.has_experts]
    rare_experts = 0
    for expert in range(max(map(len, stack_weights.values()), default=0)):
        weights = {name: stack[expert].float().contiguous() for name, stack in stack_weights.items()}
        inputs = {name: rows[expert] for name, rows in stacks.items() if len(rows.get(expert, ())) >= _FEWEST_ROWS}
        rare_experts += not inputs
        own = _Quantizer(skeleton, recipe, Rescaling(dict(quantizer.rescaling.factors)))
        own.rescale(gates if inputs else [], weights, inputs)
        for name, matrix in own.quantize(weights, inputs).items():
            packed[name].append(matrix)
    if rare_experts:
        message = "%d experts of %s saw under %d tokens, and are rounded to the nearest. Give more varied text"
        logging.getLogger("qcompile").warning(message, rare_experts, min(stacks).rpartition(".")[0], _FEWEST_ROWS)
    return results | {name: torch.cat(matrices) for name, matrices in packed.items()}


def _inputs_of_experts(skeleton: Skeleton, seen: Mapping[str, Tensor]) -> dict[str, dict[int, Tensor]]:
    """Return the rows that each expert of each quantized stack has seen. A stack may be a slice of the model's."""
    stacks = {}
    for name, matrix in skeleton.matrices.items():
        if matrix.experts and matrix.format.is_quantized:
            whole = whole_stack(name)
            rows = {expert: seen.get(expert_name(whole, expert)) for expert in range(matrix.experts)}
            stacks[name] = {expert: each for expert, each in rows.items() if each is not None}
    return {name: rows for name, rows in stacks.items() if rows}


def _some_experts(stack: Tensor) -> Tensor:
    """Return the rows of a few experts as one matrix."""
    return stack[:: max(1, len(stack) // _SAMPLED_EXPERTS)].float().flatten(0, 1)


class _Quantizer:
    """Rescales and rounds matrices, given each one's weights and the activations that it was given, by name.

    Matrices that read the same activations have the same object.
    """

    def __init__(self, skeleton: Skeleton, recipe: Recipe, rescaling: Rescaling) -> None:
        self._skeleton = skeleton
        self._recipe = recipe
        self._formats = {name: each.format for name, each in skeleton.matrices.items() if each.format.is_quantized}
        self.rescaling = rescaling

    def rescale(self, links: Sequence[Link], weights: Mapping[str, Tensor], inputs: Mapping[str, Tensor]) -> None:
        """Choose factors by the recipe's method, for those of the links whose sinks are among the matrices."""
        for link in links:
            names = [name for name in link.sinks if name in self._formats and name in weights]
            if not names:
                continue
            sinks = [weights[name] for name in names]
            formats = [self._formats[name] for name in names]
            rows = inputs[names[0]].flatten(0, -2)
            if self._recipe.uses_smoothquant:
                self.rescaling.add(link, smoothquant_factors(link, sinks, rows))
            elif self.rescaling.rotation(names[0]):
                self.rescaling.add(link, balancing_factors(link, sinks, rows))
            elif self._recipe.method != "rtn":
                self.rescaling.add(link, awq_factors(link, list(zip(sinks, formats, strict=True)), rows))
            elif any(format.bits < 8 for format in formats):
                self.rescaling.add(link, equalizing_factors(link, sinks))

    def quantize(self, weights: Mapping[str, Tensor], inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return each quantized matrix packed, and the scale of its inputs if the graph rounds those to fp8."""
        siblings: dict[tuple[int, int], list[str]] = {}  # Such as q, k and v.
        for name in filter(self._formats.__contains__, weights):
            siblings.setdefault((id(inputs.get(name)), self.rescaling.rotation(name)), []).append(name)

        results = {}
        for names in siblings.values():
            rescaled = {name: self.rescaling.apply(name, weights[name]) for name in names}
            rows = self.rescaling.inputs_of(names[0], inputs[names[0]].flatten(0, -2)) if names[0] in inputs else None
            for name, chunks in self._round(rescaled, rows):
                packed = [packed_codes(name, chunk, self._formats[name]) for chunk in chunks]
                results[name] = torch.from_numpy(np.concatenate(packed))
                if rows is not None and input_scale_name(name) in self._skeleton.stored:
                    results[input_scale_name(name)] = (rows.abs().max() / LARGEST_FP8).clamp_min(1e-30)[None]
        return results

    def _round(self, weights: dict[str, Tensor], inputs: Tensor | None) -> Iterator[tuple[str, list[QuantizedWeight]]]:
        """Yield each matrix's name, and its codes in one or more chunks of rows. Without `inputs`, the nearest."""
        if self._recipe.uses_gptq and inputs is not None:
            yield from self._round_with_feedback(weights, inputs)
            return
        importance = inputs.square().mean(0) if self._recipe.method == "awq" and inputs is not None else None
        for name, weight in weights.items():
            yield name, [quantize(rows, self._formats[name], importance) for rows in row_chunks(weight)]

    def _round_with_feedback(
        self, weights: dict[str, Tensor], inputs: Tensor
    ) -> Iterator[tuple[str, list[QuantizedWeight]]]:
        """Round by GPTQ. Matrices of one format go as one, since the loop over their columns is slow."""
        solver = Gptq(inputs, self.rescaling.rotation(next(iter(weights))))
        for format in dict.fromkeys(self._formats[name] for name in weights):
            alike = {name: weight for name, weight in weights.items() if self._formats[name] == format}
            stacked = solver.quantize(torch.cat(list(alike.values())), format)
            start = 0
            for name, weight in alike.items():
                yield name, [stacked[start : start + len(weight)]]
                start += len(weight)
