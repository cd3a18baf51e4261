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
    """Join documents into one text. Messages are written out with the model's chat template."""
    texts = []
    for document in documents:
        if isinstance(document.prompt, str):
            texts.append(document.prompt)
        else:
            with located(document.place):
                conversation, _ = encoder.render(document.prompt)
                texts.append(conversation)
    return "\n\n".join(texts)


def cut_windows(encoder: PromptEncoder, pieces: Sequence[str], each: int, length: int) -> NDArray[np.int64]:
    """Cut up to `each` windows of `length` tokens from the start of every piece, as `[windows, length]`.

    If all the text does not fill one window, the result is one shorter window.
    Where the tokenizer starts a text with a BOS, that replaces each window's first token, as in llama-perplexity.
    """
    tokens_per_piece = each * length
    tokens = []
    for piece in pieces:
        text_tokens = encoder.plain_tokens(piece[: tokens_per_piece * _CHARACTERS_PER_TOKEN])
        tokens += [*encoder.opening_tokens, *text_tokens][:tokens_per_piece]
    if len(tokens) < min(FEWEST_TOKENS, length):
        raise InputError(f"the text has only {len(tokens)} tokens. Give at least {FEWEST_TOKENS}, and better thousands")
    length = min(length, len(tokens))
    count = len(tokens) // length
    windows = np.array(tokens[: count * length]).reshape(count, length)
    windows[:, : len(encoder.opening_tokens)] = encoder.opening_tokens
    return windows
