"""Rebuilds a model's config.json from a GGUF file's metadata.

transformers has a complete translation for a few architectures. For the others it has only the common sizes, so the
rest is added here, as llama.cpp's `src/models/` reads it.
"""

from collections import Counter
from collections.abc import Callable

import torch
import transformers
from transformers.integrations import GGUF_CONFIG_MAPPING
from transformers.integrations.gguf import GGUF_CONFIG_ARCHS
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from qcompile.compiler.sources.gguf.blocks import BLOCK_TYPES, requantized
from qcompile.compiler.sources.gguf.reader import GgufFile
from qcompile.errors import ModelError
from qcompile.files import JsonObject

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
"""The tensors that become settings."""

_DEFAULT_ROPE_BASE = 10000.0
_LLAMA3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
"""What every Llama 3 has. A file keeps only the factors that follow from it."""
_YARN_SETTINGS = {"beta_fast": "rope.scaling.yarn_beta_fast", "beta_slow": "rope.scaling.yarn_beta_slow"}
_BLOCKS_OF_27B = {"gemma2": 46, "gemma3": 62}
"""The only Gemmas whose scores are not scaled by the size of a head. A file does not say so."""


def config_of(file: GgufFile) -> JsonObject:
    """Return the settings of transformers' config, with a `quantization_config` unless all tensors are floats."""
    architecture = file.architecture
    if architecture not in _ARCHITECTURES and architecture not in GGUF_CONFIG_ARCHS:
        known = ", ".join(sorted([*_ARCHITECTURES, *GGUF_CONFIG_ARCHS]))
        raise ModelError(
            f"{file.path} has the architecture {architecture}, and from GGUF qcompile reads {known}. "
            "Use the original model"
        )
    if "token_embd.weight" not in file.tensors:
        raise ModelError(f"{file.path} has no embedding, so it is no whole language model. Give the model's own file")
    vocabulary, _ = file.tensors["token_embd.weight"].shape
    if architecture in _ARCHITECTURES:
        config = _common(file) | _ARCHITECTURES[architecture](file)
    else:
        try:
            config = GGUF_CONFIG_ARCHS[architecture](file.metadata | {"tokenizer.ggml.tokens": 0}, tuple(file.tensors))
        except KeyError as error:
            raise ModelError(f"{file.path} lacks the setting {error.args[0]}. Convert the model again") from error
    tokens = {f"{kind}_token_id": file.metadata.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("bos", "eos")}
    return config | tokens | {"vocab_size": vocabulary, "pad_token_id": None} | _quantization(file)


def _quantization(file: GgufFile) -> JsonObject:
    """Name the precision that most matrices have."""
    types = Counter(tensor.type for tensor in file.tensors.values() if tensor.is_quantized)
    if not types:
        return {}
    [(type, _)] = types.most_common(1)
    format = BLOCK_TYPES.get(type, requantized(type)).format
    return {"quantization_config": {"quant_method": "gguf", "precision": format.precision}}


