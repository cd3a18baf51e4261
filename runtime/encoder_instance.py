"""A loaded embedding model or cross-encoder: it tokenizes texts, runs their steps and pools the rows."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tokenizers import Encoding

from qcompile.errors import GenerationError, InputError, located
from qcompile.runtime.artifact.encoding import PROJECTIONS
from qcompile.runtime.artifact.integrity import load_one_version
from qcompile.runtime.artifact.manifest import read_manifest
from qcompile.runtime.encoding.pooling import Floats, after_pooling, normalized, pool
from qcompile.runtime.encoding.steps import Text, in_steps, lengths_of, packed_arguments, padded_arguments
from qcompile.runtime.module import Module
from qcompile.runtime.text.prompts import PromptEncoder, check_text

_ROWS_PER_STEP = 1024
_TEXTS_AT_ONCE = 4096
"""So many are tokenized and sorted by length together."""


@dataclass(frozen=True)
class Encoded:
    """What the model gave for some texts, and how many tokens it read."""

    values: Floats
    tokens: int


class EncoderInstance:
    """An encoder's artifact, loaded on a device. `Encoder` says what the arguments of its methods mean."""

    def __init__(self, path: Path, threads: int | None, device: str | None) -> None:
        load_one_version(path, lambda: self._open(path, threads, device))

    def _open(self, path: Path, threads: int | None, device: str | None) -> None:
        manifest = read_manifest(path)
        assert manifest.encoder
        self._info = manifest.encoder
        self._module = Module(path, threads=threads, device=device)
        self.prompt_encoder = PromptEncoder(path, manifest)
        self._tokenizer = copy.copy(self.prompt_encoder.require_tokenizer())
        self._tokenizer.enable_truncation(manifest.model.context)
        self._projections = dict(np.load(path / PROJECTIONS)) if PROJECTIONS in manifest.files else {}
        self.task = manifest.recipe.task
        self.context = manifest.model.context
        self.prompts = dict(self._info.prompts)
        self.device = self._module.device
        self.threads = self._module.threads

    def embed(
        self, texts: Sequence[object], prompt_name: str | None, prompt: str | None, dimensions: int | None
    ) -> Encoded:
        """Return a vector for each text."""
        if self.task != "embed":
            raise InputError("this model is a cross-encoder, and gives no embeddings. Use it to rerank")
        if dimensions is not None and (not isinstance(dimensions, int) or dimensions < 1):
            raise InputError(f"dimensions must be a whole number from 1 up, not {dimensions!r}")
        prompt = self._prompt(prompt_name, prompt)
        skipped = 0 if self._info.pools_prompt else self._length_of_prompt(prompt)
        inputs: list[str | Text] = []
        for number, text in enumerate(texts, 1):
            with located(f"text {number}"):
                inputs.append(prompt + check_text(text) if isinstance(text, str) else self._of_ids(text, prompt))
        encoded = self._encode(inputs, skipped)
        width = encoded.values.shape[1]
        if dimensions is None or dimensions == width:
            return encoded
        if dimensions > width:
            raise InputError(f"dimensions is {dimensions}, and this model's vectors have {width}. Ask for fewer")
        return Encoded(normalized(encoded.values[:, :dimensions]), encoded.tokens)

    def rerank(self, query: object, documents: Sequence[object]) -> Encoded:
        """Return each document's score for the query."""
        if self.task != "rerank":
            raise InputError("this model gives embeddings, and is no cross-encoder. Compare its vectors instead")
        with located("the query"):
            query = self._prompt(None, None) + check_text(query)
        pairs = []
        for number, document in enumerate(documents, 1):
            with located(f"document {number}"):
                pairs.append((query, check_text(document)))
        encoded = self._encode(pairs, skipped=0)
        return Encoded(encoded.values[:, 0], encoded.tokens)

    def _prompt(self, name: str | None, text: str | None) -> str:
        if text is not None:
            if name is not None:
                raise InputError("give either a prompt or a prompt's name")
            return check_text(text)
        name = self._info.default_prompt if name is None else name
        if name is not None and name not in self.prompts:
            remedy = f"Choose from {', '.join(self.prompts)}" if self.prompts else "Give the prompt's text instead"
            raise InputError(f"this model has no prompt named {name!r}. {remedy}")
        return "" if name is None else self.prompts[name]

    def _length_of_prompt(self, prompt: str) -> int:
        """Count a prompt's tokens, with any special one before them."""
        if not prompt:
            return 0
        is_special: list[int] = self._tokenizer.encode(prompt).special_tokens_mask
        return len(is_special) - sum(is_special[-1:])

    def _of_ids(self, token_ids: object, prompt: str) -> Text:
        tokens = self.prompt_encoder.checked(token_ids)
        if prompt:
            raise InputError('token ids take no prompt. Give text, or the prompt ""')
        if len(tokens) > self.context:
            raise InputError(f"it has {len(tokens)} token ids, and the model reads {self.context}. Shorten it")
        return Text(tokens, [0] * len(tokens))

    def _encode(self, inputs: Sequence[str | tuple[str, str] | Text], skipped: int) -> Encoded:
        """Run the model on the inputs, and pool each one's rows but for the first `skipped`."""
        if not inputs:
            return Encoded(self._encode([Text([0], [0])], skipped).values[:0], tokens=0)
        vectors: dict[int, Floats] = {}
        tokens = 0
        cut_short = 0
        for start in range(0, len(inputs), _TEXTS_AT_ONCE):
            texts, cut_count = self._tokenized(inputs[start : start + _TEXTS_AT_ONCE], start)
            cut_short += cut_count
            tokens += int(lengths_of(texts).sum())
            for step in in_steps(texts, _ROWS_PER_STEP, self._info.is_packed):
                for index, rows in zip(step, self._rows([texts[index] for index in step]), strict=True):
                    vectors[start + index] = pool(rows, self._info.pooling, skipped)
        if cut_short:
            message = "%d of %d texts were cut to the %d tokens that the model reads"
            logging.getLogger("qcompile").warning(message, cut_short, len(inputs), self.context)
        values = after_pooling(np.stack([vectors[index] for index in sorted(vectors)]), self._info, self._projections)
        if not np.isfinite(values).all():
            raise GenerationError("the model gave NaN or infinity. Compile it with a wider --precision")
        return Encoded(values, tokens)

    def _tokenized(self, inputs: Sequence[str | tuple[str, str] | Text], before: int) -> tuple[list[Text], int]:
        """Return the inputs as tokens, and how many were too long. So many others came `before` them."""
        strings = [each for each in inputs if not isinstance(each, Text)]
        encodings: list[Encoding] = self._tokenizer.encode_batch_fast(strings)
        of_strings = (Text(encoding.ids, encoding.type_ids) for encoding in encodings)
        texts = [each if isinstance(each, Text) else next(of_strings) for each in inputs]
        for number, text in enumerate(texts, before + 1):
            if not text.tokens:
                raise InputError(f"text {number} has no tokens. Give some text")
        return texts, sum(bool(encoding.overflowing) for encoding in encodings)

    def _rows(self, texts: Sequence[Text]) -> list[Floats]:
        """Run one step, and return each text's rows."""
        lengths = lengths_of(texts)
        if self._info.is_packed:
            return np.split(self._module(*packed_arguments(texts)), np.cumsum(lengths[:-1]))
        padded = self._module(*padded_arguments(texts))
        return [rows[:length] for rows, length in zip(padded, lengths, strict=True)]
