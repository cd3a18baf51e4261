"""Turns what a caller gives into token ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import cast

import msgspec
import numpy as np
from tokenizers import Encoding, Tokenizer

from qcompile.errors import ArtifactError, InputError
from qcompile.runtime.artifact.images import IMAGE_INFO, ImageInfo
from qcompile.runtime.artifact.manifest import CHAT_TEMPLATE, TOKENIZER, Manifest
from qcompile.runtime.images.pictures import Picture
from qcompile.runtime.images.tiles import layout_of
from qcompile.runtime.text.chat_template import TOOL_TEMPLATE, ChatTemplate, Message
from qcompile.runtime.text.parts import split_pictures
from qcompile.runtime.text.thinking import Thinking, find_thinking

Prompt = str | Sequence[Message] | Sequence[int]
"""Text, chat messages, or token ids."""

LONGEST_PROMPT = 2**24
"""The most characters in a prompt: far more than any context holds."""
_LONG_TEXT = 10_000
"""A text with more characters than this is encoded without holding the GIL."""


@dataclass(frozen=True)
class EncodedPrompt:
    tokens: list[int]
    is_chat: bool
    """Whether it went through the chat template. If not, the answer's text continues the prompt's."""
    thinking: Thinking | None = None
    """The model's tags, if the answer may have reasoning."""
    is_thinking: bool = False
    """Whether the prompt has opened that already."""
    pictures: Sequence[Picture] = ()
    """Their rows take the places of the image token, in order."""


def _is_message(message: object) -> bool:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        return False
    content = message.get("content")
    return isinstance(content, str | list) or (content is None and bool(message.get("tool_calls")))


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the prompt is not valid UTF-8 (character {error.start}). Convert it") from error


def check_text(text: object) -> str:
    """Return `text` if it is a string that a tokenizer can take."""
    if not isinstance(text, str):
        raise InputError(f"it must be text, not {type(text).__name__}")
    if len(text) > LONGEST_PROMPT:
        raise InputError(f"the prompt has {len(text)} characters, and the limit is {LONGEST_PROMPT}. Shorten it")
    _check_unicode(text)
    return text


