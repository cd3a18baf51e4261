"""Mean KL divergence from the float model, over the second halves of a text's first 8 windows of 512 tokens."""

from pathlib import Path

import numpy as np
import torch
import transformers

WINDOWS, WINDOW_TOKENS = 8, 512


def _scored(logits: np.ndarray) -> torch.Tensor:
    """The positions that llama-perplexity scores."""
    return torch.from_numpy(logits[WINDOW_TOKENS // 2 : -1]).log_softmax(-1)


def windows(source: Path, text: Path) -> np.ndarray:
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokens = tokenizer(text.read_text(encoding="utf-8-sig"), add_special_tokens=False, verbose=False).input_ids
    if len(tokens) < WINDOWS * WINDOW_TOKENS:
        raise SystemExit(f"{text} has {len(tokens)} tokens. Give a text of at least {WINDOWS * WINDOW_TOKENS}")
    return np.reshape(tokens[: WINDOWS * WINDOW_TOKENS], (WINDOWS, WINDOW_TOKENS))


@torch.inference_mode()
def float_logits(source: Path, tokens: np.ndarray) -> np.ndarray:
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    return np.stack([model(torch.from_numpy(window)[None]).logits[0].numpy() for window in tokens])


def divergence(reference: np.ndarray, found: np.ndarray) -> float:
    pairs = zip(map(_scored, reference), map(_scored, found), strict=True)
    return float(torch.cat([(right.exp() * (right - ours)).sum(-1) for right, ours in pairs]).mean())
