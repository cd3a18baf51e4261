"""The kinds of parameter that several commands use."""

from collections.abc import Callable
from pathlib import Path

import click

from qcompile.runtime.artifact.formats import PRECISIONS

Callback = Callable[..., None]
"""The function of a command."""
OptionDecorator = Callable[[Callback], Callback]


def one_of(*names: str) -> click.Choice[str]:
    """Return the type of an option that takes one of these names, in any letter case."""
    return click.Choice(names, case_sensitive=False)


def option_group(*options: OptionDecorator) -> OptionDecorator:
    """Combine several options into one decorator."""

    def decorate(callback: Callback) -> Callback:
        for option in reversed(options):
            callback = option(callback)
        return callback

    return decorate


PATH = click.Path(path_type=Path)
PRECISION = one_of(*PRECISIONS)