def _head_size(file: GgufFile) -> int:
    return int(
        file.setting("attention.key_length", file.setting("embedding_length") // file.setting("attention.head_count"))
    )


def _common(file: GgufFile) -> JsonObject:
    renamed = {name: file.setting(key, None) for key, name in GGUF_CONFIG_MAPPING["qwen2"].items() if name}
    config = {name: value for name, value in renamed.items() if value is not None and name != "rope_theta"}
    return config | {
        "num_hidden_layers": file.setting("block_count"),
        "num_key_value_heads": file.setting("attention.head_count_kv", file.setting("attention.head_count")),
        "head_dim": _head_size(file),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "attention_bias": "blk.0.attn_q.bias" in file.tensors,
        "rope_parameters": _rope(file),
    }


def _rope(file: GgufFile) -> JsonObject:
    rope = {"rope_type": "default", "rope_theta": file.setting("rope.freq_base", _DEFAULT_ROPE_BASE)}
    if (share := file.setting("rope.dimension_count", _head_size(file)) / _head_size(file)) != 1:
        rope["partial_rotary_factor"] = share
    if "rope_freqs.weight" in file.tensors:
        return _llama3_rope(file, rope)
    if "rope_factors_long.weight" in file.tensors:
        return rope | {
            "rope_type": "longrope",
            "original_max_position_embeddings": file.setting("rope.scaling.original_context_length"),
            "long_factor": file.tensors["rope_factors_long.weight"].values().tolist(),
            "short_factor": file.tensors["rope_factors_short.weight"].values().tolist(),
        }
    kind = file.setting("rope.scaling.type", "linear")
    factor = file.setting("rope.scaling.factor", None) or file.setting("rope.scale_linear", None)
    if kind == "none" or not factor:
        return rope
    rope |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        rope["original_max_position_embeddings"] = file.setting("rope.scaling.original_context_length")
        rope |= {name: file.setting(key) for name, key in _YARN_SETTINGS.items() if file.setting(key, None)}
    return rope


def _llama3_rope(file: GgufFile, plain: JsonObject) -> JsonObject:
    """Return the settings that give the file's divisor of each frequency."""
    divisors = file.tensors["rope_freqs.weight"].values().float()
    rope = plain | _LLAMA3_ROPE | {"rope_type": "llama3", "factor": float(divisors.max())}
    config = transformers.LlamaConfig(
        head_dim=_head_size(file), max_position_embeddings=2**20, rope_parameters=dict(rope)
    )
    frequencies, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
    unscaled = plain["rope_theta"] ** -(torch.arange(len(divisors)) / len(divisors))
    if frequencies.shape != divisors.shape or not torch.allclose(frequencies, unscaled / divisors, rtol=1e-3, atol=0):
        raise ModelError(f"{file.path} scales its rotary embedding otherwise than Llama 3. Use the original model")
    return rope


def _experts(file: GgufFile, count_name: str) -> JsonObject:
    return {count_name: file.setting("expert_count"), "num_experts_per_tok": file.setting("expert_used_count")}


def _llama(file: GgufFile) -> JsonObject:
    """Mistral and Mixtral are saved as Llama too."""
    if file.setting("expert_count", 0):
        return {"model_type": "mixtral"} | _experts(file, "num_local_experts")
    return {"model_type": "llama", "mlp_bias": "blk.0.ffn_up.bias" in file.tensors}


def _granite(file: GgufFile) -> JsonObject:
    config = {
        "model_type": file.architecture,
        "attention_multiplier": file.setting("attention.scale", _head_size(file) ** -0.5),
        "embedding_multiplier": file.setting("embedding_scale", 1.0),
        "residual_multiplier": file.setting("residual_scale", 1.0),
        "logits_scaling": file.setting("logit_scale", 1.0),
    }
    return config | _experts(file, "num_local_experts") if file.architecture == "granitemoe" else config


def _qwen_moe(file: GgufFile) -> JsonObject:
    *_, expert_width = file.tensors["blk.0.ffn_down_exps.weight"].shape
    config = _experts(file, "num_experts") | {"moe_intermediate_size": expert_width}
    if file.architecture == "qwen3moe":
        return config | {"model_type": "qwen3_moe", "norm_topk_prob": True}
    _, shared_width = file.tensors["blk.0.ffn_down_shexp.weight"].shape
    return config | {"model_type": "qwen2_moe", "shared_expert_intermediate_size": shared_width}


def _gemma_with_windows(file: GgufFile) -> JsonObject:
    is_27b = file.setting("block_count") == _BLOCKS_OF_27B[file.architecture]
    hidden_per_head = file.setting("embedding_length") // file.setting("attention.head_count")
    return {
        "query_pre_attn_scalar": hidden_per_head if is_27b else _head_size(file),
        "attn_logit_softcapping": file.setting("attn_logit_softcapping", None),
        "final_logit_softcapping": file.setting("final_logit_softcapping", None),
    }


def _gemma2(file: GgufFile) -> JsonObject:
    window = file.setting("attention.sliding_window", 4096)
    return _gemma_with_windows(file) | {"model_type": "gemma2", "sliding_window": window}


def _gemma3(file: GgufFile) -> JsonObject:
    in_windows = {"rope_type": "default", "rope_theta": file.setting("rope.freq_base_swa", _DEFAULT_ROPE_BASE)}
    window = file.setting("attention.sliding_window", 0)
    period = file.setting("attention.sliding_window_pattern", 6) if window else 1
    blocks = range(1, file.setting("block_count") + 1)
    has_window = period if isinstance(period, list) else [block % period for block in blocks]
    return _gemma_with_windows(file) | {
        "model_type": "gemma3_text",
        "sliding_window": window or file.setting("context_length"),
        "layer_types": ["sliding_attention" if each else "full_attention" for each in has_window],
        "rope_parameters": {"full_attention": _rope(file), "sliding_attention": in_windows},
    }


def _phi3(file: GgufFile) -> JsonObject:
    original_length = file.setting("rope.scaling.original_context_length", file.setting("context_length"))
    window = file.setting("attention.sliding_window", 0) or None
    return {"model_type": "phi3", "original_max_position_embeddings": original_length, "sliding_window": window}


def _gpt_oss(file: GgufFile) -> JsonObject:
    return _experts(file, "num_local_experts") | {
        "model_type": "gpt_oss",
        "sliding_window": file.setting("attention.sliding_window"),
        "rope_parameters": _rope(file) | {"truncate": False},
    }


_ARCHITECTURES: dict[str, Callable[[GgufFile], JsonObject]] = {
    "llama": _llama,
    "granite": _granite,
    "granitemoe": _granite,
    "qwen2": lambda _: {"model_type": "qwen2"},
    "qwen3": lambda _: {"model_type": "qwen3"},
    "qwen2moe": _qwen_moe,
    "qwen3moe": _qwen_moe,
    "olmoe": lambda file: {"model_type": "olmoe"} | _experts(file, "num_experts"),
    "gemma": lambda _: {"model_type": "gemma"},
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "phi3": _phi3,
    "gpt-oss": _gpt_oss,
}
"""What each of llama.cpp's architectures adds to the common settings."""
