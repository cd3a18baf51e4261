"""Checks what the caller asked for, and turns it into a recipe."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, get_args

import msgspec

from qcompile.compiler.sources.adapter import Adapter
from qcompile.compiler.sources.prequantized.schemes import Scheme
from qcompile.compiler.sources.templates import parse_templates
from qcompile.errors import InputError, choice
from qcompile.files import read_text
from qcompile.runtime.artifact.formats import PRECISIONS, Precision, ZeroPoint
from qcompile.runtime.artifact.paging import CACHE_FORMATS, CacheFormat
from qcompile.runtime.artifact.recipe import DEFAULT_GROUP_SIZE, Method, Recipe, Task, default_cache
from qcompile.sizes import parse_size
from qcompile.version import __version__

if TYPE_CHECKING:
    from qcompile.prompt_file import Entry

_DEFAULT_PRECISION = "int4"
_DEFAULT_ENCODER_PRECISION = "int8"
_LARGEST_GROUP = 4096


def text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


@dataclass(frozen=True)
class Calibration:
    """The text that a calibration reads."""

    path: Path
    documents: list[Entry]


@dataclass(frozen=True)
class RecipeOptions:
    """The options that decide the weights, as the caller gave them. None stands for the default."""

    precision: str | None = None
    group_size: int | None = None
    symmetric: bool = False
    zero_point: str | None = None
    lm_head: str | None = None
    method: str | None = None
    calibration: Calibration | None = None
    layers: Mapping[str, str] | Sequence[str] = ()
    bits_per_weight: float | None = None
    size: int | str | None = None
    activations: str | None = None
    kv_cache: str | None = None
    chat_template: str | None = None
    lora: Adapter | None = None
    task: str | None = None


def make_recipe(given: RecipeOptions, scheme: Scheme | None, own_task: Task = "generate") -> Recipe:
    """Check the options, and fill in their defaults.

    `scheme` is that of a checkpoint that is already quantized, and `own_task` what the model's files say it is for.
    """
    task: Task = choice("--task", given.task or own_task, get_args(Task))
    requested = _optional_precision("--precision", given.precision)
    if task != "generate":
        _check_encoder(given, scheme, task)
        requested = requested or _DEFAULT_ENCODER_PRECISION
    if scheme:
        _check_import(given, requested, scheme)
    precision = scheme.precision if scheme else requested or _DEFAULT_PRECISION
    imported = scheme.method if scheme else None
    head = _optional_precision("--lm-head", given.lm_head)
    layers = tuple(_layer_rules(given.layers))

    chosen: list[Precision | None] = [] if scheme else [precision]
    chosen.append(head)
    chosen += [layer_precision for _, layer_precision in layers]
    for name in chosen:
        if name and PRECISIONS[name].is_only_imported:
            raise InputError(f"{name} is only for the layers that a checkpoint has in it already. Use int4")
    _check_group_options(given, chosen)

    recipe = Recipe(
        precision=precision,
        group_size=_group_size(given.group_size),
        zero_point=_zero_point(given),
        lm_head=head,
        kv_cache=_cache_format(given.kv_cache, precision),
        method=choice("--method", given.method or "rtn", get_args(Method)),
        calibration=_calibration_digest(given.calibration),
        layers=layers,
        bits_per_weight=_bits_per_weight(given.bits_per_weight),
        size=None if given.size is None else parse_size(given.size, "--size"),
        activations=choice("--activations", given.activations, ("fp8",)) if given.activations else None,
        imported=imported,
        chat_template=given.chat_template and text_digest(given.chat_template),
        lora=given.lora.digest if given.lora else None,
        task=task,
    )
    _check_widths(recipe, chosen)
    _check_calibration(recipe)
    return msgspec.structs.replace(recipe, lm_head=head or recipe.unasked_head)


def _optional_precision(option: str, value: str | None) -> Precision | None:
    return choice(option, value, PRECISIONS) if value else None


def _one_of(names: Sequence[str]) -> str:
    """Join names as "a, b or c"."""
    return f"{', '.join(names[:-1])} or {names[-1]}"


def _check_import(given: RecipeOptions, precision: Precision | None, scheme: Scheme) -> None:
    """Refuse the options that would change the weights of a checkpoint that is already quantized."""
    reason = f"this checkpoint is already quantized ({scheme.method}, {scheme.precision})"
    if precision is not None and not _have_the_same_codes(precision, scheme.precision):
        raise InputError(f"--precision {precision} contradicts the model: {reason}. Drop it, or use the original model")
    refused: dict[str, object] = {
        "--method": given.method,
        "--calibration": given.calibration,
        "--layer": given.layers,
        "--bits-per-weight": given.bits_per_weight,
        "--size": given.size,
        "--activations": given.activations,
        "--lora": given.lora,
    }
    if not given.lm_head:  # Otherwise these are for the head.
        refused |= {"--group-size": given.group_size, "--symmetric": given.symmetric, "--zero-point": given.zero_point}
    for option, value in refused.items():
        if value:
            raise InputError(f"{option} does not apply: {reason}. Drop it, or use the original model")


def _check_encoder(given: RecipeOptions, scheme: Scheme | None, task: Task) -> None:
    """Refuse what only a model that generates text can have."""
    if scheme:
        raise InputError(f"a checkpoint that is already quantized cannot {task}. Use the original model")
    refused = {
        "--method": given.method,
        "--calibration": given.calibration,
        "--bits-per-weight": given.bits_per_weight,
        "--size": given.size,
        "--activations": given.activations,
        "--kv-cache": given.kv_cache,
        "--chat-template": given.chat_template,
        "--lora": given.lora,
    }
    for option, value in refused.items():
        if value:
            raise InputError(f"{option} is for generating text, and this model's task is to {task}. Drop it")


def _have_the_same_codes(first: Precision, second: Precision) -> bool:
    """Whether two precisions differ at most in their groups, as integers of one width do."""
    if PRECISIONS[first].kind == PRECISIONS[second].kind == "integer":
        return PRECISIONS[first].bits == PRECISIONS[second].bits
    return first == second


def _layer_rules(layers: Mapping[str, str] | Sequence[str]) -> Iterator[tuple[str, Precision]]:
    """Yield the pattern and the precision of each `--layer`."""
    if isinstance(layers, Mapping):
        layers = [f"{pattern}={precision}" for pattern, precision in layers.items()]
    elif isinstance(layers, str):
        layers = [layers]
    for rule in layers:
        pattern, _, precision = (part.strip() for part in str(rule).rpartition("="))
        if not pattern:
            raise InputError(f"--layer takes PATTERN=PRECISION, such as down_proj=int8, not {rule!r}")
        yield pattern.lower(), choice(f"the precision of --layer {pattern}", precision, PRECISIONS)


def _check_group_options(given: RecipeOptions, chosen: Sequence[Precision | None]) -> None:
    """Refuse a group size or a kind of zero point that none of the chosen precisions would use."""
    with_zero_points = [name for name, traits in PRECISIONS.items() if traits.takes_zero_point]
    with_groups = [name for name, traits in PRECISIONS.items() if traits.takes_group_size]
    if (given.symmetric or given.zero_point) and set(chosen).isdisjoint(with_zero_points):
        raise InputError(
            f"--symmetric and --zero-point do not apply to {chosen[0]}. Drop them, or use {_one_of(with_zero_points)}"
        )
    if given.group_size is not None and set(chosen).isdisjoint(with_groups):
        raise InputError(f"--group-size does not apply to {chosen[0]}. Drop it, or use {_one_of(with_groups)}")
    if given.symmetric and given.zero_point:
        raise InputError("--symmetric weights have no zero point. Drop either --symmetric or --zero-point")


def _group_size(size: int | None) -> int:
    if size is None:
        return DEFAULT_GROUP_SIZE
    if not isinstance(size, int) or size % 8 or not 8 <= size <= _LARGEST_GROUP:
        raise InputError(
            f"--group-size must be a multiple of 8 from 8 to {_LARGEST_GROUP}, not {size!r}. "
            "Multiples of 32 run on the tuned kernels"
        )
    return size


def _zero_point(given: RecipeOptions) -> ZeroPoint:
    if given.symmetric:
        return "none"
    zero_point: ZeroPoint = choice("--zero-point", given.zero_point or "int", ("int", "float"))
    return zero_point


def _cache_format(requested: str | None, precision: Precision) -> CacheFormat:
    if not requested:
        return default_cache(precision)
    floats_first = sorted(CACHE_FORMATS, key=lambda name: CACHE_FORMATS[name].is_quantized)
    format: CacheFormat = choice("--kv-cache", requested, floats_first)
    return format


def _calibration_digest(calibration: Calibration | None) -> str | None:
    if calibration is None:
        return None
    prompts = [document.prompt for document in calibration.documents]
    return text_digest(repr(prompts))


def _bits_per_weight(bits: float | None) -> float | None:
    if bits is None:
        return None
    if not isinstance(bits, int | float) or not 2.5 <= bits <= 32:
        raise InputError(f"--bits-per-weight must be a number from 2.5 to 32, not {bits!r}")
    return float(bits)


def _check_widths(recipe: Recipe, chosen: Sequence[Precision | None]) -> None:
    """Refuse a budget that contradicts another option, and groups that a chosen width cannot fill."""
    if recipe.size and recipe.bits_per_weight:
        raise InputError("--size and --bits-per-weight both set the size. Drop one")
    if (recipe.size or recipe.bits_per_weight) and recipe.precision != _DEFAULT_PRECISION:
        option = "--size" if recipe.size else "--bits-per-weight"
        raise InputError(f"{option} chooses each layer's width, so it does not apply to {recipe.precision}. Drop one")
    for name in chosen:
        if name and PRECISIONS[name].takes_group_size and not PRECISIONS[name].fits_group(recipe.group_size):
            raise InputError(f"{name} needs a --group-size that is a multiple of 32, not {recipe.group_size}")


def _check_calibration(recipe: Recipe) -> None:
    traits = PRECISIONS[recipe.precision]
    if recipe.activations and traits.kind != "minifloat":
        raise InputError("--activations fp8 needs fp8 weights. Add --precision fp8")
    if recipe.method != "rtn" and not traits.is_quantized:
        raise InputError(f"--method {recipe.method} does not apply to {recipe.precision}. Drop it, or use int4")
    if recipe.calibration and not recipe.needs_text:
        raise InputError("nothing here would use --calibration. Add --method best, gptq or awq, or drop it")


def read_calibration(path: Path) -> Calibration:
    from qcompile.prompt_file import read_documents  # Slow to import, and most compiles never get here.

    return Calibration(path.resolve(), read_documents(path))


def read_chat_template(path: Path) -> str:
    source = read_text(path)
    if not source.strip():
        raise InputError(f"the chat template {path} is empty. Give a Jinja template")
    parse_templates(source, str(path))  # An error is better found now than after the compile.
    return source


def compiler_versions() -> dict[str, str]:
    """Return the versions of all that makes the weights and the linalg IR."""
    versions = {"qcompile": __version__, "compiler": _source_digest()}
    for package in ("brevitas", "torch", "torch-mlir", "transformers"):
        versions[package] = version(package)
    return versions


def _source_digest() -> str:
    """Hash the code that makes an artifact, which changes more often than its version number."""
    package = Path(__file__).parents[2]
    files = []
    for folder in ("compiler", "runtime", "shape_libs"):
        files += sorted((package / folder).rglob("*"))
    digest = hashlib.sha256()
    for path in files:
        if path.suffix in (".py", ".mlir"):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]
