"""Merges a LoRA adapter into each matrix as it is read."""

import copy
import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from qcompile.compiler.sources.adapter import Adapter
from qcompile.compiler.sources.checkpoint import Checkpoint
from qcompile.compiler.sources.parameters import Parameter
from qcompile.compiler.sources.transformers_types import HfConfig, HfModel
from qcompile.errors import ModelError
from qcompile.files import JsonObject

_log = logging.getLogger("qcompile")

_KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)\.(?:token_adapter\.)?"
    r"(?:(?:lora_(?:embedding_)?|trainable_tokens_)(?P<part>A|B|magnitude_vector|delta)|base_layer)?"
    r"\.?(?P<tensor>weight|bias)?"
)
"""A key of an adapter's checkpoint, such as `base_model.model.lm_head.lora_A.weight`."""
_KEY_FILLERS = re.compile(r"\.(modules_to_save|default)(?=\.|$)")
_OTHER_MODEL = "Use the model that it was trained on"

# The parts that an adapter can have for one tensor of the model.
_LORA_A = "A"
_LORA_B = "B"
_DORA_MAGNITUDE = "magnitude_vector"
_TOKEN_ROWS = "delta"  # New rows for PEFT's trainable tokens.
_WHOLE = "whole"  # A replacement for the tensor.

_PartKeys = dict[str, str]
"""The key in the adapter's checkpoint of each part that it has for one tensor."""


def merged(sources: Mapping[str, Parameter], adapter: Adapter, model: HfModel) -> dict[str, Parameter]:
    """Apply the adapter, and give the embedding and the head as many tokens as it has.

    Where it changes one of two tied tensors, they are no longer tied.
    """
    checkpoint = Checkpoint([adapter.weights])
    parts_of = _parts_by_tensor(checkpoint, sources)
    if not parts_of:
        raise ModelError(f"{adapter.weights} holds no tensors. Save the adapter again")
    token_tensors = [name for name in _token_tensors(model) if name in sources]
    _share_among_tied(parts_of, sources, token_tensors, adapter.settings)
    parameters = dict(sources) | _resized(sources, token_tensors, parts_of, checkpoint, model)

    for name, parts in parts_of.items():
        parameter = parameters[name]
        if _WHOLE in parts:
            parameter = _replaced(parameter, checkpoint, parts[_WHOLE])
        if _TOKEN_ROWS in parts:
            parameter = _with_token_rows(parameter, checkpoint, parts[_TOKEN_ROWS], adapter.settings)
        if parts.keys() - {_WHOLE, _TOKEN_ROWS}:
            module_path = name.removesuffix(".weight")
            parameter = _with_lora(parameter, module_path, checkpoint, parts, adapter.settings, model)
        parameters[name] = parameter

    # Tied tensors share a `Parameter.name`. One that is adapted differently from the other takes its own.
    for name, parameter in parameters.items():
        if parts_of.get(name) != parts_of.get(parameter.name):
            parameters[name] = replace(parameter, name=name)
    return parameters


def config_for(config: HfConfig, sources: Mapping[str, Parameter], model: HfModel) -> HfConfig:
    """Return the config with the number of tokens that `sources` have, which an adapter may have changed."""
    token_tensors = _token_tensors(model)
    embedding = sources.get(token_tensors[0]) if token_tensors else None
    if not embedding or embedding.shape[0] == len(model.get_input_embeddings().weight):
        return config
    config = copy.deepcopy(config)
    config.get_text_config(decoder=True).vocab_size = embedding.shape[0]
    return config


