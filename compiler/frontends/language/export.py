"""Exports transformers' own model code as one function over a flat list of rows.

Each row has a token, a position and a sequence, and an index list picks the rows that need logits. Prefill,
decode, batches and scoring are all that one call.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx import Graph

from qcompile.compiler.frontends.language.attention import PAGED, Paging
from qcompile.compiler.frontends.language.experts import SORTED
from qcompile.compiler.frontends.language.rope import Rope, ropes_of
from qcompile.compiler.frontends.language.tensors import meta_model, set_tensor
from qcompile.compiler.graph.nodes import UPDATED_BY, aten, origin, sizes
from qcompile.compiler.graph.skeleton import Skeleton, export
from qcompile.compiler.ops import definitions as ops
from qcompile.compiler.sources.parameters import Parameter
from qcompile.errors import QcompileError, first_line, unsupported
from qcompile.runtime.artifact.paging import CacheFormat, CacheShape

_CHECKS = (aten._assert_scalar.default, aten._assert_async.msg, aten.sym_constrain_range_for_size.default)
_ALONG_ROWS = (aten.arange.default, aten.arange.start, aten.arange.start_step, aten.conv1d.default, aten.cumsum.default)


class _Step(nn.Module):
    def __init__(self, model: nn.Module, ropes: list[Rope], paging: Paging) -> None:
        super().__init__()
        self.model, self.ropes = model, ropes
        self.paging: Callable[[], Paging] = lambda: paging  # Export would put a plain attribute back as it was.

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        sequences: Tensor,
        page_table: Tensor,
        logit_rows: Tensor,
        context: Tensor,
        pages: Tensor,
    ) -> Tensor:
        self.paging().places, self.paging().pages = (positions, sequences, page_table), pages
        arguments = {
            "input_ids": tokens[None].long(),
            "position_ids": positions[None].long(),
            # Without one, transformers would look for the sequences' ends in the positions.
            "attention_mask": torch.ones_like(tokens[None], dtype=torch.long),
            "use_cache": False,
        }
        buffers = {name: tensor for rope in self.ropes for name, tensor in rope.overrides(context).items()}
        logits = torch.func.functional_call(self.model, buffers, (), arguments, tie_weights=False).logits
        selected: Tensor = ops.select_rows(logits, logit_rows)
        return selected


def model_to_export(config: Any) -> Any:
    return meta_model(config, PAGED, SORTED)


def export_step(model: Any, sources: Mapping[str, Parameter], format: CacheFormat) -> tuple[Skeleton, list[CacheShape]]:
    for name, source in sources.items():  # Each is a single number in memory.
        set_tensor(model, name, nn.Parameter(torch.zeros((), dtype=source.dtype).expand(source.shape), False))
    paging = Paging(format)
    skeleton = Skeleton.of(_export(_Step(model, ropes_of(model), paging)), sources.get, "model.")
    for mask in paging.used:
        mask.check()
    outermost = model.get_input_embeddings(), model.get_output_embeddings()
    names = (f"{name}.weight" for name, module in model.named_modules() if module in outermost)
    skeleton.ends |= {sources[name].name for name in names if name in sources}
    for node in [
        node for node in skeleton.graph.nodes if node.target in (*_CHECKS, aten._assert_tensor_metadata.default)
    ]:
        skeleton.graph.erase_node(node)
    caches = _expose_caches(skeleton)
    _check_rows(skeleton.graph, skeleton.inputs[0])
    return skeleton, caches


def _export(step: _Step) -> ExportedProgram:
    # Example sizes differ from each other and from 1, or export would take them to be equal or constant.
    examples = tuple(torch.zeros(shape, dtype=torch.int32) for shape in (5, 5, 5, (2, 3), 4, 1, 7))
    rows, table = {0: Dim("rows")}, {0: Dim("sequences"), 1: Dim("table_width")}
    dynamic = (rows, rows, rows, table, {0: Dim("logit_rows")}, None, {0: Dim("pages")})
    try:
        with step.paging().active():
            return export(step, examples, dynamic_shapes=dynamic)
    except QcompileError:
        raise
    except Exception as error:  # The model's code, and torch's tracing of it, raise errors of all kinds.
        raise unsupported(f"its code cannot be exported for any number of tokens ({first_line(error)})") from error


def _expose_caches(skeleton: Skeleton) -> list[CacheShape]:
    """Each layer's cache becomes an argument and a result."""
    graph, pages = skeleton.graph, skeleton.inputs[-1]
    graph.eliminate_dead_code()
    writes: list[Any] = graph.find_nodes(op="call_function", target=ops.cache_write)
    if not writes:
        raise unsupported("it has no attention layer that goes through transformers' attention interface")
    for at, write in enumerate(writes, 1):
        with graph.inserting_before(pages):
            cache = graph.placeholder(f"cache{at}")
        cache.meta = {"val": write.args[0].meta["val"], UPDATED_BY: at}
        write.update_arg(0, cache)
    output: Any = graph.output_node()
    output.args = ((*output.args[0], *writes),)
    graph.eliminate_dead_code()
    graph.erase_node(pages)
    return [CacheShape(*write.args[-3:]) for write in writes]


def _check_rows(graph: Graph, tokens: Any) -> None:
    """A row's place in a step says nothing. A short test could miss a use of it that matters only in long texts."""
    (rows,) = sizes(tokens) or ()
    for node in graph.nodes:
        if node.target not in _ALONG_ROWS or not (shape := sizes(node)):
            continue
        axis: Any = node.args[1] if node.target == aten.cumsum.default else -1
        if str(rows) in str(shape[axis]):
            raise unsupported(f"it relies on the order of its tokens outside attention, with {origin(node)}")
