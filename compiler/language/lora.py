"""Merges a LoRA adapter into each matrix as it is read."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from qcompile.compiler.adapter import Adapter
from qcompile.compiler.checkpoint import Checkpoint
from qcompile.compiler.parameters import Parameter
from qcompile.errors import ModelError

_KEY = re.compile(
    r"(?:base_model\.model\.)?(.+?)\.(?:lora_(?:embedding_)?(A|B|magnitude_vector)|base_layer)?\.?(weight|bias)?"
)
_OTHER_MODEL = "Use the model that it was trained on"


def merged(sources: Mapping[str, Parameter], adapter: Adapter, model: nn.Module) -> dict[str, Parameter]:
    """Where the adapter changes one of two tied tensors, they are no longer tied."""
    checkpoint, changed, factors = Checkpoint([adapter.weights]), {}, dict[str, dict[str, str]]()
    for key, shape in checkpoint.shapes.items():
        parts = _KEY.fullmatch(key)
        name = f"{parts[1]}.{parts[3] or 'weight'}" if parts else ""
        if not parts or name not in sources or (parts[2] and parts[3] == "bias"):
            raise ModelError(f"the adapter's {key} belongs to no matrix of this model. {_OTHER_MODEL}")
        if parts[2]:
            factors.setdefault(name, {})[parts[2]] = key
        elif shape != sources[name].shape:
            raise ModelError(
                f"the adapter's {key} has shape {list(shape)}, not {list(sources[name].shape)}. {_OTHER_MODEL}"
            )
        else:
            changed[name] = replace(sources[name], source=partial(checkpoint.read, key))
    for name, keys in factors.items():
        base, path = changed.get(name, sources[name]), name.removesuffix(".weight")
        is_transposed = isinstance(model.get_submodule(path), Conv1D | nn.Embedding)
        down, up = (checkpoint.shapes.get(keys.get(side, ""), ()) for side in "AB")
        if (
            not len(down) == len(up) == 2
            or down[0] != up[1]
            or (up[0], down[1]) != base.shape[:: -1 if is_transposed else 1]
        ):
            raise ModelError(
                f"the adapter's matrices for {path} do not fit its shape {list(base.shape)}. {_OTHER_MODEL}"
            )
        scale = _scale(adapter.settings, path, rank=down[0])
        changed[name] = replace(base, source=partial(_merge, base, checkpoint, keys, scale, is_transposed))
    if not changed:
        raise ModelError(f"{adapter.weights} holds no tensors. Save the adapter again")
    untied = {sources[name].name for name in changed}
    return {
        name: replace(each, name=name) if each.name in untied else each for name, each in {**sources, **changed}.items()
    }


def _scale(settings: Mapping[str, Any], path: str, rank: int) -> float:
    try:
        patterns = (settings.get("alpha_pattern") or {}).items()
        alphas = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", path))
        return float(next(alphas, settings.get("lora_alpha", 8)) / (rank**0.5 if settings.get("use_rslora") else rank))
    except (re.error, TypeError, AttributeError) as error:
        raise ModelError(f"the adapter's lora_alpha or alpha_pattern is not valid ({error}). Correct it") from error


def _merge(
    base: Parameter, checkpoint: Checkpoint, keys: Mapping[str, str], scale: float, is_transposed: bool
) -> Tensor:
    factors, weight = {side: checkpoint.read(key).float() for side, key in keys.items()}, base.source().float()
    weight = (weight.T if is_transposed else weight).addmm(factors["B"], factors["A"], alpha=scale)
    if "magnitude_vector" in factors:  # DoRA
        weight *= factors["magnitude_vector"].view(-1, 1) / weight.norm(dim=1, keepdim=True)
    return weight.T if is_transposed else weight
