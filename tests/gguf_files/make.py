"""Writes tiny random models as GGUF with llama.cpp's own tools, and stores what llama.cpp makes of each."""

import argparse
import inspect
import io
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import sentencepiece
import tokenizers
import transformers

from families import random_model, tiny_config

HERE = Path(__file__).parent
VOCABULARY = 400
CONTEXT = 64
KEPT_POSITIONS = 8
AWKWARD_TEXTS = [
    "Hello, world! It's 12345.678 o'clock; THEY'RE here",
    "  two spaces first,   three inside and one last ",
    "\ttabs\t\tand\n\nnew lines\r\n    indented = parser.add_argument('--x')\n",
    "naïve café, e\u0301, ﬁ, 日本語のテキスト, emoji 🦙👩‍🔬, \u00a0no-break",
    "a<|im_end|>b <|im_end|> c<s> d</s>",
    " ",
]
EVERY_TYPE = {
    "0.attn_q": "q4_k",
    "0.attn_k": "q5_k",
    "0.attn_v": "q6_k",
    "0.attn_output": "q4_0",
    "0.ffn_gate": "q3_k",
    "0.ffn_up": "q2_k",
    "0.ffn_down": "iq4_xs",
    "1.attn_q": "q4_1",
    "1.attn_k": "q5_0",
    "1.attn_v": "q5_1",
    "1.attn_output": "q8_0",
    "1.ffn_gate": "iq4_nl",
    "1.ffn_up": "mxfp4",
    "1.ffn_down": "iq3_s",
}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "num_key_value_heads": 1}
"""K types need rows of 256."""
SMALL = {"hidden_size": 64, "intermediate_size": 32, "head_dim": 16}
FOUR_EXPERTS = SMALL | {"num_experts": 4, "num_local_experts": 4, "moe_intermediate_size": 32}
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0}
LLAMA3_ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 4096}
LONG_ROPE |= {"short_factor": [1.0, 1.5, 2, 2, 3, 3, 4, 4], "long_factor": [2.0] * 8}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
GRANITE = {"attention_multiplier": 0.2, "embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 2.0}


@dataclass
class Case:
    family: str
    settings: dict
    pre_tokenizer: str | None = "qwen2"
    """None stands for a sentencepiece vocabulary."""
    quantization: str = "Q4_0"
    types: dict = field(default_factory=dict)


CASES = {
    "llama": Case(
        "llama",
        WIDE | {"num_hidden_layers": 2, "rope_parameters": LLAMA3_ROPE, "max_position_embeddings": 16384},
        "llama-bpe",
        "Q4_K_M",
        EVERY_TYPE,
    ),
    "qwen3": Case(
        "qwen3", WIDE | {"tie_word_embeddings": True, "layer_types": ["full_attention"]}, quantization="Q4_K_M"
    ),
    "gemma3": Case(
        "gemma3_text",
        SMALL
        | {"num_hidden_layers": 6, "layer_types": None, "rope_parameters": GEMMA3_ROPE, "query_pre_attn_scalar": 16},
        None,
        "Q5_0",
    ),
    "qwen3moe": Case(
        "qwen3_moe",
        FOUR_EXPERTS | WIDE | {"moe_intermediate_size": 64, "norm_topk_prob": True, "tie_word_embeddings": True},
        quantization="Q3_K_M",
    ),
    "smollm": Case("llama", SMALL, "smollm", "F16"),
    "mixtral": Case("mixtral", FOUR_EXPERTS | {"sliding_window": None}, None),
    "qwen2": Case("qwen2", SMALL | {"use_sliding_window": False, "sliding_window": None}),
    "qwen2moe": Case("qwen2_moe", FOUR_EXPERTS | {"use_sliding_window": False, "layer_types": None}),
    "olmoe": Case("olmoe", FOUR_EXPERTS | {"num_key_value_heads": 4}, "olmo"),
    "granite": Case("granite", SMALL | GRANITE, "refact"),
    "granitemoe": Case("granitemoe", FOUR_EXPERTS | GRANITE, "refact"),
    "gemma": Case("gemma", SMALL, None),
    "gemma2": Case("gemma2", SMALL | {"query_pre_attn_scalar": 16, "final_logit_softcapping": 3.0}, None),
    "phi3": Case(
        "phi3", SMALL | {"rope_parameters": LONG_ROPE, "max_position_embeddings": 8192, "sliding_window": None}, None
    ),
    "gpt-oss": Case("gpt_oss", FOUR_EXPERTS | {"max_position_embeddings": 131072}, "gpt-4o", "MXFP4_MOE"),
    "lfm2": Case("lfm2", SMALL | {"block_auto_adjust_ff_dim": False}, "lfm2"),
    "qwen35": Case(
        "qwen3_5_text",
        SMALL | {"head_dim": 32, "linear_key_head_dim": 32, "full_attention_interval": 2},
        "qwen35",
    ),
}
CONVERTER = """
import runpy, sys
pre_tokenizer = sys.argv.pop(1)
sys.argv.pop(0)
import conversion.base
conversion.base.TextModel.get_vocab_base_pre = lambda *_: pre_tokenizer  # It knows only published vocabularies.
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", **options)
    if done.returncode:
        raise RuntimeError(done.stderr[-1500:])
    return done.stdout


def write_tokenizer(case, folder):
    corpus = [*inspect.getsource(argparse).splitlines()[:800], *AWKWARD_TEXTS[:3] * 30]
    if case.pre_tokenizer is None:
        model = io.BytesIO()
        options = {"vocab_size": VOCABULARY, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
        options |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
        options["control_symbols"] = ["<|endoftext|>", "<|im_end|>"] if case.family == "phi3" else []
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(corpus), model_writer=model, **options)
        (folder / "tokenizer.model").write_bytes(model.getvalue())
        settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": "{{ messages[0].content }}"}
        settings["tokenizer_class"] = "LlamaTokenizer"
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        return
    special = ["<s>", "</s>", "<|im_end|>", "<|endoftext|>"]
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(corpus, VOCABULARY, special_tokens=special, show_progress=False)
    backend = tokenizers.Tokenizer.from_str(trained.to_str())
    tokenizer = transformers.TokenizersBackend(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(folder)


def read_log_probabilities(path):
    """Read the first window that llama-perplexity saved: its tokens, and its last positions but one."""
    content = path.read_bytes()
    context, vocabulary, windows = np.frombuffer(content, np.int32, 3, offset=8)
    tokens = np.frombuffer(content, np.int32, context * windows, offset=20)
    rows = np.frombuffer(content, np.uint16, offset=20 + tokens.nbytes).reshape(-1, vocabulary + 4)[: context // 2 - 1]
    scale, least = rows[:, :4].copy().view(np.float32).T
    return tokens[:context], (rows[:, 4:] * scale[:, None] + least[:, None])[-KEPT_POSITIONS:]


def make(name, case, llama_cpp, work):
    tools = llama_cpp / "build" / "bin"
    ids = {"bos_token_id": 1, "eos_token_id": 2} if case.pre_tokenizer is None else {"bos_token_id": 0}
    random_model(tiny_config(case.family, vocab_size=VOCABULARY, **case.settings, **ids)).save_pretrained(work)
    write_tokenizer(case, work)
    flags = ["--outtype", "f16", "--outfile", work / "f16.gguf", "--model-name", name]
    flags += ["--no-mtp"] if name == "qwen35" else []
    converter = [sys.executable, "-c", CONVERTER, case.pre_tokenizer, llama_cpp / "convert_hf_to_gguf.py"]
    run(*converter, work, *flags, env=os.environ | {"PYTHONPATH": f"{llama_cpp}:{llama_cpp / 'gguf-py'}"})

    file = HERE / f"{name}.gguf"
    types = [word for tensor, type in case.types.items() for word in ("--tensor-type", f"blk.{tensor}={type}")]
    run(tools / "llama-quantize", *types, work / "f16.gguf", file, case.quantization)

    (work / "text").write_text(inspect.getsource(argparse)[:1500])
    flags = ["-f", work / "text", "-c", CONTEXT, "--chunks", 1, "-t", 1, "--kl-divergence-base", work / "saved"]
    run(tools / "llama-perplexity", "-m", file, *flags)
    tokens, log_probabilities = read_log_probabilities(work / "saved")
    tokenized = {}
    for text in AWKWARD_TEXTS:
        (work / "text").write_bytes(text.encode())
        flags = ["-f", work / "text", "--ids", "--no-escape", "--log-disable"]
        tokenized[text] = json.loads(run(tools / "llama-tokenize", "-m", file, *flags))
    results = {"tokens": tokens, "log_probabilities": log_probabilities.astype(np.float16)}
    np.savez_compressed(HERE / f"{name}.npz", **results, tokenized=json.dumps(tokenized))


if __name__ == "__main__":
    llama_cpp, *names = sys.argv[1:]
    for name in names or CASES:
        with tempfile.TemporaryDirectory() as work:
            make(name, CASES[name], Path(llama_cpp).resolve(), Path(work))
