"""The description of a language model's step: its inputs, its outputs and its state. See docs/artifacts.md.

The compiler writes it into the manifest. The runners take the order, the types and the shapes of the entry point's
arguments from it, and allocate the state that it lists.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec

from qcompile.runtime.artifact.paging import CacheShape

PAGES = "pages"
"""The dimension that counts the pages of the KV cache. Its size is chosen at load."""
WINDOW_PAGES = "window_pages"
"""The same, for layers that see only a sliding window."""
SLOTS = "slots"
"""The dimension that counts the states of a recurrent layer. A slot holds one sequence's, after one of its tokens."""
LOGITS = "logits"
IMAGE_ROWS = "image_rows"
"""The input of a model that reads pictures: `[rows, width]` floats, which take the place of the tokens' embeddings."""
NO_IMAGE = 2.0**127
"""The first value of a row of `IMAGE_ROWS` for which the token's embedding stays."""
LAST_POSITIONS = "last_positions"
"""The input of a model whose pictures' rows see each other: the last position that each row sees."""

# The columns of the input `slots`. A *run* is one sequence's rows, which lie together and in order.
FIRST_ROW, END_ROW, SOURCE_SLOT, TARGET_SLOT = SLOT_COLUMNS = range(4)
"""For each row: its run's first row and end, the slot that the run starts from, and the slot to write after the row."""
NO_SLOT = -1
"""As a source, a state of zeros. As a target, none. A run may write its own source only if it has one row."""

_ITEM_BYTES = {"int8": 1, "uint8": 1, "int16": 2, "int32": 4, "float16": 2, "bfloat16": 2, "float32": 4}


class StateSizes(NamedTuple):
    """The size of each dynamic dimension of state, under that dimension's name."""

    pages: int = 0
    window_pages: int = 0
    """With as many as `pages`, both kinds are dealt out together, and have one page table."""
    slots: int = 0


NO_STATE = StateSizes()


