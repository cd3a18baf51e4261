"""Exports transformers' own model code as one function over a flat list of rows.

Each row has a token, a position and a sequence, and an index list picks the rows that need logits. Prefill,
decode, batches and scoring are all that one call.
"""

import inspect
import logging
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx import Graph, Node

from qcompile.compiler.frontends.language.attention import PAGED, Paging
from qcompile.compiler.frontends.language.experts import SORTED
from qcompile.compiler.frontends.language.float_model import block_paths
from qcompile.compiler.frontends.language.recurrent import recurrent_ops
from qcompile.compiler.frontends.language.repeats import RepeatedBlocks
from qcompile.compiler.frontends.language.rope import Rope, ropes_of
from qcompile.compiler.frontends.language.state import Caches, expose_state
from qcompile.compiler.frontends.language.step_inputs import StepInputs
from qcompile.compiler.frontends.language.tensors import meta_model, set_tensor
from qcompile.compiler.graph.nodes import UPDATED_BY, argument, aten, origin, sizes
from qcompile.compiler.graph.skeleton import Skeleton, export
from qcompile.compiler.ops.in_torch import trace
from qcompile.compiler.ops.rows import SelectRows
from qcompile.compiler.sources.parameters import Parameter
from qcompile.compiler.sources.transformers_types import HfConfig, HfModel
from qcompile.errors import QcompileError, first_line, unsupported
from qcompile.runtime.artifact.images import ImageInfo
from qcompile.runtime.artifact.paging import CacheFormat
from qcompile.runtime.artifact.step import (
    IMAGE_ROWS,
    INPUT_OF_UNIT,
    KNOWN_INPUTS,
    LAST_POSITIONS,
    LOGITS,
    NO_IMAGE,
    PAGES,
    SLOTS,
    WINDOW_PAGES,
    OutputSpec,
    StateSpec,
    StepDescription,
    TensorSpec,
    image_inputs,
)

_ASSERTIONS = (
    aten._assert_scalar.default,
    aten._assert_async.msg,
    aten._assert_tensor_metadata.default,
    aten.sym_constrain_range_for_size.default,
)
_ALONG_ROWS = (aten.arange.default, aten.arange.start, aten.arange.start_step, aten.conv1d.default, aten.cumsum.default)

_COUNTS = {
    spec.name: spec
    for spec in (
        TensorSpec("page_count", "int32", (PAGES,)),
        TensorSpec("window_page_count", "int32", (WINDOW_PAGES,)),
        TensorSpec("slot_count", "int32", (SLOTS,)),
    )
}
"""Arguments that are there only for their lengths, from which the states get theirs. Those then take their place."""
_ARGUMENTS = KNOWN_INPUTS | _COUNTS | image_inputs(1)
_EXAMPLE_SIZES = {"rows": 5, "sequences": 2, "table_width": 3, "logit_rows": 4, PAGES: 7, WINDOW_PAGES: 6, SLOTS: 9}
"""The example's sizes. They differ from each other and from 1, or export would take them to be equal or constant."""


class ExportedStep(NamedTuple):
    """A language model's step as a graph, and what the manifest says of it."""

    skeleton: Skeleton
    description: StepDescription
    caches: Caches


class _StepModule(nn.Module):
    """Calls a model of transformers on a step's rows. The names and the order of its arguments become the step's."""

    def __init__(self, model: HfModel, ropes: list[Rope], images: ImageInfo | None) -> None:
        super().__init__()
        self.model = model
        self.ropes = ropes
        self.images = images

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        sequences: Tensor,
        page_table: Tensor,
        logit_rows: Tensor,
        context: Tensor,
        window_table: Tensor,
        slots: Tensor,
        image_rows: Tensor,
        last_positions: Tensor,
        page_count: Tensor,
        window_page_count: Tensor,
        slot_count: Tensor,
    ) -> Tensor:
        inputs = StepInputs(
            positions=positions,
            last_positions=last_positions if self.images and self.images.attends_both_ways else positions,
            sequences=sequences,
            page_table=page_table,
            window_table=window_table,
            slots=slots,
            page_count=page_count,
            window_page_count=window_page_count,
            slot_count=slot_count,
        )
        arguments: dict[str, object] = {
            "input_ids": tokens[None].long(),
            "position_ids": positions[None].long(),
            # Without one, transformers would look for the sequences' ends in the positions.
            "attention_mask": torch.ones_like(tokens[None], dtype=torch.long),
            "use_cache": False,
        }
        if self.images:
            embedded = self.model.get_input_embeddings()(arguments.pop("input_ids"))
            arguments["inputs_embeds"] = torch.where(image_rows[None, :, :1] < NO_IMAGE, image_rows[None], embedded)
        buffers: dict[str, Tensor] = {}
        for rope in self.ropes:
            buffers |= rope.overrides(context)
        with inputs.active():
            logits = torch.func.functional_call(self.model, buffers, (), arguments, tie_weights=False).logits
        return trace(SelectRows(rows=logits, chosen=logit_rows))


def model_to_export(config: HfConfig) -> HfModel:
    """Build the model without weights, with paged attention and sorted experts in place of transformers' own."""
    model = meta_model(config, PAGED, SORTED)
    text_config = model.config.get_text_config(decoder=True)
    if getattr(text_config, "use_bidirectional_attention", None) == "vision":
        text_config.use_bidirectional_attention = None  # Without images, that mask is the causal one.
    return model


