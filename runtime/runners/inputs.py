"""Matches the inputs that the engine gives a runner to the order in which the compiled step takes them."""

from collections.abc import Sequence
from typing import TypeVar

from qcompile.runtime.artifact.step import StepDescription
from qcompile.runtime.engine.batch import Batch

_GIVEN_INPUTS = ("context", *Batch._fields)

Item = TypeVar("Item")


class InputOrder:
    """The order of a step's inputs. It is resolved once, so that a step looks up no names."""

    def __init__(self, step: StepDescription) -> None:
        self._sources = [_GIVEN_INPUTS.index(spec.name) for spec in step.inputs]

    def arrange(self, batch: Sequence[Item], context: Item) -> list[Item]:
        """Return the inputs in the entry point's order. `batch` has the first fields of a `Batch`, or all."""
        given = (context, *batch)
        return [given[source] for source in self._sources]
