"""Replaces calls to reference functions with GPU kernels.

The launches of a Llama block, with subgroups for one row; otherwise for few rows; for many; and with matrices::

    norm + q, k, v | rotary + cache write + attend | combine + o + residual | norm + gate, up | down + residual
    norm + q, k, v | rotary + cache write | attend | combine | o + residual | norm + gate, up | down + residual
    norm | q, k, v | rotary + cache write | attend | o + residual | norm | gate, up | down + residual
    norm + halves | q, k, v | rotary + cache write | attend | halves | o + residual
        | norm + halves | gate, up | halves | down + residual
"""

from collections.abc import Sequence
from dataclasses import dataclass

from qcompile.compiler.backends.common.call_graph import LOOKUP, CallGraph, IrValue, OpCall
from qcompile.compiler.backends.common.dispatch_groups import (
    Attention,
    Heads,
    Output,
    find_attention,
    find_chains,
    matmul_label,
    split_into_dispatches,
)
from qcompile.compiler.backends.gpu.common.experts import expert_tiles_kernel, sort_slots_kernel
from qcompile.compiler.backends.gpu.common.platforms import Platform
from qcompile.compiler.backends.gpu.matmul import matmul_kernel, matvec_kernel, merging_matvec_kernel
from qcompile.compiler.backends.gpu.portable.attention import attend_kernel, combine_kernel, fills_words, store_kernel
from qcompile.compiler.backends.gpu.portable.rows import embedding_kernel, rms_norm_kernel
from qcompile.compiler.backends.gpu.subgroups.attention import (
    attends_on_subgroups,
    store_and_attend_kernel,
    subgroup_attend_kernel,
    useful_splits,
)
from qcompile.compiler.backends.gpu.subgroups.matvec import suits_subgroups
from qcompile.compiler.backends.gpu.subgroups.tiles import (
    TileShape,
    matrix_tiles_kernel,
    suits_matrices,
    to_halves_kernel,
)

_ROWS_OF_AN_EXPERT = 4
"""Without matrices, a matvec takes that many at a time. A tile would be mostly empty unless the prompt is long."""


@dataclass(frozen=True)
class Variant:
    height: int
    """The rows that a matvec takes at a time, or 0 for the tiled matmul."""
    splits: int
    """The most workgroups that share one head's positions."""
    is_one_row: bool = False
    matrix_tiles: TileShape | None = None
    """If given, it replaces `height` for the weights that suit cooperative matrices."""


@dataclass(frozen=True)
class _Splits:
    """Attention's result before the combine kernel."""

    results: IrValue
    heads: Heads
    count: int


