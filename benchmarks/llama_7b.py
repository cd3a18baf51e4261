"""A checkpoint with LLaMA-7B's shape and random weights, which times as the real one does."""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

LLAMA_7B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "vocab_size": 32000,
    "max_position_embeddings": 2048,
    "max_sequence_length": 2048,
    "hidden_act": "silu",
    "initializer_range": 0.02,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    "torch_dtype": "float16",
    "use_cache": True,
}
FIRST_LAYER_OF_SECOND_SHARD = "model.layers.24."


def write_llama_7b(folder: Path, tokenizer_source: Path | None = None) -> None:
    """Write random weights with LLaMA-7B's config, tensor names and two fp16 shards. It needs 11 GB of memory.

    llama.cpp converts no model without a tokenizer. Another model's brings its own size of vocabulary.
    """
    index = folder / "model.safetensors.index.json"
    if index.exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    settings = dict(LLAMA_7B)
    if tokenizer_source:
        tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_source)
        tokenizer.save_pretrained(folder)
        settings["vocab_size"] = len(tokenizer)
    (folder / "config.json").write_text(json.dumps(settings, indent=1))
    config = transformers.LlamaConfig.from_dict(settings)
    with torch.device("meta"):
        tensors = transformers.LlamaForCausalLM(config).state_dict()
    names = list(tensors)
    cut = next(position for position, name in enumerate(names) if name.startswith(FIRST_LAYER_OF_SECOND_SHARD))
    torch.manual_seed(0)
    weight_map = {}
    for number, shard_names in enumerate((names[:cut], names[cut:]), 1):
        shard = {}
        for name in shard_names:
            mean = 1 if "norm" in name else 0
            shard[name] = (torch.randn(tensors[name].shape) * 0.02 + mean).half()
        for name in shard_names:
            if name.endswith("o_proj.weight"):
                shard[name.replace("o_proj.weight", "rotary_emb.inv_freq")] = 10000 ** -(torch.arange(64) / 64)
        file = f"model-{number:05}-of-00002.safetensors"
        save_file(shard, folder / file, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(shard, file)
        del shard
    index.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=1))
