"""Answers a prompt file as a Ray Data job. Ray runs a killed worker's prompts again, and keeps their order."""

import json
import logging
import pickle
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import ray.data

from qcompile.batch.answers import answer_lines
from qcompile.cluster.connection import Replicas, on_this_node
from qcompile.errors import GenerationError, QcompileError, first_line
from qcompile.files import JsonObject
from qcompile.prompt_file import Line
from qcompile.runtime.model import Model

_LINES_PER_JOB = 2**16
"""A longer file is run as several jobs, so that memory does not grow with it."""
_MOST_LINES_PER_TASK = 128
_TASKS_PER_REPLICA = 4
"""With fewer, some replicas would wait long for the last."""


class _Worker:
    """Answers the lines of one task after another. Records may hold any JSON, so they travel as bytes."""

    def __init__(self, load: Callable[[], Model], settings: Mapping[str, Any]) -> None:
        self._load = load
        self._settings = settings
        self._model: Model | None = None

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, list[str]]:
        try:
            self._model = self._model or self._load()
        except QcompileError as error:
            return {"answers": [json.dumps(on_this_node(error))]}
        lines = [line for some in batch["lines"] for line in pickle.loads(some)]
        try:
            return {"answers": [json.dumps(list(answer_lines(self._model, lines, self._settings)))]}
        except QcompileError as error:
            return {"answers": [json.dumps(str(error))]}


def answer_on_cluster(
    load: Callable[[], Model], settings: Mapping[str, Any], replicas: Replicas, lines: Iterator[Line]
) -> Iterator[JsonObject]:
    """Yield what `answer_lines` would, from `replicas` of the model that `load` gives on each node."""
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    while job_lines := list(islice(lines, _LINES_PER_JOB)):
        size = min(_MOST_LINES_PER_TASK, 1 + len(job_lines) // (_TASKS_PER_REPLICA * replicas.count))
        tasks = [{"lines": pickle.dumps(job_lines[start : start + size])} for start in range(0, len(job_lines), size)]
        answered = ray.data.from_items(tasks, override_num_blocks=len(tasks)).map_batches(
            _Worker,
            fn_constructor_args=(load, settings),
            batch_size=None,
            compute=ray.data.ActorPoolStrategy(size=replicas.count),
            **replicas.resources,
        )
        try:
            for task in answered.iter_batches(batch_size=None, prefetch_batches=0):
                for answers in map(json.loads, task["answers"]):
                    if isinstance(answers, str):
                        raise GenerationError(answers)
                    yield from answers
        except ray.exceptions.RayError as error:
            raise GenerationError(f"Ray's job failed ({first_line(error)}). See its logs, then --resume") from error