class TensorSpec(msgspec.Struct, frozen=True):
    """A named tensor of the step."""

    name: str
    dtype: str
    """NumPy's name for the type of an element."""
    shape: tuple[int | str, ...]
    """A dynamic dimension is given by its name. Dimensions of one name have one size in a call."""

    def sized(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        """Return the shape with a size in place of each dynamic dimension's name."""
        return tuple(sizes[size] if isinstance(size, str) else size for size in self.shape)

    @property
    def static_shape(self) -> tuple[int, ...]:
        """The shape that a GPU's entry point for one row declares: every dynamic dimension is 1."""
        return tuple(1 if isinstance(size, str) else size for size in self.shape)

    @property
    def type_text(self) -> str:
        """The type as messages show it, such as `int32[sequences, table_width]`."""
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


class OutputSpec(TensorSpec, frozen=True):
    """A result that the runtime reads."""

    result: int
    """The index among the entry point's results."""


class StateSpec(TensorSpec, frozen=True):
    """An argument that stays on the device from one step to the next."""

    replaced_by: int
    """The index of the result that holds its next value. That result is written in place, over this argument."""

    @property
    def unit(self) -> str | None:
        """The name of its first dimension, if that counts what sequences are given: pages or slots."""
        return next((name for name in StateSizes._fields if self.shape[:1] == (name,)), None)

    @property
    def is_paged(self) -> bool:
        """Whether it is a KV cache."""
        return self.unit in (PAGES, WINDOW_PAGES)

    @property
    def unit_bytes(self) -> int:
        """The size of one page or slot."""
        return math.prod(self.static_shape) * _ITEM_BYTES[self.dtype]

    def shape_with(self, sizes: StateSizes) -> tuple[int, ...]:
        """Return its shape in a model that is loaded with these sizes."""
        return self.sized(sizes._asdict())

    def bytes_with(self, sizes: StateSizes) -> int:
        """Return its size in a model that is loaded with these sizes."""
        return math.prod(self.shape_with(sizes)) * _ITEM_BYTES[self.dtype]

    def table_with(self, sizes: StateSizes) -> str | None:
        """Return the unit whose numbers it goes by, in a model that is loaded with these sizes."""
        return PAGES if self.is_paged and sizes.window_pages == sizes.pages else self.unit


class StepDescription(msgspec.Struct, frozen=True):
    """The signature of the entry point. Its arguments are the `inputs` and then the `state`, in these orders."""

    inputs: list[TensorSpec]
    state: list[StateSpec]
    outputs: list[OutputSpec]

    def output(self, name: str) -> OutputSpec:
        return next(output for output in self.outputs if output.name == name)

    @property
    def vocabulary(self) -> int:
        """The number of logits in a row."""
        return self.output(LOGITS).static_shape[-1]

    @property
    def image_width(self) -> int:
        """The width of the input `IMAGE_ROWS`, or 0 if it has none."""
        return next((spec.static_shape[-1] for spec in self.inputs if spec.name == IMAGE_ROWS), 0)

    def bytes_per(self, unit: str) -> int:
        """Return the size of one page or slot, in all the states that have that unit."""
        return sum(state.unit_bytes for state in self.state if state.unit == unit)


KNOWN_INPUTS = {
    spec.name: spec
    for spec in (
        TensorSpec("tokens", "int32", ("rows",)),
        TensorSpec("positions", "int32", ("rows",)),
        TensorSpec("sequences", "int32", ("rows",)),
        TensorSpec("page_table", "int32", ("sequences", "table_width")),
        TensorSpec("logit_rows", "int32", ("logit_rows",)),
        TensorSpec("context", "int32", (1,)),
        TensorSpec("window_table", "int32", ("sequences", "table_width")),
        TensorSpec("slots", "int32", ("rows", len(SLOT_COLUMNS))),
    )
}
"""The inputs that this runtime can give a step. A description may list them in any order."""
INPUT_OF_UNIT = {WINDOW_PAGES: "window_table", SLOTS: "slots"}
"""The inputs that a step has only if some of its state has that unit."""


def image_inputs(width: int) -> dict[str, TensorSpec]:
    """Return the further inputs that a model which reads pictures may have."""
    specs = (TensorSpec(IMAGE_ROWS, "float32", ("rows", width)), TensorSpec(LAST_POSITIONS, "int32", ("rows",)))
    return {spec.name: spec for spec in specs}


def find_unknown(step: StepDescription) -> str | None:
    """Name something in `step` that this runtime cannot provide, though a later one might."""
    for spec in step.inputs:
        if spec.name not in KNOWN_INPUTS | image_inputs(step.image_width):
            return f"the input {spec.name}"
    for state in step.state:
        if state.dtype not in _ITEM_BYTES:
            return f"the element type {state.dtype} of the state {state.name}"
        inner_shape = state.shape[1:] if state.unit else state.shape
        for size in inner_shape:
            if isinstance(size, str):
                return f"the dimension {size} of the state {state.name}"
    return None


def find_contradiction(step: StepDescription, vocabulary: int, caches: Sequence[CacheShape]) -> str | None:
    """Say why `step` cannot be the step of a model with this vocabulary and these KV caches, if it cannot.

    It must have nothing that `find_unknown` names.
    """
    problems = [*_input_problems(step), *_state_problems(step, caches), *_result_problems(step, vocabulary)]
    return problems[0] if problems else None


def _input_problems(step: StepDescription) -> Iterator[str]:
    names = [spec.name for spec in step.inputs]
    units = {state.unit for state in step.state}
    needless = {name for unit, name in INPUT_OF_UNIT.items() if unit not in units}
    for name in KNOWN_INPUTS:
        if names.count(name) != (name not in needless):
            yield f"the step has {names.count(name)} inputs named {name}"
    for spec in step.inputs:
        expected = (KNOWN_INPUTS | image_inputs(step.image_width))[spec.name]
        if spec != expected:
            yield f"the step's input {spec.name} is {spec.type_text}, not {expected.type_text}"


def _state_problems(step: StepDescription, caches: Sequence[CacheShape]) -> Iterator[str]:
    names = [state.name for state in step.state]
    for state in step.state:
        if names.count(state.name) > 1:
            yield f"the step has {names.count(state.name)} states named {state.name}"
        if any(size < 1 for size in state.static_shape):
            yield f"the step's state {state.name} is {state.type_text}, which holds nothing"
    paged = [state for state in step.state if state.is_paged]
    if len(paged) != len(caches):
        yield f"the step has {len(paged)} KV caches, and the model has {len(caches)}"
    for state, cache in zip(paged, caches, strict=False):
        expected = kv_cache_spec(state.name, cache, state.replaced_by, unit=state.unit or PAGES)
        if state != expected:
            yield f"the step's state {state.name} is {state.type_text}, not {expected.type_text}"


def _result_problems(step: StepDescription, vocabulary: int) -> Iterator[str]:
    logits = TensorSpec(LOGITS, "float32", (1, "logit_rows", vocabulary))
    if [output.type_text for output in step.outputs if output.name == LOGITS] != [logits.type_text]:
        yield f"the step must have one output named {LOGITS}, of {logits.type_text}"
    results = [output.result for output in step.outputs] + [state.replaced_by for state in step.state]
    if sorted(results) != list(range(len(results))):
        yield f"the step's outputs and state do not name each of the results 0 to {len(results) - 1} once"


def kv_cache_spec(name: str, cache: CacheShape, replaced_by: int, unit: str = PAGES) -> StateSpec:
    """Describe one layer's KV cache as state."""
    page_shape = cache.dimensions(1)[1:]
    return StateSpec(name=name, dtype=cache.dtype, shape=(unit, *page_shape), replaced_by=replaced_by)
