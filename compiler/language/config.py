"""Reads a model's config, and refuses what plainly cannot be compiled before any weight is fetched."""

from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from qcompile.errors import ModelError, unsupported
from qcompile.files import read_json_object


def load_config(folder: Path) -> Any:
    settings = read_json_object(folder / "config.json")
    settings.pop("quantization_config", None)  # `imports/schemes.py` reads it.
    model_type = settings.get("model_type")
    if "AutoModelForCausalLM" in (settings.get("auto_map") or {}) and not _is_built_in(settings):
        raise unsupported("it needs its own code (auto_map), which qcompile does not run")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise unsupported(f"transformers {transformers.__version__} has no model type {model_type!r}")
    try:
        config = transformers.CONFIG_MAPPING[model_type].from_dict(
            transformers.PreTrainedConfig._decode_special_floats(settings)
        )
    except Exception as error:  # transformers' validators raise errors of several kinds.
        cause = " ".join(str(error).split())
        raise ModelError(f"transformers rejects {folder / 'config.json'} ({cause}). Correct it") from error
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ModelError(f"{model_type} is no causal language model. Use qcompile.compile_module, from Python")
    _check_layers(config.get_text_config(decoder=True), transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)])
    return config


def _is_built_in(settings: dict[str, Any]) -> bool:
    """Whether transformers has since gained the very class that the model brought with it."""
    name = str(settings["auto_map"]["AutoModelForCausalLM"]).rpartition(".")[2]
    return bool(name == MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(str(settings.get("model_type"))))


def _check_layers(text: Any, model_class: Any) -> None:
    kinds = set(getattr(text, "layer_types", None) or [])
    if kinds & {"linear_attention", "mamba", "conv", "hybrid", "hybrid_sliding"}:
        raise unsupported("it has state-space, recurrent or convolutional layers")
    if not model_class._can_set_attn_implementation():
        raise unsupported("it computes attention in code of its own, and not through transformers' attention interface")
    heads, kv_heads = (vars(text).get(name) for name in ("num_attention_heads", "num_key_value_heads"))
    if isinstance(heads, int) and isinstance(kv_heads, int) and (kv_heads < 1 or heads % kv_heads):
        raise ModelError("num_attention_heads is no multiple of num_key_value_heads. Correct config.json")
