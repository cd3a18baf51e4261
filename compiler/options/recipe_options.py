"""Checks what the caller asked for, and turns it into a recipe and a folder name."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import get_args

from qcompile.compiler.backends.gpu.targets import DEFAULT_ARCHITECTURES
from qcompile.compiler.options.build_options import BuildRequest
from qcompile.compiler.options.request import Calibration, CompileRequest
from qcompile.compiler.sources.adapter import Adapter
from qcompile.compiler.sources.prequantized.schemes import Scheme
from qcompile.compiler.sources.templates import parse_templates
from qcompile.errors import InputError, choice
from qcompile.files import read_text
from qcompile.runtime.artifact.formats import FLOAT_PRECISIONS, PRECISION_BITS, Precision, ZeroPoint
from qcompile.runtime.artifact.manifest import architectures_by_target
from qcompile.runtime.artifact.paging import CacheFormat
from qcompile.runtime.artifact.recipe import DEFAULT_GROUP_SIZE, Method, Recipe, default_cache, default_head
from qcompile.version import __version__

_LARGEST_GROUP = 4096
_WORDS = {
    "method": "{}",
    "group-size": "g{}",
    "symmetric": "symmetric",
    "zero-point": "{}-zp",
    "lm-head": "head-{}",
    "bits-per-weight": "{}bpw",
    "activations": "activations-{}",
    "kv-cache": "kv-{}",
}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


@dataclass(frozen=True)
class RecipeOptions:
    """As the caller gave them. None is the default."""

    precision: str | None = None
    group_size: int | None = None
    symmetric: bool = False
    zero_point: str | None = None
    lm_head: str | None = None
    method: str | None = None
    calibration: Calibration | None = None
    layers: Mapping[str, str] | Sequence[str] = ()
    bits_per_weight: float | None = None
    activations: str | None = None
    kv_cache: str | None = None
    chat_template: str | None = None
    lora: Adapter | None = None


def make_recipe(given: RecipeOptions, scheme: Scheme | None) -> Recipe:
    """`scheme` is that of a checkpoint that is already quantized."""
    precision = given.precision and choice("--precision", given.precision, PRECISION_BITS)
    if scheme:
        _check_import(given, precision, scheme)
    precision, imported = (scheme.precision, scheme.method) if scheme else (precision or "int4", None)
    head = given.lm_head and choice("--lm-head", given.lm_head, PRECISION_BITS)
    layers = tuple(_layer_rules(given.layers))
    group_size, zero_point = _groups(given, [*([] if scheme else [precision]), head, *(each for _, each in layers)])
    cache = given.kv_cache and choice("--kv-cache", given.kv_cache, get_args(CacheFormat))
    recipe = Recipe(
        precision=precision,
        group_size=group_size,
        zero_point=zero_point,
        lm_head=head or default_head(precision, imported),
        kv_cache=cache or default_cache(precision),
        method=choice("--method", given.method or "rtn", get_args(Method)),
        calibration=_digest(repr([each.prompt for each in given.calibration.documents])) if given.calibration else None,
        layers=layers,
        bits_per_weight=_budget(given.bits_per_weight, precision),
        activations=choice("--activations", given.activations, ("fp8",)) if given.activations else None,
        imported=imported,
        chat_template=given.chat_template and _digest(given.chat_template),
        lora=given.lora.digest if given.lora else None,
    )
    _check_calibration(recipe)
    return recipe


def _check_import(given: RecipeOptions, precision: str | None, scheme: Scheme) -> None:
    own = f"this checkpoint is already quantized ({scheme.method}, {scheme.precision})"
    if precision not in (None, scheme.precision) and {precision, scheme.precision} != {"int8", "w8a8"}:
        raise InputError(f"--precision {precision} contradicts the model: {own}. Drop it, or use the original model")
    names = ["method", "calibration", "layers", "bits_per_weight", "activations", "lora"]
    for name in names if given.lm_head else [*names, "group_size", "symmetric", "zero_point"]:
        if getattr(given, name):
            option = "layer" if name == "layers" else name.replace("_", "-")
            raise InputError(f"--{option} does not apply: {own}. Drop it, or use the original model")


def _layer_rules(layers: Mapping[str, str] | Sequence[str]) -> Iterator[tuple[str, Precision]]:
    rules = (
        [f"{pattern}={precision}" for pattern, precision in layers.items()] if isinstance(layers, Mapping) else layers
    )
    for rule in [rules] if isinstance(rules, str) else rules:
        pattern, _, precision = (part.strip() for part in str(rule).rpartition("="))
        if not pattern:
            raise InputError(f"--layer takes PATTERN=PRECISION, such as down_proj=int8, not {rule!r}")
        yield pattern.lower(), choice(f"the precision of --layer {pattern}", precision, PRECISION_BITS)


def _groups(given: RecipeOptions, chosen: Sequence[str | None]) -> tuple[int, ZeroPoint]:
    has_points, size = "int4" in chosen or "int8" in chosen, given.group_size
    if not has_points and (given.symmetric or given.zero_point):
        raise InputError(f"--symmetric and --zero-point do not apply to {chosen[0]}. Drop them, or use int4 or int8")
    if not has_points and "nf4" not in chosen and size is not None:
        raise InputError(f"--group-size does not apply to {chosen[0]}. Drop it, or use int4, int8 or nf4")
    if given.symmetric and given.zero_point:
        raise InputError("--symmetric weights have no zero point. Drop either --symmetric or --zero-point")
    size = DEFAULT_GROUP_SIZE if size is None else size
    if not isinstance(size, int) or size % 8 or not 8 <= size <= _LARGEST_GROUP:
        raise InputError(
            f"--group-size must be a multiple of 8 from 8 to {_LARGEST_GROUP}, not {size!r}. "
            "Multiples of 32 run on the tuned kernels"
        )
    return size, "none" if given.symmetric else choice("--zero-point", given.zero_point or "int", ("int", "float"))


def _budget(bits: float | None, precision: str) -> float | None:
    if bits is None:
        return None
    if precision != "int4":
        raise InputError(f"--bits-per-weight mixes int4 with int8, so it does not apply to {precision}. Drop one")
    if not isinstance(bits, int | float) or not 4 <= bits <= 32:
        raise InputError(f"--bits-per-weight must be a number from 4 to 32, not {bits!r}")
    return float(bits)


def _check_calibration(recipe: Recipe) -> None:
    if recipe.activations and recipe.precision != "fp8":
        raise InputError("--activations fp8 needs fp8 weights. Add --precision fp8")
    if recipe.method != "rtn" and recipe.precision in FLOAT_PRECISIONS:
        raise InputError(f"--method {recipe.method} does not apply to {recipe.precision}. Drop it, or use int4")
    if recipe.calibration and not recipe.needs_text:
        raise InputError("nothing here would use --calibration. Add --method gptq or awq, or drop it")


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
    packages = ("brevitas", "torch", "torch-mlir", "transformers")
    own = {"qcompile": __version__, "compiler": _source_digest()}
    return own | {package: version(package) for package in packages}


def _source_digest() -> str:
    """Of the code that makes an artifact, which changes more often than its version number."""
    package = Path(__file__).parents[2]
    files = (path for name in ("compiler", "runtime", "shape_libs") for path in sorted((package / name).rglob("*")))
    digest = hashlib.sha256()
    for path in files:
        if path.suffix in (".py", ".mlir"):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def default_folder(job: CompileRequest, request: BuildRequest) -> Path:
    """Every option that is not the default adds a word, so one recipe never replaces another."""
    recipe, build, revision = job.recipe, job.builds[0], job.model.revision
    architectures = architectures_by_target(job.builds)
    unusual = [names for target, names in architectures.items() if names != DEFAULT_ARCHITECTURES.get(target, names)]
    words = [
        job.model.name,
        recipe.lora and f"lora-{recipe.lora[:8]}",
        recipe.precision,
        *architectures,
        *(_WORDS[name].format(value) for name, value in recipe.unusual_options() if name != "layer"),
        bool(recipe.layers) and f"layers-{_digest(repr(recipe.layers))[:8]}",
        recipe.calibration and f"text-{recipe.calibration[:8]}",
        request.target_cpu.lower() != "host" and build.cpu,
        *(name for names in unusual for name in names),
        build.kernels == "reference" and "reference",
        revision and "rev-" + re.sub(r"[^\w.]+", "-", revision),
        recipe.chat_template and f"template-{recipe.chat_template[:8]}",
        bool(build.iree_flags) and f"flags-{_digest(repr(build.iree_flags))[:8]}",
    ]
    return Path("artifacts", "-".join(word for word in words if isinstance(word, str) and word))
