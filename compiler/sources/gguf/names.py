"""The names of GGUF files: the parts of a split one, and the one that a tag such as Q4_K_M picks. It needs no torch."""

import re
from collections.abc import Iterable
from pathlib import Path

from qcompile.errors import ModelError

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf\Z)", re.IGNORECASE)
_MOST_NAMED = 12


def is_gguf(path: Path) -> bool:
    """Return whether a file is meant as GGUF, by its name or, like Ollama's blobs, only by its first bytes."""
    with path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(4) == b"GGUF"


def model_name(file: str) -> str:
    """Return a file's name without its folders, its part's number and its suffix."""
    return re.sub(r"(?i)\.gguf\Z", "", _PART.sub("", Path(file).name))


def part_names(file: str) -> list[str]:
    """Return the names of all the parts of the model that `file` is one of."""
    found = _PART.search(file)
    if not found:
        return [file]
    return [f"{file[: found.start(1)]}{part:05}{file[found.end(1) :]}" for part in range(1, int(found[2]) + 1)] or [
        file
    ]


def models_among(files: Iterable[str]) -> list[str]:
    """Return the first part of each language model. A multimodal model's projector is a GGUF file too."""
    models = (part_names(file)[0] for file in files if file.lower().endswith(".gguf") and "mmproj" not in file.lower())
    return sorted(set(models))


def with_tag(files: Iterable[str], tag: str) -> list[str]:
    """Return the models whose name is the tag or ends in it, or else those that have it anywhere between separators."""
    wanted = re.escape(model_name(tag))
    models = models_among(files)
    for pattern in (rf"\A{wanted}\Z", rf"[-._]{wanted}\Z", rf"(\A|[-.]){wanted}[-.]"):
        if found := [file for file in models if re.search(pattern, model_name(file), re.IGNORECASE)]:
            return found
    return []


def choose(files: list[str], tag: str, repository: str) -> str:
    """Return the one model that a tag names, or raise a `ModelError` that lists the choices."""
    found = with_tag(files, tag)
    if len(found) == 1:
        return found[0]
    choices = ", ".join(map(model_name, (found or models_among(files))[:_MOST_NAMED]))
    if not choices:
        raise ModelError(f"{repository} has no GGUF files. Drop :{tag}")
    raise ModelError(
        f"{repository} has {len(found) or 'no'} GGUF files for {tag}. After the colon, give one of {choices}"
    )
