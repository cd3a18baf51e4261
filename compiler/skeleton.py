"""Builds transformers' model without weights, and decides how each of its tensors is stored."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from qcompile.compiler.checkpoint import Checkpoint
from qcompile.compiler.export import ATTENTION
from qcompile.compiler.imports.schemes import Scheme
from qcompile.compiler.layers import PackedEmbedding, PackedLinear
from qcompile.compiler.layout import PackedMatrix
from qcompile.compiler.parameters import Parameter, find_parameters, meta_model
from qcompile.compiler.rope import Rope
from qcompile.errors import InputError
from qcompile.runtime.formats import Precision, WeightFormat
from qcompile.runtime.paging import CacheShape
from qcompile.runtime.recipe import Recipe

_log = logging.getLogger("qcompile")
_FLOAT_PRECISIONS: dict[torch.dtype, Precision] = {torch.float16: "fp16", torch.bfloat16: "bf16"}


def input_scale_name(weight: str) -> str:
    return weight.removesuffix("weight") + "input_scale"


@dataclass(frozen=True)
class Skeleton:
    model: Any
    ropes: list[Rope]
    caches: list[CacheShape]
    sources: dict[str, Parameter]
    """The checkpoint's tensors, by their names in the model."""
    stored: dict[str, Parameter]
    """The entries of the weights file."""
    aliases: dict[str, str]
    """The stored name of each tensor that has the values of another."""
    ends: set[str]
    """The embedding and the head."""
    pinned: set[str]
    """The matrices whose precision the user or the checkpoint chose."""

    def stored_name(self, exported_name: str) -> str:
        name = exported_name.partition(".")[2]  # Export sees the model as an attribute of its wrapper.
        return self.aliases.get(name, name)

    @property
    def matrices(self) -> dict[str, PackedMatrix]:
        return {name: each.matrix for name, each in self.stored.items() if each.matrix}

    @property
    def parameter_count(self) -> int:
        return sum({each.name: torch.Size(each.shape).numel() for each in self.sources.values()}.values())


def build_skeleton(config: Any, checkpoint: Checkpoint, recipe: Recipe, scheme: Scheme | None) -> Skeleton:
    model = meta_model(config, ATTENTION)
    sources = find_parameters(model, checkpoint, scheme)
    layers = {f"{name}.weight": each for name, each in model.named_modules() if type(each) in (nn.Linear, nn.Embedding)}
    outermost = (model.get_input_embeddings(), model.get_output_embeddings())
    ends = {sources[name].name for name, layer in layers.items() if layer in outermost}
    chosen = _chosen_precisions({name: sources[name].name for name in layers}, recipe)
    skeleton = Skeleton(
        model=model,
        ropes=[Rope(name, module) for name, module in model.named_modules() if hasattr(module, "inv_freq")],
        caches=[CacheShape(config.num_key_value_heads, config.head_dim, recipe.kv_cache)] * config.num_hidden_layers,
        sources=sources,
        stored={each.name: each for each in sources.values()},
        aliases={name: each.name for name, each in sources.items()},
        ends=ends,
        pinned=ends | set(chosen),
    )
    for name, layer in layers.items():
        source = sources[name]
        precision = chosen.get(source.name, recipe.lm_head if source.name in ends else recipe.precision)
        format = _format(source, precision, recipe, is_end=source.name in ends)
        skeleton.stored[source.name] = replace(source, matrix=PackedMatrix(format, *source.shape))
        model.set_submodule(name.removesuffix(".weight"), _stand_in(skeleton, name, layer, recipe))
    for rope in skeleton.ropes:
        model.set_submodule(rope.name, rope.module)
        for key, value in rope.tensors.items():
            skeleton.stored[f"{rope.name}.{key}"] = Parameter.of(f"{rope.name}.{key}", value)
    if scheme:
        _announce_import(skeleton, scheme)
    return skeleton


def _chosen_precisions(stored_names: Mapping[str, str], recipe: Recipe) -> dict[str, Precision]:
    """A pattern of --layer matches whole parts of a dotted name. A later one wins."""
    chosen: dict[str, Precision] = {}
    for pattern, precision in recipe.layers:
        matched = [
            stored for name, stored in stored_names.items() if fnmatchcase(f".{name.lower()}.", f"*.{pattern}.*")
        ]
        if not matched:
            example = list(stored_names)[1].removesuffix(".weight")
            raise InputError(
                f"--layer {pattern} matches no layer. Give parts of a name such as {example}, with * for any"
            )
        chosen |= dict.fromkeys(matched, precision)
    return chosen


def _format(source: Parameter, precision: Precision | None, recipe: Recipe, is_end: bool) -> WeightFormat:
    if source.imported:
        own = source.imported.matrix.format
        if is_end and precision not in (None, own.precision):
            raise InputError(
                f"--lm-head {precision} contradicts the checkpoint's {own.precision} {source.name}. Drop it"
            )
        return own
    if precision is None or (recipe.imported and not is_end):
        return WeightFormat(_FLOAT_PRECISIONS.get(source.source().dtype, "fp32"))
    return recipe.format(precision, source.shape[1])


def _stand_in(skeleton: Skeleton, name: str, layer: nn.Linear | nn.Embedding, recipe: Recipe) -> nn.Module:
    source = skeleton.sources[name]
    matrix = skeleton.stored[source.name].matrix
    if matrix is None:
        raise ValueError(f"{name} has no format yet")
    if isinstance(layer, nn.Embedding):
        return PackedEmbedding(matrix)
    linear = PackedLinear(matrix, layer.bias)
    if source.imported and source.imported.order is not None:
        own, order = name.removesuffix("weight") + "input_order", source.imported.order.float()
        orders = (each for key, each in skeleton.stored.items() if key.endswith(".input_order"))
        twin = next((each for each in orders if torch.equal(each.source(), order)), Parameter.of(own, order))
        skeleton.stored[twin.name], skeleton.aliases[own] = twin, twin.name
        linear.declare("input_order", twin.shape)
    if recipe.activations and matrix.format.precision == "fp8" and source.name not in skeleton.ends:
        # Calibration supplies the value.
        skeleton.stored[input_scale_name(name)] = Parameter.of(input_scale_name(name), torch.tensor([torch.nan]))
        linear.declare("input_scale", (1,))
    return linear


def _announce_import(skeleton: Skeleton, scheme: Scheme) -> None:
    floats = [name for name, matrix in skeleton.matrices.items() if not matrix.format.is_quantized]
    if floats:
        hint = ". --lm-head int8 makes the head smaller and faster" if skeleton.ends.intersection(floats) else ""
        names = ", ".join(floats[:3]) + (f" and {len(floats) - 3} more" if floats[3:] else "")
        _log.warning("left in floats, as in the checkpoint: %s%s", names, hint)
    for note in scheme.notes:
        _log.warning("%s", note)
