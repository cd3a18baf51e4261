"""One request to compile, and the record of its stages."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from qcompile.compiler.imports.schemes import Scheme
from qcompile.compiler.source import ModelSource
from qcompile.errors import ArtifactError
from qcompile.runtime.manifest import BuildOptions, read_manifest
from qcompile.runtime.recipe import Recipe

if TYPE_CHECKING:
    from qcompile.prompt_file import Entry

_log = logging.getLogger("qcompile")


@dataclass(frozen=True)
class Calibration:
    path: Path
    documents: list[Entry]


@dataclass(frozen=True)
class Job:
    model: ModelSource
    scheme: Scheme | None
    recipe: Recipe
    builds: list[BuildOptions]
    chat_template: str | None
    calibration: Calibration | None
    versions: dict[str, str]

    def difference_from(self, folder: Path) -> str | None:
        """Why the artifact in `folder` is not what this job would make, or None if it is."""
        try:
            old = read_manifest(folder)
        except ArtifactError:
            return "its manifest is damaged, or from another format version"
        old_targets, targets = (",".join(each.target for each in builds) for builds in (old.build_options, self.builds))
        if old_targets != targets:
            return f"target changed from {old_targets} to {targets}"
        for old_build, build in zip(old.build_options, self.builds, strict=True):
            old_settings = _settings(old.recipe, old_build, old.versions)
            for name, value in _settings(self.recipe, build, self.versions).items():
                if old_settings.get(name) != value and (name, value) != ("dump_executables", False):
                    return f"{name.replace('_', ' ')} changed from {old_settings.get(name)} to {value}"
        return self.model.change_since(old.source) or old.damage(folder)


def _settings(recipe: Recipe, build: BuildOptions, versions: dict[str, str]) -> dict[str, object]:
    packages = {f"{package}'s version": version for package, version in versions.items()}
    return msgspec.structs.asdict(recipe) | msgspec.structs.asdict(build) | packages


@dataclass
class Stages:
    """`with stages("name"):` announces a stage and times it."""

    prefix: str = ""
    seconds: dict[str, float] = field(default_factory=dict)

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        _log.info("%s%s ...", self.prefix, name)
        start = time.perf_counter()
        yield
        self.seconds[name] = time.perf_counter() - start
