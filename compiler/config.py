"""Reads a model's config, and refuses what cannot be compiled before any weight is fetched."""

from pathlib import Path
from typing import Any

import transformers

from qcompile.errors import ModelError
from qcompile.files import read_json_object

_MODEL_TYPES = ("llama",)


def load_config(folder: Path) -> Any:
    settings = read_json_object(folder / "config.json")
    settings.pop("quantization_config", None)  # `imports/schemes.py` reads it.
    model_type = settings.get("model_type")
    if model_type not in _MODEL_TYPES:
        raise ModelError(
            f"model type {model_type!r} is not supported. Use a model whose type is {', '.join(_MODEL_TYPES)}"
        )
    if "AutoModelForCausalLM" in (settings.get("auto_map") or {}):
        raise ModelError("this model needs its own code (auto_map), which qcompile does not run. Use a plain Llama")
    try:
        config = transformers.CONFIG_MAPPING[model_type].from_dict(settings)
    except Exception as error:  # transformers' validators raise errors of several kinds.
        cause = " ".join(str(error).split())
        raise ModelError(f"transformers rejects {folder / 'config.json'} ({cause}). Correct it") from error
    if config.num_key_value_heads < 1 or config.num_attention_heads % config.num_key_value_heads:
        raise ModelError("num_attention_heads is no multiple of num_key_value_heads. Correct config.json")
    if config.head_dim % 2:
        raise ModelError(f"rotary embedding needs an even head size, not {config.head_dim}. Correct config.json")
    return config