class GpuScheduler:
    def __init__(self, graph: CallGraph, platform: Platform, variant: Variant) -> None:
        self.graph, self.platform, self.variant = graph, platform, variant
        self.scheduled: set[OpCall] = set()
        self._experts = max((call.op.matrix.experts for call in graph.calls() if call.op.kind == "matmul"), default=0)
        self._tile_tables: dict[tuple[IrValue, int], IrValue] = {}
        self._splits: dict[IrValue, _Splits] = {}
        """By the combine kernel's result."""

    def run(self) -> None:
        handlers = {
            "embedding": self._embedding,
            "rms_norm": self._norm,
            "matmul": self._matmuls,
            "paged_attention": self._attention,
            "sort_slots": self._sort_slots,
        }
        for call in self.graph.calls():
            self.graph.location = call.operation.location
            if call.op.kind in handlers and call not in self.scheduled:
                handlers[call.op.kind](call)
        self.graph.remove_dead_calls()
        for combined in self._splits:
            if not list(combined.uses):
                combined.owner.erase()

    def _embedding(self, call: OpCall) -> None:
        arguments = (self.platform, call.op.operands[0].shape, call.op.matrix)
        call.result.replace_all_uses_with(*self.graph.launch(LOOKUP, embedding_kernel, arguments, call.operands))

    def _sort_slots(self, call: OpCall) -> None:
        choices = call.op.operands[0]
        if self._experts and choices.shape[0] is None:
            arguments = (self.platform, choices.size(1), self._experts)
            (lists,) = self.graph.launch("sort_slots", sort_slots_kernel, arguments, call.operands)
            call.result.replace_all_uses_with(lists)

    def _expert_tiles(self, matmul: OpCall, height: int) -> IrValue:
        """The table of tiles for a matmul with experts. A layer's matmuls share one."""
        row_experts = matmul.operands[2]
        if (row_experts, height) not in self._tile_tables:
            arguments = (self.platform, matmul.op.operands[2].shape, matmul.op.matrix.experts, height)
            (table,) = self.graph.launch("expert_tiles", expert_tiles_kernel, arguments, [row_experts])
            self._tile_tables[row_experts, height] = table
        return self._tile_tables[row_experts, height]

    def _norm(self, call: OpCall) -> None:
        if not all(user and user.op.kind == "matmul" for user in self.graph.users(call.result)):
            self._launch_norm(call)  # Otherwise `_matmuls` sees to it.

    def _launch_norm(self, call: OpCall) -> IrValue:
        rows = call.op.operands[0]
        arguments = (self.platform, rows.shape[:-1], rows.size(-1), call.op.number("epsilon"))
        (result,) = self.graph.launch("rms_norm", rms_norm_kernel, arguments, call.operands)
        call.result.replace_all_uses_with(result)
        return result

    def _matmuls(self, first: OpCall) -> None:
        """One launch for all the matmuls that read the same activations."""
        siblings = [user for user in self.graph.users(first.operands[0]) if user and user.op.kind == "matmul"]
        self.scheduled.update(siblings)
        for chains in split_into_dispatches(find_chains(self.graph, siblings)):
            outputs = tuple(chain.output for chain in chains)
            operands = [each for chain in chains for each in chain.operands]
            if self.variant.matrix_tiles and suits_matrices(self.platform, outputs):
                results = self._launch_on_matrices(first, outputs, operands, self.variant.matrix_tiles)
            elif self.variant.height or first.op.matrix.experts:
                results = self._launch_matvec(first, outputs, operands)
            else:
                results = self._launch_tiles(first, outputs, operands)
            for chain, result in zip(chains, results, strict=True):
                chain.last.result.replace_all_uses_with(result)

    def _rows_before_norm(self, matmul: OpCall) -> tuple[list[IrValue], float | None]:
        """The operands and the epsilon of a norm that is still to be done. Without one, the matmul's rows alone."""
        norm = self.graph.producer(matmul.operands[0], "rms_norm")
        return (norm.operands, norm.op.number("epsilon")) if norm else (matmul.operands[:1], None)

    def _launch_matvec(self, first: OpCall, outputs: Sequence[Output], operands: list[IrValue]) -> list[IrValue]:
        height = self.variant.height
        if first.op.matrix.experts:
            height = 1 if height else _ROWS_OF_AN_EXPERT
            operands = [first.operands[2] if height == 1 else self._expert_tiles(first, height), *operands]
        on_subgroups = suits_subgroups(self.platform, outputs)
        kind = f"subgroup_matvec{height}" if on_subgroups else f"matvec{height}"
        common = (self.platform, first.op.operands[0].shape[:-1], outputs)
        if on_subgroups and height == 1 and (splits := self._splits.get(first.operands[0])):
            label = matmul_label(f"combine_{kind}", outputs)
            arguments = (*common, splits.heads, splits.count)
            return self.graph.launch(label, merging_matvec_kernel, arguments, [splits.results, *operands])
        rows, epsilon = self._rows_before_norm(first)
        label = matmul_label(kind if epsilon is None else f"norm_{kind}", outputs)
        return self.graph.launch(label, matvec_kernel, (*common, height, epsilon), [*rows, *operands])

    def _launch_tiles(self, first: OpCall, outputs: Sequence[Output], operands: list[IrValue]) -> list[IrValue]:
        norm = self.graph.producer(first.operands[0], "rms_norm")
        rows = self._launch_norm(norm) if norm else first.operands[0]
        label = matmul_label("matmul", outputs)
        arguments = (self.platform, first.op.operands[0].shape[:-1], outputs)
        return self.graph.launch(label, matmul_kernel, arguments, [rows, *operands])

    def _launch_on_matrices(
        self, first: OpCall, outputs: Sequence[Output], operands: list[IrValue], shape: TileShape
    ) -> list[IrValue]:
        common = (self.platform, first.op.operands[0].shape[:-1])
        rows, epsilon = self._rows_before_norm(first)
        label = "to_halves" if epsilon is None else "norm_to_halves"
        inputs = self.graph.launch(label, to_halves_kernel, (*common, first.op.matrix.inputs, epsilon), rows)
        if first.op.matrix.experts:
            inputs.append(self._expert_tiles(first, shape.height))
        label = matmul_label(f"coopmat{shape.height}", outputs)
        return self.graph.launch(label, matrix_tiles_kernel, (*common, outputs, shape), [*inputs, *operands])

    def _attention(self, call: OpCall) -> None:
        attention = find_attention(self.graph, call)
        if attention is None or not fills_words(attention.heads.stored):
            return
        heads = attention.heads
        on_subgroups = attends_on_subgroups(self.platform, heads)
        splits = min(self.variant.splits, useful_splits(heads)) if on_subgroups else self.variant.splits
        result = self._launch_attention(call, attention, splits)
        if splits > 1:
            arguments = (self.platform, call.op.operands[0].shape[:-1], heads, splits)
            (combined,) = self.graph.launch("combine", combine_kernel, arguments, [result])
            if on_subgroups:
                self._splits[combined] = _Splits(result, heads, splits)
            result = combined
        call.result.replace_all_uses_with(result)

    def _launch_attention(self, call: OpCall, attention: Attention, splits: int) -> IrValue:
        """Write the cache and attend, in one launch if no row needs another's key."""
        common = (self.platform, call.op.operands[0].shape[:-1], attention.heads)
        store_arguments = (*common, call.op.number("scale"), attention.rotary)
        on_subgroups = attends_on_subgroups(self.platform, attention.heads)
        label = "attend" + "_subgroup" * on_subgroups + "_split" * (splits > 1)
        if on_subgroups and self.variant.is_one_row and attention.places == attention.operands[-3:]:
            label = f"{label}_{attention.store_label}"
            arguments = (*store_arguments, splits)
            cache, result = self.graph.launch(label, store_and_attend_kernel, arguments, attention.operands)
            attention.hand_on(cache)
            return result
        cache, queries = self.graph.launch(attention.store_label, store_kernel, store_arguments, attention.operands)
        attention.hand_on(cache)
        attend = subgroup_attend_kernel if on_subgroups else attend_kernel
        operands = [queries, cache, *attention.places]
        return self.graph.launch(label, attend, (*common, splits, attention.bias_type), operands)[0]
