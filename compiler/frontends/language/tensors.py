"""Builds transformers' model without weights, and matches its tensors with those of a checkpoint."""

import copy
import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from transformers import core_model_loading as loading

from qcompile.compiler.frontends.language.quantized_tensors import find_quantized
from qcompile.compiler.frontends.language.renaming import Renaming
from qcompile.compiler.sources.checkpoint import Checkpoint
from qcompile.compiler.sources.gguf.names import is_gguf
from qcompile.compiler.sources.model_classes import auto_class, text_only_attention, without_timm
from qcompile.compiler.sources.parameters import Parameter
from qcompile.compiler.sources.prequantized.schemes import Scheme
from qcompile.compiler.sources.transformers_types import HfConfig, HfModel
from qcompile.errors import ModelError, first_line, unsupported

_PEFT_PARTS = {"base_layer", "lora_A", "lora_B", "lora_embedding_A", "modules_to_save", "ia3_l", "prompt_encoder"}
_OTHER_MEDIA_PARTS = {
    *("visual", "vision_tower", "vision_model", "audio_tower", "multi_modal_projector"),
    *("talker", "token2wav", "code2wav"),
}
"""What a multimodal checkpoint has beside its text model. A note of its own says that those are left out."""
_FSDP_PARTS = {"_flat_param", "flat_param"}


def meta_model(config: HfConfig, attention: str | None = None, experts: str = "eager") -> HfModel:
    """Build the model in fp32, with parameters that have no data.

    Its buffers have the values that transformers computes when it loads a model. `attention` and `experts` name
    implementations that are registered with transformers.
    """
    builder = auto_class(config)
    assert builder, "`load_config` refuses any other"
    options = {"dtype": torch.float32, "attn_implementation": text_only_attention(config, attention)}
    try:
        with torch.device("meta"), without_timm():
            model = builder.from_config(copy.deepcopy(config), trust_remote_code=False, **options).eval()
        for parameter in model.parameters():
            parameter.requires_grad_(False)
            parameter._is_hf_initialized = True  # So that `initialize_weights` fills only the buffers.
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
    """Return whether the module goes through transformers' interface for mixtures of experts."""
    return hasattr(module, "_apply_gate") and hasattr(module, "is_concatenated")


def set_tensor(model: torch.nn.Module, name: str, tensor: Tensor) -> None:
    """Replace the model's parameter or buffer of this name, without making `tensor` an `nn.Parameter`."""
    path, _, key = name.rpartition(".")
    module = model.get_submodule(path)
    if key in module._parameters:
        module._parameters[key] = tensor  # type: ignore[assignment]
    else:
        module._buffers[key] = tensor


@dataclass(frozen=True)
class _SavedTensor:
    """One of the model's tensors, as the checkpoint provides it."""

    keys: tuple[str, ...]
    """The checkpoint's tensors that it is made of."""
    shape: tuple[int, ...]
    read: Callable[[], Tensor]


def read_parameters(model: HfModel, shards: list[Path], scheme: Scheme | None) -> dict[str, Parameter]:
    """Return what `find_parameters` does, from the files of a checkpoint or of a GGUF model."""
    if is_gguf(shards[0]):
        from qcompile.compiler.sources.gguf.parameters import gguf_parameters  # Most compiles need no gguf.

        return gguf_parameters(model, shards)
    if scheme and scheme.layout == "gguf":
        raise ModelError("config.json says that the weights are in GGUF, and they are not. Give the .gguf file itself")
    return find_parameters(model, Checkpoint(shards), scheme)


def find_parameters(model: HfModel, checkpoint: Checkpoint, scheme: Scheme | None) -> dict[str, Parameter]:
    """Return the model's parameters, and the buffers that the checkpoint has, by name.

    Tied tensors get the same `Parameter.name`. A tied tensor may be saved under either name. If it is saved under
    both with different values, the two are not tied after all, as in transformers.
    """
    renaming = Renaming(model, checkpoint)
    prequantized, quantized_keys = find_quantized(renaming, checkpoint, scheme) if scheme else ({}, set())
    saved = _saved_tensors(model, checkpoint, renaming, checkpoint.shapes.keys() - quantized_keys)
    _refuse_training_state(checkpoint, saved)
    tensors = dict(model.named_parameters(remove_duplicate=False))
    tensors |= {name: buffer for name, buffer in model.named_buffers(remove_duplicate=False) if name in saved}

    tied_names: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        if name not in prequantized:
            tied_names.setdefault(id(tensor), []).append(name)
    parameters = dict(prequantized)
    for names in tied_names.values():
        parameters |= _tied_parameters(names, tensors[names[0]], saved, checkpoint)

    used_keys = {key for name in tensors if name in saved for key in saved[name].keys}
    _warn_of_unused_matrices(checkpoint, used_keys | quantized_keys)
    return {name: parameters[name] for name in tensors}