def export_step(
    model: HfModel, sources: Mapping[str, Parameter], format: CacheFormat, images: ImageInfo | None = None
) -> ExportedStep:
    """Export `model` with KV caches of that format. The `sources` give its weights' shapes, and are not read."""
    for name, source in sources.items():
        stand_in = torch.zeros((), dtype=source.dtype).expand(source.shape)  # A single number in memory.
        set_tensor(model, name, nn.Parameter(stand_in, requires_grad=False))
    program, paging = _export_without_repeats(model, format, images) or _export(model, format, images)
    skeleton = Skeleton.of(program, sources.get, "model.")
    for mask in paging.used:
        mask.check()
    skeleton.ends |= _embedding_and_head(model, sources)
    for node in list(skeleton.graph.nodes):
        if node.target in _ASSERTIONS:
            skeleton.graph.erase_node(node)

    arguments = {node.name: node for node in skeleton.inputs}
    dimension_names = _dimension_names(arguments)
    caches = expose_state(skeleton.graph, counts=[arguments[name] for name in _COUNTS])
    for name in (*INPUT_OF_UNIT.values(), IMAGE_ROWS, LAST_POSITIONS):
        if not arguments[name].users:
            skeleton.graph.erase_node(arguments[name])
    _check_rows(skeleton.graph, tokens=arguments["tokens"])
    return ExportedStep(skeleton=skeleton, description=_describe(skeleton, dimension_names), caches=caches)


def _export_without_repeats(
    model: HfModel, format: CacheFormat, images: ImageInfo | None
) -> tuple[ExportedProgram, Paging] | None:
    """Give what `_export` would, but quicker, or None if this model's blocks must all be traced."""
    blocks = RepeatedBlocks({f"model.{path}": model.get_submodule(path) for path in block_paths(model)})
    if not blocks:
        return None
    try:
        with blocks.skipping():
            program, paging = _export(model, format, images)
        blocks.fill_in(program)
    except Exception as error:  # If the fault is the model's own, tracing it whole reports that.
        logging.getLogger("qcompile").debug("tracing every block, after %r", error)
        return None
    return program, paging


def _export(model: HfModel, format: CacheFormat, images: ImageInfo | None) -> tuple[ExportedProgram, Paging]:
    paging = Paging(format)
    step = _StepModule(model, ropes_of(model), images)
    image_width = model.get_input_embeddings().weight.shape[1] if images else 1
    specs = _ARGUMENTS | image_inputs(image_width)
    dimensions = {name: Dim(name) for name in _EXAMPLE_SIZES}
    examples = []
    dynamic_shapes = []
    for name in inspect.signature(step.forward).parameters:
        spec = specs[name]
        examples.append(torch.zeros(spec.sized(_EXAMPLE_SIZES), dtype=getattr(torch, spec.dtype)))
        dynamic_axes = {axis: dimensions[size] for axis, size in enumerate(spec.shape) if isinstance(size, str)}
        dynamic_shapes.append(dynamic_axes or None)
    try:
        with paging.active(), recurrent_ops(model):
            return export(step, tuple(examples), dynamic_shapes=tuple(dynamic_shapes)), paging
    except QcompileError:
        raise
    except Exception as error:  # The model's code, and torch's tracing of it, raise errors of all kinds.
        raise unsupported(f"its code cannot be exported for any number of tokens ({first_line(error)})") from error


def _embedding_and_head(model: HfModel, sources: Mapping[str, Parameter]) -> set[str]:
    """Return the names under which the embedding and the head are stored."""
    outermost = (model.get_input_embeddings(), model.get_output_embeddings())
    names = [f"{name}.weight" for name, module in model.named_modules() if module in outermost]
    return {sources[name].name for name in names if name in sources}


def _check_rows(graph: Graph, tokens: Node) -> None:
    """Refuse a model that uses a row's place in the step, which says nothing about its place in the text.

    A short test could miss such a use if it matters only in long texts.
    """
    (rows,) = sizes(tokens) or ()
    for node in graph.nodes:
        shape = sizes(node) if node.target in _ALONG_ROWS else None
        if not shape:
            continue
        axis = argument(node, "dim") if node.target == aten.cumsum.default else -1
        if str(rows) in str(shape[axis]):
            raise unsupported(f"it relies on the order of its tokens outside attention, with {origin(node)}")


def _dimension_names(arguments: Mapping[str, Node]) -> dict[str, str]:
    """Map each symbol that export made up for a dynamic dimension, such as `s77`, to the dimension's name."""
    names = {}
    for name, node in arguments.items():
        for symbol, dimension in zip(sizes(node) or (), _ARGUMENTS[name].shape, strict=True):
            if isinstance(dimension, str):
                names[str(symbol)] = dimension
    return names


def _describe(skeleton: Skeleton, dimension_names: Mapping[str, str]) -> StepDescription:
    """Read the step's description off the graph. Each argument that a result replaces is state."""

    def dtype_of(node: Node) -> str:
        return str(node.meta["val"].dtype).removeprefix("torch.")

    def shape_of(node: Node) -> tuple[int | str, ...]:
        return tuple(dimension_names[size] if isinstance(size, str) else size for size in sizes(node) or ())

    inputs: list[TensorSpec] = []
    state: list[StateSpec] = []
    for node in skeleton.inputs:
        if UPDATED_BY in node.meta:
            result = node.meta[UPDATED_BY]
            state.append(StateSpec(name=node.name, dtype=dtype_of(node), shape=shape_of(node), replaced_by=result))
        else:
            assert not state, "the state follows the inputs"
            inputs.append(TensorSpec(name=node.name, dtype=dtype_of(node), shape=shape_of(node)))
    logits = skeleton.graph.output_node().all_input_nodes[0]
    output = OutputSpec(name=LOGITS, dtype=dtype_of(logits), shape=shape_of(logits), result=0)
    return StepDescription(inputs=inputs, state=state, outputs=[output])
