"""The bytes that each token stands for. A constraint is checked on these, and its answer is made of them."""

import json
import re
from collections.abc import Callable, Sequence
from functools import cached_property, partial

from llguidance import LLTokenizer, TokenizerWrapper
from tokenizers import Tokenizer

from qcompile.errors import InputError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHER_BYTES = sorted(set(range(256)) - set(_PRINTABLE_BYTES))
_BYTE_OF_CHARACTER = {0x100 + index: byte for index, byte in enumerate(_OTHER_BYTES)}
"""A byte-level vocabulary writes a printable byte as itself, and the others as characters from U+0100 on."""
_SPECIAL_MARK = b"\xff"
"""llguidance starts a special token's bytes with this, which no UTF-8 text holds."""
_LONGEST_MATCH = 32
"""The most bytes that are tried as one token, where the tokenizer's own spelling cannot be used."""


def token_table(tokenizer: Tokenizer | None, size: int, eos_ids: Sequence[int]) -> LLTokenizer:
    """Make llguidance's view of a model's `size` tokens. That takes up to a second."""
    if tokenizer is None:
        raise InputError("this model has no tokenizer, so its answers cannot be constrained. Compile it with one")
    eos_ids = [token for token in eos_ids if 0 <= token < size]
    return LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer, size, eos_ids)), eos_token=eos_ids or None)


class _Vocabulary:
    """A tokenizer in the form that llguidance's `TokenizerWrapper` takes: each token's bytes, and a way to encode.

    llguidance can read a tokenizer itself, but then it trusts it to spell the text that a format forces. A tokenizer
    may normalize that text, put a space before it, or find a special token in it.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, eos_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = eos_ids[0] if eos_ids else None
        self.tokens: list[bytes] = []
        bytes_of = _piece_reader(tokenizer)
        added = tokenizer.get_added_tokens_decoder()
        for token in range(size):
            piece = tokenizer.id_to_token(token)
            if not piece:
                self.tokens.append(_SPECIAL_MARK + f"<[{token}]>".encode())
            elif token in eos_ids or (token in added and added[token].special):
                # Even an EOS that is an ordinary token ends the answer, so it cannot be part of the text.
                self.tokens.append(_SPECIAL_MARK + piece.encode())
            else:
                self.tokens.append(bytes_of(piece, token in added))

    def __call__(self, text: bytes) -> list[int]:
        """Spell exactly `text` in ordinary tokens: as the tokenizer does, where that is such a spelling."""
        for start in ("", "\n"):  # A tokenizer that adds a space adds it before the line break.
            tokens = self._tokenizer.encode(start + text.decode(), add_special_tokens=False).ids
            if spelling := self._ending_that_spells(text, tokens):
                return spelling
        return self._longest_matches(text)

    def _ending_that_spells(self, text: bytes, tokens: list[int]) -> list[int] | None:
        """Return the last few of `tokens`, if their bytes are exactly `text`."""
        end = len(text)
        for index, token in reversed(list(enumerate(tokens))):
            if token >= len(self.tokens) or not text.endswith(self.tokens[token], 0, end):
                break
            end -= len(self.tokens[token])
            if end == 0:
                return tokens[index:]
        return None

    def _longest_matches(self, text: bytes) -> list[int]:
        """Spell `text` greedily, with the longest token at each place.

        A byte that no token has is left out. The constraint then fails where that byte is due.
        """
        tokens = []
        start = 0
        while start < len(text):
            candidates = (text[start : start + length] for length in range(_LONGEST_MATCH, 0, -1))
            match = next((piece for piece in candidates if piece in self._token_of_bytes), b"")
            if match:
                tokens.append(self._token_of_bytes[match])
            start += len(match) or 1
        return tokens

    @cached_property
    def _token_of_bytes(self) -> dict[bytes, int]:
        return {piece: token for token, piece in enumerate(self.tokens)}


def _piece_reader(tokenizer: Tokenizer) -> Callable[[str, bool], bytes]:
    """Choose how to turn an entry of the vocabulary, or an added token, into bytes."""
    decoder = json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else {"type": "no decoder"}
    steps = {step["type"]: step for step in decoder.get("decoders", [decoder])}
    if "ByteLevel" in steps:
        return _byte_level_bytes
    if not steps.keys() & {"ByteFallback", "Metaspace", "Replace", "Fuse"}:
        raise InputError(
            f"this model's tokenizer ({', '.join(steps)}) does not keep the spaces between its tokens, "
            "so its answers cannot be constrained. Use a model with a byte-level or SentencePiece tokenizer"
        )
    space = "\u2581"
    if "Metaspace" in steps:
        space = steps["Metaspace"]["replacement"]
    elif "Replace" in steps and steps["Replace"]["content"] == " ":
        space = steps["Replace"]["pattern"].get("String", space)
    return partial(_sentencepiece_bytes, space=space, has_bytes="ByteFallback" in steps)


def _byte_level_bytes(piece: str, is_added: bool) -> bytes:
    """Return the bytes of a piece of a byte-level BPE vocabulary, such as GPT-2's."""
    try:
        return piece.encode() if is_added else piece.translate(_BYTE_OF_CHARACTER).encode("latin-1")
    except UnicodeEncodeError:  # It is not written in the alphabet, so it stands for itself.
        return piece.encode()


def _sentencepiece_bytes(piece: str, is_added: bool, space: str, has_bytes: bool) -> bytes:
    """Return the bytes of a SentencePiece piece, in which the character `space` stands for a space."""
    if has_bytes and (byte := _BYTE_TOKEN.fullmatch(piece)):
        return bytes.fromhex(byte[1])
    return piece.replace(space, " ").encode()
