"""Builds transformers' model without weights, and decides how each of its tensors is stored."""

import logging
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn

from qcompile.compiler.checkpoint import Checkpoint
from qcompile.compiler.export import ATTENTION
from qcompile.compiler.layers import PackedEmbedding, PackedLayer, PackedLinear
from qcompile.compiler.layout import PackedMatrix
from qcompile.compiler.rope import Rope
from qcompile.errors import ModelError
from qcompile.runtime.manifest import CacheShape, Recipe


@dataclass(frozen=True)
class Parameter:
    """One entry of the weights file. It has the name that transformers gives the tensor."""

    name: str
    source: str | torch.Tensor
    """Its name in the checkpoint, or a value computed from the config."""
    matrix: PackedMatrix | None = None
    """None for a small tensor, which is stored as it is, in f32."""


@dataclass(frozen=True)
class Skeleton:
    model: Any
    ropes: list[Rope]
    caches: list[CacheShape]
    parameters: dict[str, Parameter]
    """By the name of the model's tensor. Tied tensors share one."""
    parameter_count: int

    def stored_name(self, exported_name: str) -> str:
        name = exported_name.partition(".")[2]  # Export sees the model as an attribute of its wrapper.
        return self.parameters[name].name if name in self.parameters else name

    @property
    def stored(self) -> list[Parameter]:
        return list({parameter.name: parameter for parameter in self.parameters.values()}.values())


def build_skeleton(config: Any, checkpoint: Checkpoint, recipe: Recipe) -> Skeleton:
    try:
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, attn_implementation=ATTENTION, trust_remote_code=False
            ).eval()
    except Exception as error:  # A bad value in the config surfaces as whatever Python makes of it.
        raise ModelError(f"transformers cannot build this model ({error!r}). Check its config.json") from error

    tensors = dict(model.named_parameters(remove_duplicate=False))
    parameters = _find_sources(tensors, checkpoint, model.base_model_prefix)
    count = sum(tensors[name].numel() for name in {parameter.name for parameter in parameters.values()})

    ropes = []
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear | nn.Embedding):
            stored = parameters[f"{name}.weight"]
            format = recipe.format(recipe.lm_head if module in ends else recipe.precision)
            matrix = PackedMatrix(format, *module.weight.shape)
            parameters[f"{name}.weight"] = Parameter(stored.name, stored.source, matrix)
            model.set_submodule(name, _stand_in(module, matrix))
        elif hasattr(module, "inv_freq"):
            ropes.append(rope := Rope(name, module))
            model.set_submodule(name, rope.module)
            parameters |= {f"{name}.{key}": Parameter(f"{name}.{key}", value) for key, value in rope.tensors.items()}

    cache = CacheShape(
        config.num_key_value_heads, config.head_dim, "float32" if recipe.precision == "fp32" else "float16"
    )
    return Skeleton(model, ropes, [cache] * config.num_hidden_layers, parameters, count)


def _stand_in(module: nn.Linear | nn.Embedding, matrix: PackedMatrix) -> PackedLayer:
    return PackedLinear(matrix, module.bias) if isinstance(module, nn.Linear) else PackedEmbedding(matrix)


def _find_sources(tensors: dict[str, nn.Parameter], checkpoint: Checkpoint, prefix: str) -> dict[str, Parameter]:
    """Where each tensor is in the checkpoint.

    A tied tensor may be saved under either name. If it is saved under both with different values, the two
    are not tied after all, as in transformers.
    """

    def saved_as(name: str) -> str | None:
        return next((each for each in (name, name.removeprefix(f"{prefix}.")) if each in checkpoint.shapes), None)

    aliases: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        aliases.setdefault(id(tensor), []).append(name)

    parameters = {}
    for names in aliases.values():
        saved = {name: source for name in names if (source := saved_as(name))}
        if not saved:
            hint = ', or set "tie_word_embeddings" to true if it is tied' if "head" in names[0] else ""
            raise ModelError(f"the checkpoint has no tensor {names[0]}. Use a complete checkpoint{hint}")
        for name, source in saved.items():
            if checkpoint.shapes[source] != tuple(tensors[name].shape):
                raise ModelError(
                    f"{source} has shape {list(checkpoint.shapes[source])}, but config.json implies "
                    f"{list(tensors[name].shape)}. Use the config that belongs to these weights"
                )
        first = next(iter(saved.values()))
        for name in names:
            tied = name not in saved or checkpoint.equal(first, saved[name])
            parameters[name] = Parameter(names[0], first) if tied else Parameter(name, saved[name])
    used = {saved_as(name) for name in tensors}
    if unused := [name for name, shape in checkpoint.shapes.items() if name not in used and len(shape) == 2]:
        message = "config.json has no use for %d matrices of the checkpoint, such as %s: they are left out"
        logging.getLogger("qcompile").warning(message, len(unused), unused[0])
    return parameters
