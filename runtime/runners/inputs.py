"""Matches the inputs that the engine gives a runner to the order in which the compiled step takes them."""

from collections.abc import Sequence

from numpy.typing import ArrayLike

from qcompile.runtime.artifact.step import StepDescription
from qcompile.runtime.engine.batch import Batch, no_image_rows

_GIVEN_INPUTS = ("context", *Batch._fields)


class InputOrder:
    """The order of a step's inputs. It is resolved once, so that a step looks up no names.

    Each is given as 32-bit integers, which are the bits of those that are floats.
    """

    def __init__(self, step: StepDescription) -> None:
        self._sources = [_GIVEN_INPUTS.index(spec.name) for spec in step.inputs]
        self._image_width = step.image_width
        self.dtypes = [spec.dtype for spec in step.inputs]

    def arrange(self, batch: Sequence[ArrayLike], context: ArrayLike) -> list[ArrayLike]:
        """Return the inputs in the entry point's order. `batch` has the first fields of a `Batch`, or all."""
        if self._image_width:
            batch = self._with_defaults(Batch(*batch))  # type: ignore[arg-type]
        given = (context, *batch)
        return [given[source] for source in self._sources]

    def _with_defaults(self, batch: Batch) -> Batch:
        """Fill in what the engine leaves out of a step without pictures."""
        if not batch.image_rows.size:
            batch = batch._replace(image_rows=no_image_rows(len(batch.tokens), self._image_width))
        return batch if len(batch.last_positions) else batch._replace(last_positions=batch.positions)
