"""One request to compile, and whether an artifact already answers it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from qcompile.compiler.options.compile_options import CompileOptions
from qcompile.compiler.options.recipe_options import Calibration
from qcompile.compiler.sources.adapter import Adapter
from qcompile.compiler.sources.model_source import ModelSource
from qcompile.compiler.sources.prequantized.schemes import Scheme
from qcompile.errors import ArtifactError
from qcompile.runtime.artifact.integrity import find_damage
from qcompile.runtime.artifact.manifest import BuildOptions, Source, architectures_by_target, read_manifest
from qcompile.runtime.artifact.recipe import Recipe, Task

if TYPE_CHECKING:
    from qcompile.compiler.sources.in_memory import ObjectModel


@dataclass(frozen=True, kw_only=True)
class CompileRequest:
    """A language model's compile: the caller's options, and what they come to for this model."""

    model: ModelSource | ObjectModel
    options: CompileOptions
    scheme: Scheme | None
    """How the checkpoint is already quantized, if it is."""
    adapter: Adapter | None
    """The LoRA adapter that the options name, or else one that lies beside the model."""
    own_task: Task
    """What the model's files say that it is for."""
    recipe: Recipe
    builds: list[BuildOptions]
    versions: dict[str, str]

    @property
    def chat_template(self) -> str | None:
        return self.options.recipe.chat_template

    @property
    def calibration(self) -> Calibration | None:
        return self.options.recipe.calibration

    def difference_from(self, folder: Path) -> str | None:
        """Say why the artifact in `folder` is not what this request would make, or return None if it is."""
        return difference(folder, self.recipe, self.builds, self.versions, self.model.change_since)


def difference(
    folder: Path,
    recipe: Recipe,
    builds: list[BuildOptions],
    versions: dict[str, str],
    change_since: Callable[[Source], str | None],
) -> str | None:
    """Say why the artifact in `folder` is out of date, or return None. `change_since` judges its source."""
    try:
        old = read_manifest(folder)
    except ArtifactError:
        return "its manifest is damaged, or from another format version"
    old_architectures = architectures_by_target(old.build_options)
    architectures = architectures_by_target(builds)
    if list(old_architectures) != list(architectures):
        return f"target changed from {','.join(old_architectures)} to {','.join(architectures)}"
    for target, names in architectures.items():
        if old_architectures[target] != names:
            return f"architecture changed from {','.join(old_architectures[target])} to {','.join(names)}"
    for old_build, build in zip(old.build_options, builds, strict=True):
        old_settings = _settings(old.recipe, old_build, old.versions)
        for name, value in _settings(recipe, build, versions).items():
            if name == "dump_executables" and not value:  # Dumps that nobody wants do no harm.
                continue
            if old_settings.get(name) != value:
                return f"{name.replace('_', ' ')} changed from {old_settings.get(name)} to {value}"
    if old.is_edited:
        return "it was built from edited IR"
    return change_since(old.source) or find_damage(old, folder)


def _settings(recipe: Recipe, build: BuildOptions, versions: dict[str, str]) -> dict[str, object]:
    packages = {f"{package}'s version": version for package, version in versions.items()}
    return msgspec.structs.asdict(recipe) | msgspec.structs.asdict(build) | packages