def _parts_by_tensor(checkpoint: Checkpoint, sources: Mapping[str, Parameter]) -> dict[str, _PartKeys]:
    """Group the adapter's keys by the name of the model's tensor that they change."""
    parts_of: dict[str, _PartKeys] = {}
    for key in checkpoint.shapes:
        if ".original_module." in key:  # Some releases of PEFT also save the tensor that a trained copy replaces.
            continue
        match = _KEY.fullmatch(_KEY_FILLERS.sub("", key))
        name = f"{match['module']}.{match['tensor'] or 'weight'}" if match else ""
        if not match or name not in sources or (match["part"] and match["tensor"] == "bias"):
            raise ModelError(f"the adapter's {key} belongs to no matrix of this model. {_OTHER_MODEL}")
        part = match["part"] or _WHOLE
        parts_of.setdefault(name, {})[part] = key
    return parts_of


def _token_tensors(model: HfModel) -> list[str]:
    """Name the tensors with a row for each token, starting with the embedding."""
    paths = {module: path for path, module in model.named_modules()}
    names: list[str] = []
    for module in (model.get_input_embeddings(), model.get_output_embeddings()):
        if module in paths:
            names += [f"{paths[module]}.{name}" for name, _ in module.named_parameters(recurse=False)]
    return names


def _share_among_tied(
    parts_of: dict[str, _PartKeys], sources: Mapping[str, Parameter], token_tensors: list[str], settings: JsonObject
) -> None:
    """Add each tensor's replacement and token rows to the parts of the tensors that are tied to it.

    PEFT loads a saved tensor in place, so one that is tied to it changes too. `modules_to_save` are copies.
    """
    copied_modules = () if settings.get("ensure_weight_tying") else tuple(settings.get("modules_to_save") or ())
    loaded_in_place = [name for name in token_tensors if not name.removesuffix(".weight").endswith(copied_modules)]
    for name in loaded_in_place:
        for other in loaded_in_place:
            if sources[other].name != sources[name].name:
                continue
            for part in parts_of.get(name, {}).keys() & {_WHOLE, _TOKEN_ROWS}:
                parts_of.setdefault(other, {})[part] = parts_of[name][part]


def _vocabulary_sizes(
    token_tensors: list[str], parts_of: Mapping[str, _PartKeys], checkpoint: Checkpoint, model: HfModel
) -> set[int]:
    """Return the numbers of tokens that the shapes of the adapter's tensors imply."""
    sizes: set[int] = set()
    for name in token_tensors:
        parts = parts_of.get(name, {})
        module = model.get_submodule(name.rpartition(".")[0])
        # The slices are empty for a malformed tensor without axes, which is refused later.
        if _WHOLE in parts:
            sizes.update(checkpoint.shapes[parts[_WHOLE]][:1])
        elif isinstance(module, nn.Embedding):
            if _LORA_A in parts:
                sizes.update(checkpoint.shapes[parts[_LORA_A]][-1:])
        elif _LORA_B in parts:
            sizes.update(checkpoint.shapes[parts[_LORA_B]][:1])
    return sizes


def _resized(
    sources: Mapping[str, Parameter],
    token_tensors: list[str],
    parts_of: Mapping[str, _PartKeys],
    checkpoint: Checkpoint,
    model: HfModel,
) -> dict[str, Parameter]:
    """Return the token tensors with the adapter's number of tokens, if that differs from the model's."""
    sizes = _vocabulary_sizes(token_tensors, parts_of, checkpoint, model)
    if len(sizes) != 1:
        return {}
    (vocabulary,) = sizes
    if vocabulary == sources[token_tensors[0]].shape[0]:
        return {}
    resized = {}
    for name in token_tensors:
        base = sources[name]
        if vocabulary > base.shape[0] and _WHOLE not in parts_of.get(name, {}):
            message = "the adapter adds tokens but did not save %s: as in transformers, their rows start as the mean"
            _log.warning(message, name)
        shape = (vocabulary, *base.shape[1:])
        resized[name] = replace(base, shape=shape, source=partial(_read_resized, base, vocabulary))
    return resized


def _read_resized(base: Parameter, row_count: int) -> Tensor:
    """Read `base`, cut to `row_count` rows or padded to that with its mean row."""
    rows = base.source()[:row_count]
    mean = rows.mean(0, dtype=torch.float32).to(rows.dtype)
    padding = mean.expand(row_count - len(rows), *mean.shape)
    return torch.cat([rows, padding])