def _saved_tensors(
    model: HfModel, checkpoint: Checkpoint, renaming: Renaming, keys: Collection[str]
) -> dict[str, _SavedTensor]:
    """Return the checkpoint's tensors of these `keys`, by their names in the model."""
    state = renaming.state
    saved: dict[str, _SavedTensor] = {}
    patterns_by_target: dict[str, dict[str, str]] = {}
    for key in sorted(keys, key=loading.dot_natural_key):
        name, pattern = renaming.target_of(key)
        if pattern:
            patterns_by_target.setdefault(name, {})[key] = pattern
        elif name in state:
            read = checkpoint.read if state[name].is_floating_point() else checkpoint.read_any
            saved[name] = _SavedTensor(keys=(key,), shape=checkpoint.shapes[key], read=partial(read, key))

    for target, patterns in patterns_by_target.items():
        converter = renaming.converter_of(next(iter(patterns.values())))
        conversion = _Conversion(model=model, converter=converter, target=target, patterns=patterns)
        saved |= conversion.results(checkpoint)
    return saved


@dataclass(frozen=True)
class _Conversion:
    """One use of a transformers rule that stacks or splits a checkpoint's tensors into one or more of the model's."""

    model: HfModel
    converter: loading.WeightConverter
    target: str
    """The name of the first tensor that it makes."""
    patterns: dict[str, str]
    """The rule's source pattern that matched each of the checkpoint's keys."""

    def results(self, checkpoint: Checkpoint) -> dict[str, _SavedTensor]:
        """Return the tensors that it makes, by name. Their shapes come from a run without data."""

        def without_data(key: str) -> Tensor:
            return torch.empty(checkpoint.shapes[key], device="meta")

        def read(name: str) -> Tensor:
            return self._run(checkpoint.read)[name]

        return {
            name: _SavedTensor(keys=tuple(self.patterns), shape=tuple(tensor.shape), read=partial(read, name))
            for name, tensor in self._run(without_data).items()
        }

    def _run(self, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.patterns.items():
            converter.add_tensor(self.target, key, pattern, partial(read, key))
        try:
            converted = converter.convert(self.target, model=self.model, config=self.model.config)
        except (RuntimeError, ValueError, LookupError) as error:
            cause = first_line(error)
            raise ModelError(f"the parts of {self.target} do not fit together ({cause}). Use another copy") from error
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}


def _refuse_training_state(checkpoint: Checkpoint, saved: Mapping[str, _SavedTensor]) -> None:
    """Refuse a checkpoint that still has PEFT's layers or FSDP's flat parameters."""
    known_keys = {key for tensor in saved.values() for key in tensor.keys}
    for key in checkpoint.shapes:
        if key in known_keys:
            continue
        parts = set(key.split("."))
        if parts & _PEFT_PARTS:
            raise ModelError(
                f"the checkpoint has unmerged PEFT layers, such as {key}. "
                "Save it after merge_and_unload, or save the adapter alone and give it to --lora"
            )
        if parts & _FSDP_PARTS:
            raise ModelError(f"the checkpoint has FSDP's flat parameters, such as {key}. Save its full state dict")


def _tied_parameters(
    names: list[str], tensor: Tensor, saved: Mapping[str, _SavedTensor], checkpoint: Checkpoint
) -> dict[str, Parameter]:
    """Return a parameter for each of the names that the model has for `tensor`. Most tensors have one."""
    shape = tuple(tensor.shape)
    copies = [saved[name] for name in names if name in saved]
    if not copies:
        raise _missing_tensor(names[0], saved, checkpoint)
    for saved_copy in copies:
        _check_shape(saved_copy, shape)

    first = copies[0]
    parameters = {}
    for name in names:
        saved_copy = saved.get(name, first)
        if saved_copy is first or torch.equal(saved_copy.read(), first.read()):
            parameters[name] = Parameter(name=names[0], shape=shape, source=first.read, dtype=tensor.dtype)
        else:
            parameters[name] = Parameter(name=name, shape=shape, source=saved_copy.read, dtype=tensor.dtype)
    return parameters


def _missing_tensor(name: str, saved: Mapping[str, _SavedTensor], checkpoint: Checkpoint) -> ModelError:
    module = name.rpartition(".")[0]
    lookalikes = [key for key in checkpoint.shapes if f"{module}." in key and key not in saved]
    if lookalikes:
        return ModelError(
            f"the checkpoint has no tensor {name}, but it has {lookalikes[0]}. "
            "Use the config that belongs to these weights, or save the model without what wraps or alters it"
        )
    hint = ', or set "tie_word_embeddings" to true if it is tied' if "head" in name else ""
    return ModelError(f"the checkpoint has no tensor {name}. Use a complete checkpoint{hint}")


def _check_shape(saved: _SavedTensor, expected: tuple[int, ...]) -> None:
    if saved.shape == expected:
        return
    is_flattened = len(saved.shape) == 1 and len(expected) > 1
    if is_flattened or saved.shape == (0,):
        raise ModelError(
            f"{saved.keys[0]} is flat or empty, as DeepSpeed's ZeRO-3 and FSDP keep it during training. "
            "Gather the full state before saving, or convert it with zero_to_fp32.py"
        )
    raise ModelError(
        f"{saved.keys[0]} has shape {list(saved.shape)}, but config.json implies {list(expected)}. "
        "Use the config that belongs to these weights"
    )


def _warn_of_unused_matrices(checkpoint: Checkpoint, used_keys: set[str]) -> None:
    matrices = [key for key, shape in checkpoint.shapes.items() if len(shape) == 2]
    unused = [key for key in matrices if key not in used_keys and _OTHER_MEDIA_PARTS.isdisjoint(key.split("."))]
    if unused:
        message = "config.json has no use for %d matrices of the checkpoint, such as %s: they are left out"
        logging.getLogger("qcompile").warning(message, len(unused), unused[0])
