"""Cuts text into windows of tokens, for calibration and evaluation."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from qcompile.errors import InputError, located
from qcompile.prompt_file import Entry
from qcompile.runtime.text.prompts import PromptEncoder

WINDOW_TOKENS = 512
FEWEST_TOKENS = 32
_CHARACTERS_PER_TOKEN = 32  # More than any real text averages. The rest of a large file need not be tokenized.


def joined_text(documents: Sequence[Entry], encoder: PromptEncoder) -> str:
    """Messages are written out with the model's chat template."""
    texts = []
    for document in documents:
        with located(document.place):
            texts.append(document.prompt if isinstance(document.prompt, str) else encoder.render(document.prompt))
    return "\n\n".join(texts)


def cut_windows(encoder: PromptEncoder, pieces: Sequence[str], each: int, length: int) -> NDArray[np.int64]:
    """Up to `each` windows from the start of every piece, or one shorter window if there is no more text.

    Where the tokenizer starts a text with a BOS, that replaces each window's first token, as in llama-perplexity.
    """
    tokens = []
    for piece in pieces:
        own = encoder.plain_tokens(piece[: each * length * _CHARACTERS_PER_TOKEN])
        tokens += [*encoder.opening_tokens, *own][: each * length]
    if len(tokens) < min(FEWEST_TOKENS, length):
        raise InputError(f"the text has only {len(tokens)} tokens. Give at least {FEWEST_TOKENS}, and better thousands")
    length = min(length, len(tokens))
    windows = np.array(tokens[: len(tokens) // length * length]).reshape(-1, length)
    windows[:, : len(encoder.opening_tokens)] = encoder.opening_tokens
    return windows
