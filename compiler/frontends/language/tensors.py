"""Builds transformers' model without weights, and matches its tensors with those of a checkpoint."""

import copy
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from qcompile.compiler.sources.checkpoint import Checkpoint
from qcompile.compiler.sources.parameters import Parameter
from qcompile.compiler.sources.prequantized.matrix import import_matrix
from qcompile.compiler.sources.prequantized.schemes import Scheme
from qcompile.errors import ModelError, first_line, unsupported

_PEFT_PARTS = {"base_layer", "lora_A", "lora_B", "lora_embedding_A", "modules_to_save", "ia3_l", "prompt_encoder"}


def meta_model(config: Any, attention: str | None = None, experts: str = "eager") -> Any:
    """Its parameters have no data. Its buffers have the values that transformers computes when it loads a model."""
    try:
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(
                copy.deepcopy(config), dtype=torch.float32, attn_implementation=attention, trust_remote_code=False
            ).eval()
        for parameter in model.parameters():
            parameter.requires_grad_(False)._is_hf_initialized = True
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                setattr(module, name, torch.zeros_like(buffer, device="cpu"))
            if is_experts(module):
                module.config._experts_implementation = experts
        model.initialize_weights()
        return model
    except Exception as error:  # A bad value in the config surfaces as whatever Python makes of it.
        if isinstance(error, KeyError) and error.args == (attention,):
            raise unsupported("it picks its attention from a list of its own") from error
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise ModelError(f"transformers cannot build this model ({cause}). Check its config.json") from error


def is_experts(module: torch.nn.Module) -> bool:
    """Whether it goes through transformers' interface for mixtures of experts."""
    return hasattr(module, "_apply_gate") and hasattr(module, "is_concatenated")


def set_tensor(model: torch.nn.Module, name: str, tensor: Tensor) -> None:
    path, _, key = name.rpartition(".")
    module = model.get_submodule(path)
    (module._parameters if key in module._parameters else module._buffers)[key] = tensor  # type: ignore[assignment]


@dataclass(frozen=True)
class _Saved:
    keys: tuple[str, ...]
    """The checkpoint's tensors that it is made of."""
    shape: tuple[int, ...]
    read: Callable[[], Tensor]


