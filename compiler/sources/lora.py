"""Merges a LoRA adapter into each matrix as it is read."""

import copy
import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from qcompile.compiler.sources.adapter import Adapter
from qcompile.compiler.sources.checkpoint import Checkpoint
from qcompile.compiler.sources.parameters import Parameter
from qcompile.errors import ModelError

_KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)\.(?:token_adapter\.)?"
    r"(?:(?:lora_(?:embedding_)?|trainable_tokens_)(?P<part>A|B|magnitude_vector|delta)|base_layer)?"
    r"\.?(?P<tensor>weight|bias)?"
)
_WHOLE, _TOKEN_ROWS = "whole", "delta"
_OTHER_MODEL = "Use the model that it was trained on"

_Keys = dict[str, str]
"""The adapter's tensors for one of the model's: a `whole` replacement, LoRA's factors, or the rows of some tokens."""


def merged(sources: Mapping[str, Parameter], adapter: Adapter, model: Any) -> dict[str, Parameter]:
    """Apply the adapter, and give the embedding and the head as many tokens as it has.

    Where it changes one of two tied tensors, they are no longer tied.
    """
    checkpoint = Checkpoint([adapter.weights])
    keys = _keys_by_tensor(checkpoint, sources)
    if not keys:
        raise ModelError(f"{adapter.weights} holds no tensors. Save the adapter again")
    token_tensors = [name for name in _token_tensors(model) if name in sources]
    _share_among_tied(keys, sources, token_tensors, adapter.settings)
    result = dict(sources) | _resized(sources, token_tensors, keys, checkpoint, model)

    for name, own in keys.items():
        parameter = result[name]
        if _WHOLE in own:
            parameter = _replaced(parameter, checkpoint, own[_WHOLE])
        if _TOKEN_ROWS in own:
            parameter = _with_token_rows(parameter, checkpoint, own[_TOKEN_ROWS], adapter.settings)
        if own.keys() - {_WHOLE, _TOKEN_ROWS}:
            parameter = _with_factors(parameter, name.removesuffix(".weight"), checkpoint, own, adapter.settings, model)
        result[name] = parameter

    for name, parameter in result.items():
        if keys.get(name) != keys.get(parameter.name):
            result[name] = replace(parameter, name=name)
    return result


def config_for(config: Any, sources: Mapping[str, Parameter], model: Any) -> Any:
    """Return the config with the number of tokens that `sources` have, which an adapter may have changed."""
    embedding = sources.get(next(iter(_token_tensors(model)), ""))
    if not embedding or embedding.shape[0] == len(model.get_input_embeddings().weight):
        return config
    config = copy.deepcopy(config)
    config.get_text_config(decoder=True).vocab_size = embedding.shape[0]
    return config


def _keys_by_tensor(checkpoint: Checkpoint, sources: Mapping[str, Parameter]) -> dict[str, _Keys]:
    keys: dict[str, _Keys] = {}
    for key in checkpoint.shapes:
        if ".original_module." in key:  # Some releases of PEFT also save the tensor that a trained copy replaces.
            continue
        match = _KEY.fullmatch(re.sub(r"\.(modules_to_save|default)(?=\.|$)", "", key))
        name = f"{match['module']}.{match['tensor'] or 'weight'}" if match else ""
        if not match or name not in sources or (match["part"] and match["tensor"] == "bias"):
            raise ModelError(f"the adapter's {key} belongs to no matrix of this model. {_OTHER_MODEL}")
        keys.setdefault(name, {})[match["part"] or _WHOLE] = key
    return keys


def _token_tensors(model: Any) -> list[str]:
    """Name the tensors with a row for each token, starting with the embedding."""
    paths = {module: path for path, module in model.named_modules()}
    modules = [module for module in (model.get_input_embeddings(), model.get_output_embeddings()) if module in paths]
    return [f"{paths[module]}.{name}" for module in modules for name, _ in module.named_parameters(recurse=False)]


