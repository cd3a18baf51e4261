"""Reads a model's config, and refuses what plainly cannot be compiled before any weight is fetched."""

from pathlib import Path

import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)

from qcompile.compiler.frontends.language.recurrent import has_recurrent_functions
from qcompile.compiler.sources.model_classes import model_classes
from qcompile.compiler.sources.transformers_types import HfConfig, HfModel
from qcompile.errors import ModelError, unsupported
from qcompile.files import JsonObject, read_json_object

_OTHER_MEDIA = {
    "whisper": "transcribes speech, which its decoder cannot do without the encoder",
    "moss_transcribe_diarize": "transcribes speech, which its decoder cannot do without the encoder",
    "trocr": "reads images, which its decoder cannot do without an encoder",
    "moshi": "takes and makes audio",
    "musicgen": "makes audio",
    "musicgen_melody": "makes audio",
}
"""What each model type does that transformers lists as a causal language model, though it is no text generator."""
_OTHER_HEADS = ("Classification", "QuestionAnswering", "MultipleChoice", "MaskedLM", "RewardModel")
_STATEFUL_LAYERS = {"linear_attention", "mamba", "conv", "hybrid", "hybrid_sliding"}


def read_config(folder: Path) -> HfConfig:
    """Read the config.json in `folder`, and raise a `ModelError` unless it is of one of transformers' own models."""
    settings = read_json_object(folder / "config.json")
    settings.pop("quantization_config", None)  # `sources/prequantized/schemes.py` reads it.
    model_type = settings.get("model_type")
    if "AutoModelForCausalLM" in (settings.get("auto_map") or {}) and not _is_built_in(settings):
        raise unsupported("it needs its own code (auto_map), which qcompile does not run")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise unsupported(f"transformers {transformers.__version__} has no model type {model_type!r}")
    try:
        config_class = transformers.CONFIG_MAPPING[model_type]
        return config_class.from_dict(transformers.PreTrainedConfig._decode_special_floats(settings))
    except Exception as error:  # transformers' validators raise errors of several kinds.
        cause = " ".join(str(error).split())
        raise ModelError(f"transformers rejects {folder / 'config.json'} ({cause}). Correct it") from error


def load_config(folder: Path) -> HfConfig:
    """Read the config.json in `folder`, and raise a `ModelError` unless the model can be compiled to generate text."""
    whole = read_config(folder)
    model_type = whole.model_type
    config: HfConfig = getattr(whole, "thinker_config", whole)  # Qwen's Omni models have other parts that only speak.
    if purpose := _other_purpose(config):
        raise ModelError(
            f"this model is no text generator: it {purpose} ({model_type}). Use qcompile.compile_module or "
            'torch.compile(backend="qcompile") on it or its parts, from Python: see docs/modules.md. '
            "To embed texts with it, add --task embed"
        )
    text_config = config.get_text_config(decoder=True)
    text_class, *_ = model_classes(text_config) or model_classes(config)
    _check_layers(text_config, text_class)
    return config


def _other_purpose(config: HfConfig) -> str | None:
    """Say what the model is or does, unless it continues text from text alone."""
    model_type = config.model_type
    if model_type in _OTHER_MEDIA:
        return _OTHER_MEDIA[model_type]
    if config.is_encoder_decoder:
        return "has an encoder and a decoder"
    if not model_classes(config):
        return "is no causal language model"
    is_encoder_type = model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES or model_type == "bert-generation"
    if is_encoder_type and not getattr(config, "is_decoder", True):
        return "is an encoder"
    classes = [str(name) for name in config.architectures or []]
    if classes and all(name.endswith(_OTHER_HEADS) for name in classes):
        return f"was saved as a {classes[0]}"
    return None


def _is_built_in(settings: JsonObject) -> bool:
    """Return whether transformers has since gained the very class that the model brought with it."""
    name = str(settings["auto_map"]["AutoModelForCausalLM"]).rpartition(".")[2]
    return bool(name == MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(str(settings.get("model_type"))))


def _check_layers(text_config: HfConfig, model_class: type[HfModel]) -> None:
    """Refuse a model whose layers mix tokens in any way but through the functions that transformers lets us replace."""
    layer_types = set(getattr(text_config, "layer_types", None) or [])
    is_recurrent = has_recurrent_functions(model_class)
    if layer_types & _STATEFUL_LAYERS and not is_recurrent:
        raise unsupported("it has recurrent layers other than short convolutions, Mamba and the delta rule")
    if not model_class._can_set_attn_implementation() and not is_recurrent:
        raise unsupported("it computes attention in code of its own, and not through transformers' attention interface")
    heads = vars(text_config).get("num_attention_heads")
    kv_heads = vars(text_config).get("num_key_value_heads")
    if isinstance(heads, int) and isinstance(kv_heads, int) and (kv_heads < 1 or heads % kv_heads):
        raise ModelError("num_attention_heads is no multiple of num_key_value_heads. Correct config.json")
