"""Reads chat templates from a Jinja file, or from the JSON files in which transformers keeps them."""

import json
import re

from qcompile.errors import InputError
from qcompile.files import parse_json_object
from qcompile.runtime.text.chat_template import ChatTemplate

_JSON_OBJECT = re.compile(r'\s*\{\s*["}]')
_JSON_STRING = re.compile(r'\s*"(?:[^"\\\n]|\\["\\/bfnrt]|\\u[0-9A-Fa-f]{4})*"\s*')


def by_name(templates: object) -> dict[str, str]:
    """Turn any form of transformers' `chat_template` into a mapping. A lone template is named `default`."""
    if isinstance(templates, str):
        templates = {"default": templates}
    elif isinstance(templates, list):
        templates = {entry.get("name"): entry.get("template") for entry in templates if isinstance(entry, dict)}
    if not isinstance(templates, dict):
        return {}
    return {name: source for name, source in templates.items() if source and isinstance(source, str)}


def parse_templates(content: str, origin: str = "--chat-template") -> dict[str, str]:
    """Find and check the templates in the content of a file that the user gave."""
    if _JSON_OBJECT.match(content):
        templates = by_name(parse_json_object(content, origin).get("chat_template"))
        if "default" not in templates:
            raise InputError(
                f'{origin} is JSON without a default "chat_template". Give a Jinja file, such as chat_template.jinja'
            )
    elif _JSON_STRING.fullmatch(content):  # The template was cut out of a JSON file, with its quotes and escapes.
        templates = {"default": json.loads(content, strict=False)}
    else:
        templates = {"default": content}
    # Parse them, so that a syntax error shows before the compile.
    ChatTemplate(templates["default"], {}, templates.get("tool_use"))
    if "messages" not in templates["default"]:
        raise InputError(f"the chat template {origin} never uses `messages`. Give a Jinja template that does")
    return templates