def _share_among_tied(
    keys: dict[str, _Keys], sources: Mapping[str, Parameter], names: list[str], settings: Mapping[str, Any]
) -> None:
    """PEFT loads a saved tensor in place, so one that is tied to it changes too. `modules_to_save` are copies."""
    copied = () if settings.get("ensure_weight_tying") else tuple(settings.get("modules_to_save") or ())
    shared = [name for name in names if not name.removesuffix(".weight").endswith(copied)]
    for name in shared:
        for other in shared:
            if sources[other].name != sources[name].name:
                continue
            for part in keys.get(name, {}).keys() & {_WHOLE, _TOKEN_ROWS}:
                keys.setdefault(other, {})[part] = keys[name][part]


def _resized(
    sources: Mapping[str, Parameter], names: list[str], keys: Mapping[str, _Keys], checkpoint: Checkpoint, model: Any
) -> dict[str, Parameter]:
    """Give the tensors of these names the adapter's number of tokens, if it has another than the model."""
    counts: set[int] = set()
    for name in names:
        own = keys.get(name, {})
        is_embedding = isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Embedding)
        factor = "A" if is_embedding else "B"
        if _WHOLE in own:
            counts.update(checkpoint.shapes[own[_WHOLE]][:1])
        elif factor in own:
            shape = checkpoint.shapes[own[factor]]
            counts.update(shape[-1:] if is_embedding else shape[:1])
    if len(counts) != 1 or counts == {sources[names[0]].shape[0]}:
        return {}
    (count,) = counts
    resized = {}
    for name in names:
        base = sources[name]
        if count > base.shape[0] and _WHOLE not in keys.get(name, {}):
            message = "the adapter adds tokens but did not save %s: as in transformers, their rows start as the mean"
            logging.getLogger("qcompile").warning(message, name)
        resized[name] = replace(base, shape=(count, *base.shape[1:]), source=partial(_read_rows, base, count))
    return resized


def _read_rows(base: Parameter, count: int) -> Tensor:
    rows = base.source()[:count]
    mean = rows.mean(0, dtype=torch.float32).to(rows.dtype)
    return torch.cat([rows, mean.expand(count - len(rows), *mean.shape)])


def _replaced(base: Parameter, checkpoint: Checkpoint, key: str) -> Parameter:
    if (shape := checkpoint.shapes[key]) != base.shape:
        raise ModelError(f"the adapter's {key} has shape {list(shape)}, not {list(base.shape)}. {_OTHER_MODEL}")
    return replace(base, source=partial(checkpoint.read, key))


def _with_token_rows(base: Parameter, checkpoint: Checkpoint, key: str, settings: Mapping[str, Any]) -> Parameter:
    tokens = settings.get("trainable_token_indices") or []
    if isinstance(tokens, dict):
        tokens = next((each for module, each in tokens.items() if f"{module}.token_adapter." in key), [])
    if checkpoint.shapes[key] != (len(tokens), *base.shape[1:]) or max(tokens, default=0) >= base.shape[0]:
        raise ModelError(
            f"the adapter's trainable_token_indices do not fit {base.name}, of shape {list(base.shape)}. "
            "If it added tokens, save it with save_embedding_layers=True"
        )

    def read() -> Tensor:
        return base.source().float().index_copy(0, torch.tensor(tokens), checkpoint.read(key).float())

    return replace(base, source=read)


def _with_factors(
    base: Parameter, path: str, checkpoint: Checkpoint, keys: _Keys, settings: Mapping[str, Any], model: nn.Module
) -> Parameter:
    is_transposed = isinstance(model.get_submodule(path), Conv1D | nn.Embedding)
    down, up = (checkpoint.shapes.get(keys.get(side, ""), ()) for side in "AB")
    shape = base.shape[::-1] if is_transposed else base.shape
    if not len(down) == len(up) == 2 or down[0] != up[1] or (up[0], down[1]) != shape:
        raise ModelError(f"the adapter's matrices for {path} do not fit its shape {list(base.shape)}. {_OTHER_MODEL}")
    scale = _scale(settings, path, rank=down[0])
    return replace(base, source=partial(_merge, base, checkpoint, keys, scale, is_transposed))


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
    factors = {part: checkpoint.read(key).float() for part, key in keys.items() if part != _WHOLE}
    weight = base.source().float()
    weight = (weight.T if is_transposed else weight).addmm(factors["B"], factors["A"], alpha=scale)
    if "magnitude_vector" in factors:  # DoRA
        weight *= factors["magnitude_vector"].view(-1, 1) / weight.norm(dim=1, keepdim=True)
    return weight.T if is_transposed else weight
