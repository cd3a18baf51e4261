"""An ahead-of-time compiler for quantized language models.

The names in `__all__` are the public API, and docs/api.md describes them. Submodules are internal.
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, overload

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

    from qcompile.compiler.sources.transformers_types import HfTokenizer
    from qcompile.runtime.encoder import Encoder
    from qcompile.runtime.engine.jobs import Logprob, Result, Timings
    from qcompile.runtime.model import Model, Stream
    from qcompile.runtime.module import Module

__all__ = [
    "ArtifactError",
    "CompileError",
    "DeviceError",
    "Encoder",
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
    "Encoder": "encoder",
    "Result": "engine.jobs",
    "Timings": "engine.jobs",
    "Logprob": "engine.jobs",
}


def _import_lazily(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module 'qcompile' has no attribute {name!r}")
    module = importlib.import_module(f"qcompile.runtime.{_LAZY[name]}")
    return getattr(module, name)


if not TYPE_CHECKING:  # A type checker that saw this would accept any misspelt name.
    __getattr__ = _import_lazily


def _expanded(path: str | os.PathLike[str] | None) -> Path | None:
    return None if path is None else Path(path).expanduser()


def compile(
    model: str | os.PathLike[str] | torch.nn.Module,
    precision: str | None = None,
    target: str = "llvm-cpu",
    output: str | os.PathLike[str] | None = None,
    *,
    task: str | None = None,
    group_size: int | None = None,
    symmetric: bool = False,
    zero_point: str | None = None,
    lm_head: str | None = None,
    method: str | None = None,
    calibration: str | os.PathLike[str] | None = None,
    layers: Mapping[str, str] | Sequence[str] = (),
    bits_per_weight: float | None = None,
    size: int | str | None = None,
    activations: str | None = None,
    kv_cache: str | None = None,
    target_cpu: str = "host",
    target_arch: str | None = None,
    kernels: str = "tuned",
    iree_flags: Sequence[str] = (),
    revision: str | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    lora: str | os.PathLike[str] | None = None,
    tokenizer: HfTokenizer | None = None,
    dump_executables: bool = False,
    dump_passes: str | os.PathLike[str] | None = None,
    stop_after: str | None = None,
    force: bool = False,
) -> Path:
    """Compile a language model, unless that is already done, and return the artifact's folder.

    `model` is a hub id, a local folder, a GGUF file, an alias, or one of transformers' models in memory.
    The precision is int4 by default, or that of a checkpoint which is already quantized.
    The `task` is generate, embed or rerank, by default as the model's files say. The last two are int8 by default.
    """
    with compiler_needed():
        from qcompile.compiler.options.build_options import BuildRequest
        from qcompile.compiler.options.compile_options import CompileOptions
        from qcompile.compiler.options.recipe_options import RecipeOptions, read_calibration, read_chat_template
        from qcompile.compiler.pipelines.driver import ensure_artifact
        from qcompile.compiler.sources.adapter import find_adapter

        template = None if chat_template is None else read_chat_template(Path(chat_template))
        calibration_text = None if calibration is None else read_calibration(Path(calibration).expanduser())
        adapter = None
        if lora is not None:
            adapter_name = lora if isinstance(lora, str) else Path(lora)  # Only a string can be a hub id.
            adapter = find_adapter(adapter_name)
        options = CompileOptions(
            recipe=RecipeOptions(
                precision=precision,
                group_size=group_size,
                symmetric=symmetric,
                zero_point=zero_point,
                lm_head=lm_head,
                method=method,
                calibration=calibration_text,
                layers=layers,
                bits_per_weight=bits_per_weight,
                size=size,
                activations=activations,
                kv_cache=kv_cache,
                chat_template=template,
                lora=adapter,
                task=task,
            ),
            build=BuildRequest(
                target=target,
                target_cpu=target_cpu,
                target_arch=target_arch,
                kernels=kernels,
                iree_flags=iree_flags,
                dump_executables=dump_executables,
            ),
            output=_expanded(output or None),
            force=force,
            dump_passes=_expanded(dump_passes),
            revision=revision,
            tokenizer=tokenizer,
            stop_after=stop_after,
        )
        return ensure_artifact(model, options)


def compile_module(
    module: torch.nn.Module,
    example_inputs: object,
    precision: str = "int8",
    target: str = "llvm-cpu",
    dynamic_shapes: object = None,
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
        from qcompile.compiler.options.compile_options import CompileOptions
        from qcompile.compiler.options.recipe_options import RecipeOptions
        from qcompile.compiler.pipelines.module import ensure_module
        from qcompile.runtime.module import Module

        options = CompileOptions(
            recipe=RecipeOptions(precision=precision),
            build=BuildRequest(
                target=target,
                target_cpu=target_cpu,
                target_arch=target_arch,
                kernels=kernels,
                iree_flags=iree_flags,
                dump_executables=dump_executables,
            ),
            output=_expanded(output or None),
            force=force,
            dump_passes=_expanded(dump_passes),
            check=check,
        )
        folder = ensure_module(module, example_inputs, dynamic_shapes, options)
    return Module(folder, threads=None, device=None, may_wait=True)


@overload
def load(
    path: str | os.PathLike[str],
    threads: int | None = None,
    context: int | None = None,
    cache_tokens: int | None = None,
    device: str | None = None,
    draft: str | os.PathLike[str] | None = None,
    *,
    kind: type[Model],
) -> Model: ...
@overload
def load(
    path: str | os.PathLike[str], threads: int | None = None, *, device: str | None = None, kind: type[Module]
) -> Module: ...
@overload
def load(
    path: str | os.PathLike[str], threads: int | None = None, *, device: str | None = None, kind: type[Encoder]
) -> Encoder: ...
@overload
def load(
    path: str | os.PathLike[str],
    threads: int | None = None,
    context: int | None = None,
    cache_tokens: int | None = None,
    device: str | None = None,
    draft: str | os.PathLike[str] | None = None,
    *,
    kind: None = None,
) -> Model | Module | Encoder: ...
def load(
    path: str | os.PathLike[str],
    threads: int | None = None,
    context: int | None = None,
    cache_tokens: int | None = None,
    device: str | None = None,
    draft: str | os.PathLike[str] | None = None,
    *,
    kind: type[Model] | type[Module] | type[Encoder] | None = None,
) -> Model | Module | Encoder:
    """Load an artifact: a `Model`, an `Encoder` if it embeds or reranks, or a `Module` if `compile_module` made it.

    By default it uses every physical core, and the model's context up to 4,096 tokens.

    `cache_tokens` sizes the KV cache that all sequences share. By default it holds one context.
    `device` is a name from `qcompile devices`. By default it is the best one that the artifact has a build for.
    `draft` is the artifact of a smaller model with the same tokenizer. Its draft tokens speed decoding up.
    `kind` is one of those three classes. Any other is then refused, and a type checker knows which one it gets.
    """
    from qcompile.runtime.artifact.manifest import read_manifest
    from qcompile.runtime.encoder import Encoder
    from qcompile.runtime.instance import Instance
    from qcompile.runtime.model import Model
    from qcompile.runtime.module import Module

    descriptions = {Model: "a language model", Module: "a compiled module", Encoder: "an encoder"}
    if kind not in (None, *descriptions):
        raise InputError(f"kind cannot be {kind!r}. Give qcompile.Model, qcompile.Encoder or qcompile.Module")
    folder = Path(path).expanduser()
    manifest = read_manifest(folder)
    found = Encoder if manifest.encoder else Module if manifest.signature else Model
    if kind not in (None, Model, found):
        cause = f"{folder} is {descriptions[found]}, not {descriptions[kind or found]}"
        raise InputError(f"{cause}. Load it with kind=qcompile.{found.__name__}")
    if found is not Model and kind is not Model:
        if (context, cache_tokens, draft) != (None, None, None):
            raise InputError(f"{folder} is {descriptions[found]}, which has no context, cache or draft. Drop them")
        return (Encoder if manifest.encoder else Module)(folder, threads=threads, device=device)
    instance = Instance(  # It refuses the other kinds.
        folder,
        threads=threads,
        context=context,
        cache_tokens=cache_tokens,
        device=device,
        draft=_expanded(draft or None),
    )
    return Model(instance)