class PromptEncoder:
    """An artifact's tokenizer and chat template. It may lack either, and then takes fewer kinds of prompt."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._vocabulary = manifest.model.vocabulary
        self._special_tokens = manifest.text.special_tokens
        self.response_template = manifest.text.response_template
        self._template_source = None
        self._tool_template_source = None
        self.tokenizer: Tokenizer | None = None
        self.images: ImageInfo | None = None
        try:
            if IMAGE_INFO in manifest.files:
                self.images = msgspec.json.decode((folder / IMAGE_INFO).read_bytes(), type=ImageInfo)
            if TOKENIZER in manifest.files:
                self.tokenizer = Tokenizer.from_file(str(folder / TOKENIZER))
            if CHAT_TEMPLATE in manifest.files:
                self._template_source = (folder / CHAT_TEMPLATE).read_text(encoding="utf-8")
            if TOOL_TEMPLATE in manifest.files:
                self._tool_template_source = (folder / TOOL_TEMPLATE).read_text(encoding="utf-8")
        except Exception as error:  # The tokenizers library raises plain Exceptions.
            remedy = manifest.compile_command(folder)
            raise ArtifactError(f"the tokenizer in {folder} is damaged ({error}). Run `{remedy}`") from error

    @cached_property
    def template(self) -> ChatTemplate:
        """The chat template, compiled when it is first needed."""
        if self._template_source is None:
            raise InputError(
                "this model has no chat template, so it takes no messages or system prompt. "
                "Give plain text, or compile it with --chat-template FILE"
            )
        return ChatTemplate(self._template_source, self._special_tokens, self._tool_template_source)

    @cached_property
    def thinking(self) -> Thinking | None:
        """The tags round the model's reasoning, if it has any."""
        return find_thinking(self.template, self.response_template)

    def encode(
        self, prompt: Prompt, raw: bool, system: str | None, variables: Mapping[str, object] | None = None
    ) -> EncodedPrompt:
        """Encode any kind of prompt. Text becomes a user's message, unless it is `raw` or there is no template.

        The `variables` are for the template.
        """
        if not isinstance(prompt, str | Sequence | np.ndarray) or isinstance(prompt, bytes):
            raise InputError(f"a prompt is text, chat messages or token ids, not {type(prompt).__name__}")
        is_text = isinstance(prompt, str)
        is_messages = not is_text and len(prompt) > 0 and isinstance(prompt[0], Mapping)
        if raw and (is_messages or system is not None):
            raise InputError("a raw prompt has no messages or system prompt. Drop one or the other")
        if not is_text and not is_messages:
            if system is not None:
                raise InputError("token ids take no system prompt. Give text or messages")
            return EncodedPrompt(self.checked(prompt), is_chat=False)
        if isinstance(prompt, str) and system is None and (raw or self._template_source is None):
            return EncodedPrompt(self._tokenize(prompt, is_chat=False), is_chat=False)

        messages: list[object] = [{"role": "user", "content": prompt}] if is_text else list(prompt)
        if system is not None:
            messages.insert(0, {"role": "system", "content": system})
        return self.encode_rendered(*self.render(messages, variables))

    def encode_rendered(
        self, conversation: str, pictures: Sequence[Picture] = (), *, may_think: bool = True
    ) -> EncodedPrompt:
        """Encode the results of `render`."""
        tokens = self._tokenize(self._with_rows_for(pictures, conversation), is_chat=True)
        thinking = self.thinking if may_think else None
        end = conversation.rstrip()
        if not thinking or (end.endswith(thinking.closing) and not thinking.header):  # The template turns it off so.
            return EncodedPrompt(tokens, is_chat=True, pictures=pictures)
        is_thinking = end.endswith(thinking.opening)
        return EncodedPrompt(tokens, is_chat=True, thinking=thinking, is_thinking=is_thinking, pictures=pictures)

    def render(
        self,
        messages: Sequence[object],
        variables: Mapping[str, object] | None = None,
        tools: Sequence[object] | None = None,
    ) -> tuple[str, list[Picture]]:
        """Check messages, and put them through the chat template. Return that text, and their pictures."""
        for number, message in enumerate(messages, 1):
            if not _is_message(message):
                raise InputError(f'message {number} must have a "role" and a "content", both text')
        plain, pictures = split_pictures(cast(Sequence[Message], messages), reads_pictures=bool(self.images))
        return self.template.render(plain, tools, variables=variables), pictures

    def _with_rows_for(self, pictures: Sequence[Picture], conversation: str) -> str:
        """Put the text of each picture's rows in the place of what the template wrote for it."""
        images = self.images
        if not pictures or not images:
            return conversation
        first, *others = between = conversation.split(images.placeholder)
        row_text = str(self.require_tokenizer().id_to_token(images.token))
        if len(others) != len(pictures) or any(row_text in text for text in between):
            marks = " or ".join(dict.fromkeys([images.placeholder, row_text]))
            raise InputError(f"the text of a prompt with images has {marks}, which marks one. Take that out")
        layouts = (images.layouts[layout_of(picture.size, images)] for picture in pictures)
        return first + "".join(layout + text for layout, text in zip(layouts, others, strict=True))

    @cached_property
    def opening_tokens(self) -> list[int]:
        """The tokens that the tokenizer puts before any text: a BOS, or nothing."""
        if not self.tokenizer:
            return []
        encoding = self.tokenizer.encode("a")
        return encoding.ids[:1] if encoding and encoding.special_tokens_mask[0] else []

    def plain_tokens(self, text: str) -> list[int]:
        """Encode text without the chat template, and without the special tokens that the tokenizer would add."""
        return self.checked(self._encoding(text, add_special_tokens=False).ids)

    def require_tokenizer(self) -> Tokenizer:
        """Return the tokenizer, or refuse a model that has none."""
        if self.tokenizer is None:
            raise InputError("this model has no tokenizer, so it takes only token ids. Add one, and compile again")
        return self.tokenizer

    def _encoding(self, text: str, add_special_tokens: bool) -> Encoding:
        tokenizer = self.require_tokenizer()
        _check_unicode(text)
        if len(text) > _LONG_TEXT:  # Unlike `encode`, this lets other threads run meanwhile.
            return tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[0]
        return tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def _tokenize(self, text: str, is_chat: bool) -> list[int]:
        """Encode a rendered chat as it is, or plain text with what the tokenizer adds, but never a second BOS."""
        encoding = self._encoding(check_text(text), add_special_tokens=not is_chat)
        tokens = encoding.ids
        starts_with_twins = len(tokens) > 1 and tokens[0] == tokens[1]
        if not is_chat and starts_with_twins and encoding.special_tokens_mask[0]:
            del tokens[0]
        return self.checked(tokens)

    def checked(self, token_ids: object) -> list[int]:
        """Return token ids as a list of ints, if they are all in the vocabulary.

        The compiled model does not check its indices, so nothing reaches it without passing here.
        """
        try:
            tokens = np.asarray(token_ids)
        except ValueError as error:
            raise InputError("token ids must be a flat list of integers") from error
        if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
            raise InputError("token ids must be a flat list of integers")
        outside = tokens[(tokens < 0) | (tokens >= self._vocabulary)]
        if len(outside):
            raise InputError(f"token id {outside[0]} is outside the model's vocabulary of {self._vocabulary}")
        return [int(token) for token in tokens]
