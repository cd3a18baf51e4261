"""Checks what the caller asked for, and turns it into a recipe, build options and a folder name."""

import hashlib
import re
from collections.abc import Collection, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from qcompile import __version__
from qcompile.compiler.job import Job
from qcompile.compiler.targets import TARGETS, cpu_level
from qcompile.errors import InputError
from qcompile.files import read_text
from qcompile.runtime.chat import ChatTemplate
from qcompile.runtime.formats import PRECISION_BITS
from qcompile.runtime.manifest import BuildOptions, Recipe

DEFAULT_GROUP_SIZE = 64
_LARGEST_GROUP = 4096
_TARGET_FLAGS = ("iree-llvmcpu-target-cpu", "iree-llvmcpu-target-triple", "iree-hal-target-")


def _choice(option: str, value: object, choices: Collection[str]) -> Any:
    if str(value).lower() not in choices:
        raise InputError(f"{option} cannot be {value!r}. Choose from {', '.join(choices)}")
    return str(value).lower()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _default_head(precision: str) -> str:
    return "int8" if precision.startswith("int") else precision


def make_recipe(
    precision: str,
    group_size: int | None,
    symmetric: bool,
    zero_point: str | None,
    lm_head: str | None,
    chat_template: str | None,
) -> Recipe:
    body = _choice("--precision", precision, PRECISION_BITS)
    head = _choice("--lm-head", lm_head or _default_head(body), PRECISION_BITS)
    if not (body.startswith("int") or head.startswith("int")) and (group_size is not None or symmetric or zero_point):
        raise InputError(
            f"--group-size, --symmetric and --zero-point do not apply to {body}. Drop them, or use int4 or int8"
        )
    if symmetric and zero_point:
        raise InputError("--symmetric weights have no zero point. Drop either --symmetric or --zero-point")
    size = DEFAULT_GROUP_SIZE if group_size is None else group_size
    if not isinstance(size, int) or size % 8 or not 8 <= size <= _LARGEST_GROUP:
        raise InputError(
            f"--group-size must be a multiple of 8 from 8 to {_LARGEST_GROUP}, not {size!r}. "
            "32, 64 and 128 run on the tuned kernels"
        )
    point = _choice("--zero-point", zero_point or "int", ("int", "float"))
    return Recipe(body, size, "none" if symmetric else point, head, chat_template and _digest(chat_template))


def read_chat_template(path: Path) -> str:
    source = read_text(path)
    if not source.strip():
        raise InputError(f"the chat template {path} is empty. Give a Jinja template")
    ChatTemplate(source, {})  # A syntax error is better found now than after the compile.
    return source


def make_build_options(
    target: str, target_cpu: str, kernels: str, iree_flags: Sequence[str], dump_executables: bool
) -> BuildOptions:
    for flag in [iree_flags] if isinstance(iree_flags, str) else iree_flags:
        if isinstance(iree_flags, str) or not flag.startswith("-"):
            raise InputError(f"IREE flags are a list of items like --name=value, not {flag!r}")
        if flag.lstrip("-").startswith(_TARGET_FLAGS):
            raise InputError(f"{flag} would defeat the CPU check at load. Use --target or --target-cpu")
    target, kernels = (_choice("--target", target, TARGETS), _choice("--kernels", kernels, ("tuned", "reference")))
    level = cpu_level(target_cpu.lower())
    return BuildOptions(
        target=target,
        cpu=level.name,
        architecture=level.architecture,
        cpu_features=list(level.features),
        kernels="tuned" if kernels == "tuned" else "reference",
        iree_flags=list(iree_flags),
        iree_version=version("iree-base-compiler"),
        dump_executables=dump_executables,
    )


def compiler_versions() -> dict[str, str]:
    packages = ("brevitas", "torch", "torch-mlir", "transformers")
    return {"qcompile": __version__} | {package: version(package) for package in packages}


def default_folder(job: Job, target_cpu: str) -> Path:
    """Every option that is not the default adds a word, so one recipe never replaces another."""
    recipe, build, revision = job.recipe, job.build, job.model.revision
    words = [
        job.model.name,
        recipe.precision,
        build.target,
        recipe.group_size != DEFAULT_GROUP_SIZE and f"g{recipe.group_size}",
        {"none": "symmetric", "float": "float-zp"}.get(recipe.zero_point),
        recipe.lm_head != _default_head(recipe.precision) and f"head-{recipe.lm_head}",
        target_cpu.lower() != "host" and build.cpu,
        build.kernels == "reference" and "reference",
        revision and "rev-" + re.sub(r"[^\w.]+", "-", revision),
        recipe.chat_template and f"template-{recipe.chat_template[:8]}",
        bool(build.iree_flags) and f"flags-{_digest(repr(build.iree_flags))[:8]}",
    ]
    return Path("artifacts", "-".join(word for word in words if isinstance(word, str) and word))
