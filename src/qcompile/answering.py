"""Answers the prompts of a file in order, with only a window of them in the engine at a time."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from qcompile.errors import InputError
from qcompile.prompt_file import BadLine, Entry
from qcompile.runtime.engine.jobs import Generation, Result
from qcompile.runtime.engine.loop import Engine
from qcompile.runtime.instance import Instance

WINDOW = 512
"""More prompts than a step decodes together, so that it stays full behind a long answer."""

_Started = tuple[Entry, Generation] | str
"""A prompt with its job, or the reason why it has none."""


def answer_in_order(
    instance: Instance, lines: Iterable[Entry | BadLine], settings: Mapping[str, Any]
) -> Iterator[Result | str]:
    """Yield each line's result, or the message of its error."""
    window: deque[_Started] = deque()
    for line in lines:
        window.append(_start(instance, line, settings))
        if len(window) == WINDOW:
            yield _finish(instance.engine, window.popleft())
    while window:
        yield _finish(instance.engine, window.popleft())


def _start(instance: Instance, line: Entry | BadLine, settings: Mapping[str, Any]) -> _Started:
    if isinstance(line, BadLine):
        return line.error
    try:
        job = instance.jobs.generation(line.prompt, settings, line.settings)
    except InputError as error:
        return f"{line.place}: {error}"
    instance.engine.add(job)
    return line, job


def _finish(engine: Engine, started: _Started) -> Result | str:
    if isinstance(started, str):
        return started
    entry, job = started
    while not job.done:
        engine.step()
    return f"{entry.place}: {job.error}" if job.error else job.result()
