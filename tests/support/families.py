"""A tiny random model of any of transformers' causal-LM types, with weights large enough for every part to matter."""

import contextlib
import copy

import torch
import transformers

from qcompile.compiler.sources.model_classes import without_timm

WINDOW = 20
LAYERS = 2
_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 20}
FAMILIES = {
    "mistral": {},
    "qwen2": _ALTERNATING,
    "qwen3": {},
    "gemma2": {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
    "gemma3_text": {},
    "phi3": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.75}},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "opt": {"word_embed_proj_dim": 64},
    "mixtral": {"sliding_window": 20},
    "qwen3_moe": {"mlp_only_layers": [0], "norm_topk_prob": True},
    "granitemoe": {"residual_multiplier": 0.6, "num_local_experts": 6},
    "olmoe": {},
    "deepseek_v3": {"first_k_dense_replace": 0},  # Its routers scatter into zeros, and its values are narrower.
}
"""The families that tests compile, each with the settings that bring out what is special to it."""

_SIZES = {
    "vocab_size vocab_size_per_layer_input": 512,
    "hidden_size n_embd d_model word_embed_proj_dim embedding_size emb_dim dim": 128,
    "embed_dim out_hidden_size text_hidden_size": 128,
    "intermediate_size n_inner ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dff intermediate_size_mlp": 192,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size": 64,
    "num_attention_heads n_head n_heads decoder_attention_heads encoder_attention_heads attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim v_head_dim kv_channels global_head_dim kv_lora_rank q_lora_rank hidden_size_per_layer_input": 32,
    "qk_nope_head_dim qk_rope_head_dim rotary_dim": 16,
    "max_position_embeddings n_positions max_target_positions": 256,
    "sliding_window attention_chunk_size": WINDOW,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 8,
    "num_experts_per_tok moe_k moe_topk top_k_experts n_group": 2,
    "n_shared_experts topk_group first_k_dense_replace max_window_layers pad_token_id bos_token_id eos_token_id": 1,
    "num_kv_shared_layers": 0,
    "linear_key_head_dim linear_head_dim mamba_d_head mamba_head_dim mamba_headdim": 64,
    "linear_value_head_dim mamba_d_state ssm_state_size state_size mamba_dt_rank time_step_rank": 32,
    "linear_num_key_heads mamba_n_groups n_groups attn_layer_period num_experts_per_token": 2,
    "linear_num_value_heads linear_num_heads mamba_n_heads mamba_num_heads n_mamba_heads": 4,
    "attn_layer_offset num_expert_group num_dense_layers": 1,
    "mamba_d_ssm attention_hidden_size": 256,
    "moe_shared_expert_intermediate_size attention_head_dim": 64,
    "is_decoder use_sliding_window": True,
}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_SHORT_CONVOLUTIONS = {"layer_types": ["conv", "full_attention"]}
_SHARED_KV = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
_NEEDED = {
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": _HYBRID,
    "lfm2": _SHORT_CONVOLUTIONS,
    "lfm2_moe": _SHORT_CONVOLUTIONS,
    "mamba2": {"num_heads": 8},
    "gemma3n_text": _SHARED_KV | {"intermediate_size": 192, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma4_text": _SHARED_KV | {"per_layer_config": {1: {"head_dim": 64}, 3: {"head_dim": 64}}},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]},
    "zamba2": {"hybrid_layer_ids": [1]},
}
"""What a type's default config lacks, to have each kind of its layers or to run at all."""
_THREE_POSITIONS = (
    *("qwen2_vl_text", "qwen2_5_vl_text", "qwen2_5_omni_text", "paddleocr_vl_text"),
    *("glm4v_text", "glm4v_moe_text", "glm_ocr_text"),
)
"""The types that share their rotary channels among time, height and width, by sizes that their config may omit."""
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers", "depth")


def _shrunk(settings):
    sizes = {key: size for keys, size in _SIZES.items() for key in keys.split()} | dict.fromkeys(_DEPTHS, LAYERS)
    depth = next((settings[key] for key in _DEPTHS if settings.get(key)), None)
    if settings.get("kv_lora_rank"):  # Such attention has a key for each head, and rotates `head_dim` channels.
        sizes |= {"num_key_value_heads": 4, "head_dim": 16}
    found = {}
    rope = settings.get("rope_parameters") or {}
    if "mrope_section" in rope or settings.get("model_type") in _THREE_POSITIONS:
        pairs = int(16 * rope.get("partial_rotary_factor", 1))
        settings = settings | {"rope_parameters": rope | {"mrope_section": [pairs // 4, pairs // 4, pairs // 2]}}
    for key, value in settings.items():
        if key == "per_layer_config" and value:
            found[key] = {LAYERS - 1: _shrunk(next(iter(value.values())))}
        elif isinstance(value, dict) and key.endswith("config"):
            found[key] = _shrunk(value)
        elif isinstance(value, list | tuple) and len(value) == depth and key != "eos_token_id":
            kinds = list(dict.fromkeys(map(repr, value)))  # A layer of each of the first two kinds.
            found[key] = [next(each for each in value if repr(each) == kind) for kind in (kinds * LAYERS)[:LAYERS]]
        elif key in sizes and (value is not None or key.endswith(("heads", "_tok", "experts", "head_dim"))):
            found[key] = sizes[key]
        elif key not in ("qk_head_dim", "transformers_version"):
            found[key] = value
    return found | _NEEDED.get(settings.get("model_type"), {})


def tiny_config(model_type, **changes):
    kind = transformers.CONFIG_MAPPING[model_type]
    return kind.from_dict(copy.deepcopy(_shrunk(kind().to_dict()) | changes))


def random_model(config):
    torch.manual_seed(0)
    is_wrapper = type(config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING
    builder = transformers.AutoModelForMultimodalLM if is_wrapper else transformers.AutoModelForCausalLM
    with torch.device("meta"), without_timm():
        count = builder.from_config(copy.deepcopy(config)).num_parameters()
    if count > 50e6:
        raise ValueError(f"its config does not shrink below {count:,} parameters")
    with without_timm():
        model = builder.from_config(config, dtype=torch.float32).eval()
    with contextlib.suppress(ValueError):  # transformers' other attentions leave out a soft cap.
        model.set_attn_implementation("eager")
    for name, tensor in model.named_parameters():
        if name.endswith("A_log"):  # A slow decay, so that a token from long ago still matters.
            tensor.data.uniform_(-4, 0)
        elif "conv" in name and tensor.ndim == 3:
            tensor.data.normal_(0, 0.5)
        elif tensor.ndim > 1:
            tensor.data.normal_(0, 1.2 / 128**0.5)
        elif "bias" in name:
            tensor.data.normal_(0, 0.3)
        else:
            tensor.data += torch.empty_like(tensor).uniform_(-0.5, 0.5)
    return model


def save_family(folder, family, **changes):
    """Save a random model of `family` under `folder`. Return its own folder, and the model."""
    settings = FAMILIES.get(family, {}) | changes
    model = random_model(tiny_config(family, **settings))
    model.save_pretrained(folder / "model")
    return folder / "model", model
