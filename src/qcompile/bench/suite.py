"""A suite: named categories of prompts in one JSON file, and their finished results in a folder beside it."""

import dataclasses
import hashlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import msgspec

from qcompile.bench.samples import Samples
from qcompile.bench.workload import Workload
from qcompile.errors import InputError, located
from qcompile.files import JsonObject, read_json_object, write_whole
from qcompile.prompt_file import Entry, make_entry, read_prompts, warn_of_other_keys
from qcompile.runtime.sampling.settings import make_settings

MOST_RUNS = 10_000


class _Suite(msgspec.Struct, forbid_unknown_fields=True):
    categories: Annotated[dict[str, JsonObject], msgspec.Meta(min_length=1)]
    seed: Annotated[int, msgspec.Meta(ge=0)] = 0
    runs: Annotated[int, msgspec.Meta(ge=1, le=MOST_RUNS)] | None = None


def read_suite(path: Path, base: Workload, *, keep_runs: bool) -> dict[str, Workload]:
    """Return each category's workload, as a change of `base`.

    `keep_runs` means that the command line gave the number of runs, which then overrides the suite's.
    """
    try:
        suite = msgspec.convert(read_json_object(path), _Suite)
    except msgspec.ValidationError as error:
        shape = '{"seed": 0, "runs": 5, "categories": {"name": {"prompts": ["..."]}}}'
        raise InputError(f"{path} is no suite ({error}). Write it as {shape}") from error
    runs = base.runs if keep_runs or suite.runs is None else suite.runs

    workloads = {}
    for name, settings in suite.categories.items():
        place = f"{path}, category {name!r}"
        prompts = settings.pop("prompts", None)
        with located(place):
            make_settings(settings)  # Only to check them.
        entries = _category_prompts(prompts, path.parent, place)
        workloads[name] = dataclasses.replace(base, seed=suite.seed, runs=runs, prompts=entries, settings=settings)
    return workloads


def _category_prompts(prompts: object, folder: Path, place: str) -> list[Entry]:
    """Read a category's "prompts": a list, or the name of a file relative to `folder`."""
    if not prompts or not isinstance(prompts, str | list):
        raise InputError(f'{place}: it needs "prompts": a list of prompts, or the name of a file of them')
    if isinstance(prompts, str):
        return read_prompts(folder / prompts)
    entries = [make_entry(f"{place}, prompt {number}", record) for number, record in enumerate(prompts, 1)]
    warn_of_other_keys(entries)
    return entries


class FinishedResults:
    """The saved samples of a suite, which let an interrupted one resume. With `force`, none is reused."""

    def __init__(self, suite: Path, force: bool) -> None:
        self._folder = suite.with_suffix(".results")
        self._force = force
        self._folder.mkdir(exist_ok=True)

    def get(self, label: str, identity: object, measure: Callable[[], Samples]) -> Samples:
        """Return the samples saved for `identity`, or measure and save them.

        The `repr` of `identity` must hold all that the result depends on.
        """
        digest = hashlib.sha256(repr(identity).encode()).hexdigest()
        path = self._folder / f"{digest[:24]}.json"
        log = logging.getLogger("qcompile")
        if path.is_file() and not self._force:
            try:
                samples = msgspec.json.decode(path.read_bytes(), type=Samples)
            except msgspec.DecodeError:
                log.warning("%s is damaged, so %s is measured again", path, label)
            else:
                log.info("reusing the finished result of %s (--force measures again)", label)
                return samples
        samples = measure()
        write_whole(path, msgspec.json.encode(samples))
        return samples
