"""Names a language model's artifact when the caller has not."""

import re
from pathlib import Path

from qcompile.compiler.backends.gpu.targets import DEFAULT_ARCHITECTURES
from qcompile.compiler.options.recipe_options import text_digest
from qcompile.compiler.options.request import CompileRequest
from qcompile.runtime.artifact.manifest import architectures_by_target
from qcompile.runtime.artifact.recipe import Recipe

_DIGEST_DIGITS = 8
_WORD_FOR_OPTION = {
    "method": "{}",
    "group-size": "g{}",
    "symmetric": "symmetric",
    "zero-point": "{}-zp",
    "lm-head": "head-{}",
    "bits-per-weight": "{}bpw",
    "size": "{}",
    "activations": "activations-{}",
    "kv-cache": "kv-{}",
}


def default_folder(request: CompileRequest) -> Path:
    """Return a folder in artifacts/. Each option that is not the default adds a word, so no recipe replaces another."""
    recipe = request.recipe
    words = [request.model.name]
    if recipe.lora:
        words.append(_digest_word("lora", recipe.lora))
    words.append(recipe.precision)
    words += list(architectures_by_target(request.builds))
    if recipe.task != request.own_task:
        words.append(recipe.task)
    words += _quantization_words(recipe)
    words += _build_words(request)
    if request.model.revision:
        words.append("rev-" + re.sub(r"[^\w.]+", "-", request.model.revision))
    if recipe.chat_template:
        words.append(_digest_word("template", recipe.chat_template))
    if iree_flags := request.builds[0].iree_flags:
        words.append(_digest_word("flags", text_digest(repr(iree_flags))))
    return Path("artifacts", "-".join(word for word in words if word))


def _quantization_words(recipe: Recipe) -> list[str]:
    words = [_WORD_FOR_OPTION[name].format(value) for name, value in recipe.unusual_options() if name != "layer"]
    if recipe.layers:
        words.append(_digest_word("layers", text_digest(repr(recipe.layers))))
    if recipe.calibration:
        words.append(_digest_word("text", recipe.calibration))
    return words


def _build_words(request: CompileRequest) -> list[str]:
    first_build = request.builds[0]
    words = []
    if request.options.build.target_cpu.lower() != "host":
        words.append(first_build.cpu)
    for target, architectures in architectures_by_target(request.builds).items():
        if architectures != DEFAULT_ARCHITECTURES.get(target, architectures):
            words += architectures
    if first_build.kernels == "reference":
        words.append("reference")
    return words


def _digest_word(label: str, digest: str) -> str:
    return f"{label}-{digest[:_DIGEST_DIGITS]}"
