"""Turns the lines of a prompt file into the lines of its answers."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from itertools import tee
from typing import Any

from qcompile.errors import QcompileError
from qcompile.files import JsonObject
from qcompile.prompt_file import BadLine, Entry, Line
from qcompile.runtime.model import Model


def answer_lines(model: Model, lines: Iterable[Line], settings: Mapping[str, Any]) -> Iterator[JsonObject]:
    """Yield each line's record as `input`, with its result or its `error`."""
    to_ask, to_report = tee(lines)
    requests = ({"prompt": line.prompt, **line.settings} for line in to_ask if isinstance(line, Entry))
    outcomes = model.generate_iter(requests, **settings)
    for line in to_report:
        if isinstance(line, BadLine):
            yield {"input": line.record, "error": line.error}
        elif isinstance(outcome := next(outcomes), QcompileError):
            yield {"input": line.record, "error": f"{line.place}: {outcome}"}
        else:
            yield {"input": line.record} | dataclasses.asdict(outcome)
