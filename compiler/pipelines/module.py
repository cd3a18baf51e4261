"""The stages of a module's compile. Its graph and weights decide whether the artifact is up to date."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import nn

from qcompile.compiler.frontends.modules.check import check_module
from qcompile.compiler.frontends.modules.export import export_module
from qcompile.compiler.options.recipe_options import RecipeOptions, compiler_versions, make_recipe
from qcompile.compiler.options.request import difference
from qcompile.compiler.passes.assign_formats import pack_weights
from qcompile.compiler.passes.fusion import fuse
from qcompile.compiler.pipelines import driver
from qcompile.compiler.pipelines.emit import emit, layers_of
from qcompile.compiler.quantization.rescaling import Rescaling
from qcompile.compiler.quantization.weights_file import QuantizationPlan
from qcompile.compiler.sources.checkpoint import digest_of
from qcompile.compiler.workspace.stages import Stages
from qcompile.errors import choice
from qcompile.runtime.artifact.manifest import (
    FORMAT,
    FORMAT_VERSION,
    IN_MEMORY,
    BuildOptions,
    Manifest,
    ModelInfo,
    Source,
    TextInfo,
    file_sizes,
)

PRECISIONS = ("int4", "int8", "fp16", "bf16", "fp32")


@torch.inference_mode(False)
def ensure_module(
    module: nn.Module,
    example: Any,
    dynamic_shapes: Any,
    precision: str,
    builds: list[BuildOptions],
    output: Callable[[str], Path],
    force: bool,
    stages: Stages,
    check: bool,
) -> Path:
    """`output` gives the artifact's folder from its default name."""
    recipe = make_recipe(RecipeOptions(choice("precision", precision, PRECISIONS)), None)
    recipe, versions, name = msgspec.structs.replace(recipe, lm_head=None), compiler_versions(), type(module).__name__
    with stages("export"):
        skeleton, signature, call = export_module(module, example, dynamic_shapes)
        stages.dump("export.txt", skeleton.text)
        pack_weights(skeleton, recipe, {})
        fuse(skeleton, stages)
        content = digest_of(f"{skeleton.text()}{signature}", (each.read() for each in skeleton.stored.values()))
    fingerprint = {"content": content} if check else {"unchecked content": content}
    source = Source(name + IN_MEMORY, None, None, fingerprint)

    def build(folder: Path, _: Path) -> None:
        fused = skeleton.copy()
        built = emit(skeleton, QuantizationPlan(Rescaling()), builds, folder, stages)
        about = ModelInfo(name, skeleton.parameter_count, 0, 0, 0, [], layers_of(skeleton)), TextInfo([], {}, {})
        facts = versions, source, recipe, None, *about, built, file_sizes(folder)
        Manifest(FORMAT, FORMAT_VERSION, *facts, signature=signature).write(folder)
        if check:
            with stages("check"):
                check_module(call, fused, folder)

    def change_since(old: Source) -> str | None:
        return None if old == source else "the module, its weights, its inputs or `check` changed"

    words = name, recipe.precision, *(each.target for each in builds), digest_of(repr((content, builds)), [])[:8]
    folder = output("-".join(words))
    driver.put_in_place(folder, lambda old: difference(old, recipe, builds, versions, change_since), force, build)
    driver.report(folder, stages)
    return folder
