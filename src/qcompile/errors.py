"""The errors that qcompile raises on purpose. Each message names the cause and the remedy."""

import importlib.util
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any


class QcompileError(Exception):
    """Base class. The command line prints these without a traceback."""

    results: list[Any] | None = None
    """Each prompt's result or error, if one prompt of a batch failed while it ran."""


class InputError(QcompileError, ValueError):
    """An option, prompt or file given by the caller cannot be used."""


class ModelError(QcompileError):
    """The source model is missing, damaged or not supported."""


class CompileError(QcompileError):
    """A compiler stage failed, or its result could not be written."""


class ArtifactError(QcompileError):
    """An artifact is missing, damaged, or made for another machine or release."""


class DeviceError(QcompileError):
    """The GPU that an artifact needs is missing, lacks a feature, or has too little memory."""


class GenerationError(QcompileError):
    """A loaded model could not produce an answer."""


def unsupported(reason: str) -> ModelError:
    """Return the error for a model that cannot be compiled for this reason."""
    return ModelError(f"this model is not supported: {reason}. docs/models.md lists those that are")


def first_line(error: BaseException) -> str:
    """Return enough of a library's error for a message of one line."""
    line = str(error).strip().partition("\n")[0]
    return line[:200] or type(error).__name__


def choice(option: str, value: object, choices: Collection[str]) -> Any:
    """Return `value` in lower case, if it is one of the choices. `option` names the setting in the message.

    The result is untyped so that callers can store it as the `Literal` type that their choices spell out.
    """
    name = str(value).lower()
    if name not in choices:
        raise InputError(f"{option} cannot be {value!r}. Choose from {', '.join(choices)}")
    return name


def require(packages: Sequence[str], purpose: str, extra: str | None = None) -> None:
    """Raise an error that says what to install, unless these optional packages are all there."""
    missing = [name for name in packages if not importlib.util.find_spec(name)]
    if missing:
        remedy = f"Install qcompile with its extra [{extra}]" if extra else f"Run `pip install {' '.join(missing)}`"
        raise InputError(f"{purpose} needs {' and '.join(missing)}. {remedy}")


@contextmanager
def compiler_needed(purpose: str = "compiling") -> Iterator[None]:
    """Explain a failed import inside the block, on an install that has only the runtime's packages."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise CompileError(
            f"{purpose} needs the package {error.name}, which is not installed. "
            "Install qcompile with its dependencies, or do this on a machine that has them"
        ) from error


@contextmanager
def located(place: str) -> Iterator[None]:
    """Prefix any `InputError` from the block with `place`, to say which of many inputs is the bad one."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from error
