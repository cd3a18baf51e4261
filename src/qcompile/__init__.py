"""An ahead-of-time compiler for quantized language models.

The names in `__all__` are the public API, and docs/api.md describes them. Submodules are internal.
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qcompile.errors import (
    ArtifactError,
    CompileError,
    DeviceError,
    GenerationError,
    InputError,
    ModelError,
    QcompileError,
    compiler_needed,
)
from qcompile.version import __version__ as __version__

if TYPE_CHECKING:
    import torch

    from qcompile.runtime.engine.jobs import Logprob, Result, Timings
    from qcompile.runtime.model import Model, Stream
    from qcompile.runtime.module import Module

__all__ = [
    "ArtifactError",
    "CompileError",
    "DeviceError",
    "GenerationError",
    "InputError",
    "Logprob",
    "Model",
    "ModelError",
    "Module",
    "QcompileError",
    "Result",
    "Stream",
    "Timings",
    "compile",
    "compile_module",
    "load",
]

# Everything heavy is imported on first use, so that `qcompile --help` is instant.
_LAZY = {
    "Model": "model",
    "Stream": "model",
    "Module": "module",
    "Result": "engine.jobs",
    "Timings": "engine.jobs",
    "Logprob": "engine.jobs",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'qcompile' has no attribute {name!r}")
    return getattr(importlib.import_module(f"qcompile.runtime.{_LAZY[name]}"), name)


def compile(
    model: str | os.PathLike[str] | torch.nn.Module,
    precision: str | None = None,
    target: str = "llvm-cpu",
    output: str | os.PathLike[str] | None = None,
    *,
    group_size: int | None = None,
    symmetric: bool = False,
    zero_point: str | None = None,
    lm_head: str | None = None,
    method: str | None = None,
    calibration: str | os.PathLike[str] | None = None,
    layers: Mapping[str, str] | Sequence[str] = (),
    bits_per_weight: float | None = None,
    activations: str | None = None,
    kv_cache: str | None = None,
    target_cpu: str = "host",
    target_arch: str | None = None,
    kernels: str = "tuned",
    iree_flags: Sequence[str] = (),
    revision: str | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    lora: str | os.PathLike[str] | None = None,
    tokenizer: Any = None,
    dump_executables: bool = False,
    dump_passes: str | os.PathLike[str] | None = None,
    stop_after: str | None = None,
    force: bool = False,
) -> Path:
    """Compile a language model, unless that is already done, and return the artifact's folder.

    It is a hub id, a local folder, an alias, or one of transformers' models in memory.
    The precision is int4 by default, or that of a checkpoint which is already quantized.
    """
    with compiler_needed():
        from qcompile.compiler.options import recipe_options as options
        from qcompile.compiler.options.build_options import BuildRequest
        from qcompile.compiler.pipelines import driver
        from qcompile.compiler.sources.adapter import find_adapter
        from qcompile.compiler.workspace.stages import Stages

        template = None if chat_template is None else options.read_chat_template(Path(chat_template))
        recipe = options.RecipeOptions(
            precision=precision,
            group_size=group_size,
            symmetric=symmetric,
            zero_point=zero_point,
            lm_head=lm_head,
            method=method,
            calibration=None if calibration is None else options.read_calibration(Path(calibration).expanduser()),
            layers=layers,
            bits_per_weight=bits_per_weight,
            activations=activations,
            kv_cache=kv_cache,
            chat_template=template,
            lora=None if lora is None else find_adapter(lora if isinstance(lora, str) else Path(lora)),
        )
        request = BuildRequest(target, target_cpu, target_arch, kernels, iree_flags, dump_executables)
        builds = request.options()
        return driver.ensure_artifact(
            driver.source_of(model, tokenizer, revision),
            recipe,
            builds,
            lambda job: Path(output).expanduser() if output else options.default_folder(job, request),
            force,
            Stages.asked(dump_passes, stop_after),
        )


def compile_module(
    module: torch.nn.Module,
    example_inputs: Any,
    precision: str = "int8",
    target: str = "llvm-cpu",
    dynamic_shapes: Any = None,
    output: str | os.PathLike[str] | None = None,
    iree_flags: Sequence[str] = (),
    *,
    target_cpu: str = "host",
    target_arch: str | None = None,
    kernels: str = "tuned",
    dump_executables: bool = False,
    dump_passes: str | os.PathLike[str] | None = None,
    force: bool = False,
    check: bool = True,
) -> Module:
    """Quantize any module's linear layers and compile it, unless that is already done, and return it as a callable.

    `example_inputs` is a tuple of its arguments, or a dict of them by name. `dynamic_shapes` is as for `torch.export`.
    With `check`, what was built must give the module's own results on the example.
    """
    with compiler_needed():
        from qcompile.compiler.options.build_options import BuildRequest
        from qcompile.compiler.pipelines.module import ensure_module
        from qcompile.compiler.workspace.stages import Stages
        from qcompile.runtime.module import Module

        builds = BuildRequest(target, target_cpu, target_arch, kernels, iree_flags, dump_executables).options()
        folder = ensure_module(
            module,
            example_inputs,
            dynamic_shapes,
            precision,
            builds,
            lambda name: Path(output).expanduser() if output else Path("artifacts", name),
            force or dump_passes is not None,
            Stages.asked(dump_passes, None),
            check,
        )
    return Module(folder, None, None, may_wait=True)


def load(
    path: str | os.PathLike[str],
    threads: int | None = None,
    context: int | None = None,
    cache_tokens: int | None = None,
    device: str | None = None,
    draft: str | os.PathLike[str] | None = None,
) -> Any:
    """Load an artifact: a `Model`, or a `Module` if `compile_module` made it.

    By default it uses every physical core, and the model's context up to 4,096 tokens.

    `cache_tokens` sizes the KV cache that all sequences share. By default it holds one context.
    `device` is a name from `qcompile devices`. By default it is the best one that the artifact has a build for.
    `draft` is the artifact of a smaller model with the same tokenizer. Its guesses speed decoding up.
    """
    from qcompile.runtime.artifact.manifest import read_manifest
    from qcompile.runtime.instance import Instance
    from qcompile.runtime.model import Model
    from qcompile.runtime.module import Module

    if read_manifest(folder := Path(path).expanduser()).signature:
        if (context, cache_tokens, draft) != (None, None, None):
            raise InputError(f"{folder} is a compiled module, which has no context, cache or draft. Drop them")
        return Module(folder, threads, device)
    return Model(Instance(folder, threads, context, cache_tokens, device, Path(draft).expanduser() if draft else None))
