"""The errors that qcompile raises on purpose. Each message names the cause and the remedy."""

from collections.abc import Iterator
from contextlib import contextmanager


class QcompileError(Exception):
    """Base class. The command line prints these without a traceback."""


class InputError(QcompileError, ValueError):
    """An option, prompt or file given by the caller cannot be used."""


class ModelError(QcompileError):
    """The source model is missing, damaged or not supported."""


class CompileError(QcompileError):
    """A compiler stage failed, or its result could not be written."""


class ArtifactError(QcompileError):
    """An artifact is missing, damaged, or made for another machine or release."""


class GenerationError(QcompileError):
    """A loaded model could not produce an answer."""


@contextmanager
def compiler_needed() -> Iterator[None]:
    """Explains a missing package on an install that has only the runtime's."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise CompileError(
            f"compiling needs the package {error.name}, which is not installed. "
            "Install qcompile with its dependencies, or compile on another machine and copy the artifact"
        ) from error


@contextmanager
def located(place: str) -> Iterator[None]:
    """Says which of many inputs is the bad one."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from error