def _replaced(base: Parameter, checkpoint: Checkpoint, key: str) -> Parameter:
    """Return `base` with the adapter's tensor in its place."""
    shape = checkpoint.shapes[key]
    if shape != base.shape:
        raise ModelError(f"the adapter's {key} has shape {list(shape)}, not {list(base.shape)}. {_OTHER_MODEL}")
    return replace(base, source=partial(checkpoint.read, key))


def _with_token_rows(base: Parameter, checkpoint: Checkpoint, key: str, settings: JsonObject) -> Parameter:
    """Return `base` with the adapter's rows for its trainable tokens."""
    tokens = settings.get("trainable_token_indices") or []
    if isinstance(tokens, dict):
        matching = [indices for module, indices in tokens.items() if f"{module}.token_adapter." in key]
        tokens = matching[0] if matching else []
    expected_shape = (len(tokens), *base.shape[1:])
    if checkpoint.shapes[key] != expected_shape or max(tokens, default=0) >= base.shape[0]:
        raise ModelError(
            f"the adapter's trainable_token_indices do not fit {base.name}, of shape {list(base.shape)}. "
            "If it added tokens, save it with save_embedding_layers=True"
        )

    def read() -> Tensor:
        weight = base.source().float()
        return weight.index_copy(0, torch.tensor(tokens), checkpoint.read(key).float())

    return replace(base, source=read)


def _with_lora(
    base: Parameter, path: str, checkpoint: Checkpoint, parts: _PartKeys, settings: JsonObject, model: HfModel
) -> Parameter:
    """Return `base + scale * B @ A` for the module at `path`, with DoRA's magnitudes if the adapter has them."""
    is_transposed = isinstance(model.get_submodule(path), Conv1D | nn.Embedding)
    shape = base.shape[::-1] if is_transposed else base.shape
    part_shapes = {part: checkpoint.shapes[key] for part, key in parts.items()}
    a_shape = part_shapes.get(_LORA_A, ())  # [rank, inputs]
    b_shape = part_shapes.get(_LORA_B, ())  # [outputs, rank]
    are_matrices = len(a_shape) == len(b_shape) == 2
    if not are_matrices or a_shape[0] != b_shape[1] or (b_shape[0], a_shape[1]) != shape:
        raise ModelError(f"the adapter's matrices for {path} do not fit its shape {list(base.shape)}. {_OTHER_MODEL}")
    scale = _lora_scale(settings, path, rank=a_shape[0])
    return replace(base, source=partial(_read_merged, base, checkpoint, parts, scale, is_transposed))


def _lora_scale(settings: JsonObject, path: str, rank: int) -> float:
    """Return `alpha / rank` for the module at `path`, or `alpha / sqrt(rank)` with rsLoRA."""
    try:
        alpha = settings.get("lora_alpha", 8)
        for pattern, pattern_alpha in (settings.get("alpha_pattern") or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", path):
                alpha = pattern_alpha
                break
        divisor = rank**0.5 if settings.get("use_rslora") else rank
        return float(alpha / divisor)
    except (re.error, TypeError, AttributeError) as error:
        raise ModelError(f"the adapter's lora_alpha or alpha_pattern is not valid ({error}). Correct it") from error


def _read_merged(
    base: Parameter, checkpoint: Checkpoint, parts: _PartKeys, scale: float, is_transposed: bool
) -> Tensor:
    tensors = {part: checkpoint.read(key).float() for part, key in parts.items() if part != _WHOLE}
    weight = base.source().float()
    if is_transposed:
        weight = weight.T
    weight = weight.addmm(tensors[_LORA_B], tensors[_LORA_A], alpha=scale)
    if _DORA_MAGNITUDE in tensors:
        weight *= tensors[_DORA_MAGNITUDE].view(-1, 1) / weight.norm(dim=1, keepdim=True)
    return weight.T if is_transposed else weight
