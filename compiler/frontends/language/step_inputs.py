"""Hands a step's inputs to the functions that take over a model's layers, past the model's own code."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class StepInputs:
    """The inputs that say where each row's state is. `runtime/artifact/step.py` describes them."""

    positions: Tensor
    last_positions: Tensor
    sequences: Tensor
    page_table: Tensor
    window_table: Tensor
    slots: Tensor
    # These three matter only for their lengths, which are the sizes of the state.
    page_count: Tensor
    window_page_count: Tensor
    slot_count: Tensor

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _inputs.set(self)
        try:
            yield
        finally:
            _inputs.reset(token)


_inputs: ContextVar[StepInputs] = ContextVar("inputs")


def current_inputs() -> StepInputs:
    """Return the inputs of the step that this thread is exporting."""
    return _inputs.get()
