"""Takes the pictures out of messages whose content is a list of parts, as transformers writes them."""

from collections.abc import Mapping, Sequence

from qcompile.errors import InputError, located
from qcompile.runtime.images.pictures import Picture
from qcompile.runtime.text.chat_template import Message

MOST_PICTURES = 64


def split_pictures(messages: Sequence[Message], reads_pictures: bool) -> tuple[list[Message], list[Picture]]:
    """Return the messages as a template takes them, and their pictures in order.

    The template of a model that `reads_pictures` takes every content as parts, and any other as a string.
    """
    pictures: list[Picture] = []
    plain: list[Message] = []
    for number, message in enumerate(messages, 1):
        content = message.get("content")
        with located(f"message {number}"):
            given = content if isinstance(content, list) else [{"type": "text", "text": content}]
            parts = [] if content is None else [_part(part, reads_pictures, pictures) for part in given]
        if content is not None:
            message = {**message, "content": parts if reads_pictures else "".join(part["text"] for part in parts)}
        plain.append(message)
    return plain, pictures


def _part(part: object, reads_pictures: bool, pictures: list[Picture]) -> dict[str, str]:
    """Check a part, and add any picture of it to `pictures`."""
    if isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    if not (isinstance(part, Mapping) and part.get("type") == "image"):
        raise InputError('a part must be {"type": "text", "text": ...} or {"type": "image", "image": ...}')
    if not reads_pictures:
        raise InputError("this model reads only text. docs/images.md lists those that read images")
    if len(pictures) == MOST_PICTURES:
        raise InputError(f"a prompt may have {MOST_PICTURES} images. Send fewer")
    pictures.append(Picture.of(part.get("image", part.get("path"))))
    return {"type": "image"}


def with_pictures(text: str, pictures: Sequence[object]) -> str | list[dict[str, object]]:
    """Return the content of a message with these pictures before its text."""
    if not pictures:
        return text
    return [*({"type": "image", "image": each} for each in pictures), {"type": "text", "text": text}]