def _saved_tensors(model: Any, checkpoint: Checkpoint) -> dict[str, _Saved]:
    """By their names in the model. transformers' own rules rename them, and stack or split them."""
    rules, state = [] if checkpoint.held else get_model_conversion_mapping(model), model.state_dict()
    renamings, converters = (
        [rule for rule in rules if isinstance(rule, kind)] for kind in (loading.WeightRenaming, loading.WeightConverter)
    )
    saved, parts = {}, dict[str, dict[str, str]]()
    for key in sorted(checkpoint.shapes, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in state:
            name, pattern = key, None
        if pattern:
            parts.setdefault(name, {})[key] = pattern
        elif name in state:
            is_float = state[name].is_floating_point()
            read = partial(checkpoint.read if is_float else checkpoint.read_any, key)
            saved[name] = _Saved((key,), checkpoint.shapes[key], read)

    def convert(first: str, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        rule = copy.deepcopy(next(each for each in converters if set(each.source_patterns) & {*parts[first].values()}))
        for key, pattern in parts[first].items():
            rule.add_tensor(first, key, pattern, partial(read, key))
        try:
            found = rule.convert(first, model=model, config=model.config)
        except (RuntimeError, ValueError, LookupError) as error:
            cause = first_line(error)
            raise ModelError(f"the parts of {first} do not fit together ({cause}). Use another copy") from error
        return {name: each[0] if isinstance(each, list) else each for name, each in found.items()}

    def converted(first: str, name: str) -> Tensor:
        return convert(first, checkpoint.read)[name]

    for first, keys in parts.items():
        for name, empty in convert(first, lambda key: torch.empty(checkpoint.shapes[key], device="meta")).items():
            saved[name] = _Saved(tuple(keys), tuple(empty.shape), partial(converted, first, name))
    return saved


def find_parameters(model: Any, checkpoint: Checkpoint, scheme: Scheme | None) -> dict[str, Parameter]:
    """The model's parameters, and the buffers that the checkpoint has, by name. Tied tensors share one.

    A tied tensor may be saved under either name. If it is saved under both with different values, the two
    are not tied after all, as in transformers.
    """
    saved = _saved_tensors(model, checkpoint)
    _refuse_training_state(checkpoint, saved)
    tensors = dict(model.named_parameters(remove_duplicate=False))
    tensors |= {name: each for name, each in model.named_buffers(remove_duplicate=False) if name in saved}

    parameters: dict[str, Parameter] = {}
    aliases: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        if scheme and tensor.ndim == 2 and (imported := import_matrix(checkpoint, scheme, name, *tensor.shape)):
            parameters[name] = Parameter(name, tuple(tensor.shape), imported.dequantize, imported=imported)
        else:
            aliases.setdefault(id(tensor), []).append(name)
    imported_layers = tuple(name.removesuffix("weight") for name in parameters)
    if scheme and not parameters:
        raise ModelError(
            f"config.json says that this checkpoint is quantized ({scheme.method}), but it has no such tensors. "
            "Use the config that belongs to these weights"
        )
    for names in aliases.values():
        parameters |= _tied(names, tensors[names[0]], saved, checkpoint)

    used = {key for name in tensors if name in saved for key in saved[name].keys}
    matrices = (name for name, shape in checkpoint.shapes.items() if len(shape) == 2)
    if unused := [name for name in matrices if name not in used and not name.startswith(imported_layers)]:
        message = "config.json has no use for %d matrices of the checkpoint, such as %s: they are left out"
        logging.getLogger("qcompile").warning(message, len(unused), unused[0])
    return {name: parameters[name] for name in tensors}


def _refuse_training_state(checkpoint: Checkpoint, saved: Mapping[str, _Saved]) -> None:
    known = {key for each in saved.values() for key in each.keys}
    for key in (key for key in checkpoint.shapes if key not in known):
        parts = set(key.split("."))
        if parts & _PEFT_PARTS:
            raise ModelError(
                f"the checkpoint has unmerged PEFT layers, such as {key}. "
                "Save it after merge_and_unload, or save the adapter alone and give it to --lora"
            )
        if parts & {"_flat_param", "flat_param"}:
            raise ModelError(f"the checkpoint has FSDP's flat parameters, such as {key}. Save its full state dict")


def _tied(
    names: list[str], tensor: Tensor, saved: Mapping[str, _Saved], checkpoint: Checkpoint
) -> dict[str, Parameter]:
    shape, found = tuple(tensor.shape), [saved[name] for name in names if name in saved]
    if not found:
        module = names[0].rpartition(".")[0]
        if renamed := [key for key in checkpoint.shapes if f"{module}." in key and key not in saved]:
            raise ModelError(
                f"the checkpoint has no tensor {names[0]}, but it has {renamed[0]}. "
                "Use the config that belongs to these weights, or save the model without what wraps or alters it"
            )
        hint = ', or set "tie_word_embeddings" to true if it is tied' if "head" in names[0] else ""
        raise ModelError(f"the checkpoint has no tensor {names[0]}. Use a complete checkpoint{hint}")
    for each in found:
        if each.shape != shape and len(each.shape) == 1 and (len(shape) > 1 or each.shape == (0,)):
            raise ModelError(
                f"{each.keys[0]} is flat or empty, as DeepSpeed's ZeRO-3 and FSDP keep it during training. "
                "Gather the full state before saving, or convert it with zero_to_fp32.py"
            )
        if each.shape != shape:
            raise ModelError(
                f"{each.keys[0]} has shape {list(each.shape)}, but config.json implies {list(shape)}. "
                "Use the config that belongs to these weights"
            )
    parameters = {}
    for name in names:
        own = saved.get(name, found[0])
        is_tied = own is found[0] or torch.equal(own.read(), found[0].read())
        own_name, read = (names[0], found[0].read) if is_tied else (name, own.read)
        parameters[name] = Parameter(own_name, shape, read, dtype=tensor.dtype)
    return parameters
