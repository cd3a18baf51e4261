"""A suite: named categories of prompts in one JSON file, and their finished results in a folder beside it."""

import dataclasses
import hashlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import msgspec

from qcompile.bench.samples import Samples
from qcompile.bench.workload import Workload
from qcompile.errors import InputError, located
from qcompile.files import read_json_object, write_whole
from qcompile.prompt_file import make_entry, read_prompts, warn_of_other_keys
from qcompile.runtime.sampling.settings import make_settings

MOST_RUNS = 10_000


class _Suite(msgspec.Struct, forbid_unknown_fields=True):
    categories: Annotated[dict[str, dict[str, Any]], msgspec.Meta(min_length=1)]
    seed: Annotated[int, msgspec.Meta(ge=0)] = 0
    runs: Annotated[int, msgspec.Meta(ge=1, le=MOST_RUNS)] | None = None


def read_suite(path: Path, base: Workload, *, keep_runs: bool) -> dict[str, Workload]:
    """Each category, as a change of `base`. `keep_runs` means that the command line gave the number of runs."""
    try:
        suite = msgspec.convert(read_json_object(path), _Suite)
    except msgspec.ValidationError as error:
        shape = '{"seed": 0, "runs": 5, "categories": {"name": {"prompts": ["..."]}}}'
        raise InputError(f"{path} is no suite ({error}). Write it as {shape}") from error
    base = dataclasses.replace(base, seed=suite.seed, runs=base.runs if keep_runs else suite.runs or base.runs)
    workloads = {}
    for name, settings in suite.categories.items():
        place, prompts = f"{path}, category {name!r}", settings.pop("prompts", None)
        with located(place):
            make_settings(settings)
            if not prompts or not isinstance(prompts, str | list):
                raise InputError('it needs "prompts": a list of prompts, or the name of a file of them')
        if isinstance(prompts, str):
            entries = read_prompts(path.parent / prompts)
        else:
            entries = [make_entry(f"{place}, prompt {number}", each) for number, each in enumerate(prompts, 1)]
            warn_of_other_keys(entries)
        workloads[name] = dataclasses.replace(base, prompts=entries, settings=settings)
    return workloads


class FinishedResults:
    def __init__(self, suite: Path, force: bool) -> None:
        self._folder, self._force = suite.with_suffix(".results"), force
        self._folder.mkdir(exist_ok=True)

    def get(self, label: str, identity: object, measure: Callable[[], Samples]) -> Samples:
        """`identity` is all that the result depends on."""
        path = self._folder / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:24]}.json"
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
