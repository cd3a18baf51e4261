"""Replaces calls to reference functions with GPU kernels.

A Llama block has these launches. For one row, with subgroups::

    norm + q, k, v | rotary + cache write + attend | combine + o + residual | norm + gate, up | down + residual

Otherwise, for few rows::

    norm + q, k, v | rotary + cache write | attend | combine | o + residual | norm + gate, up | down + residual

For many rows::

    norm | q, k, v | rotary + cache write | attend | o + residual | norm | gate, up | down + residual

With cooperative matrices, where "halves" converts the rows to f16::

    norm + halves | q, k, v | rotary + cache write | attend | halves | o + residual
        | norm + halves | gate, up | halves | down + residual
"""

from collections.abc import Sequence
from dataclasses import dataclass

from qcompile.compiler.backends.common.call_graph import LOOKUP, AnyCall, CallGraph, OpCall, as_call
from qcompile.compiler.backends.common.dispatch_groups import (
    Attention,
    AttentionCall,
    Heads,
    MatmulCall,
    Output,
    chain_operands,
    find_attention,
    find_chains,
    launch_store,
    leading_sizes,
    matmul_label,
    split_into_dispatches,
)
from qcompile.compiler.backends.gpu.common.experts import expert_tiles_kernel, sort_slots_kernel
from qcompile.compiler.backends.gpu.common.platforms import Platform
from qcompile.compiler.backends.gpu.matmul import matmul_kernel, matvec_kernel, merging_matvec_kernel
from qcompile.compiler.backends.gpu.portable.attention import attend_kernel, combine_kernel, fills_words, store_kernel
from qcompile.compiler.backends.gpu.portable.recurrent import convolution_kernel, scan_kernel
from qcompile.compiler.backends.gpu.portable.rows import embedding_kernel, hadamard_kernel, rms_norm_kernel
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
from qcompile.compiler.mlir.bindings import IrValue
from qcompile.compiler.ops.attention import PagedAttention
from qcompile.compiler.ops.experts import SortSlots
from qcompile.compiler.ops.matrices import PackedEmbedding, PackedMatmul
from qcompile.compiler.ops.recurrent import RecurrentOp, Scan
from qcompile.compiler.ops.rows import Hadamard, RmsNorm

_ROWS_OF_AN_EXPERT = 4
"""The rows that an expert's matvec takes at a time where a dense layer has the tiled matmul.

An expert's tile would be mostly empty unless the prompt is long.
"""


@dataclass(frozen=True)
class Variant:
    """How the step is scheduled for one range of row counts."""

    height: int
    """The rows that a matvec takes at a time, or 0 for the tiled matmul."""
    splits: int
    """The most workgroups that share one head's positions."""
    is_one_row: bool = False
    """Whether the step has exactly one row, so that one kernel can both write the cache and attend."""
    matrix_tiles: TileShape | None = None
    """The tiles that replace `height` for the weights that suit cooperative matrices."""


@dataclass(frozen=True)
class _Splits:
    """Attention's result before the combine kernel."""

    results: IrValue
    heads: Heads
    count: int


class GpuScheduler:
    """Schedules one variant of a step on the portable kernels, and on those for subgroups where they suit."""

    def __init__(self, graph: CallGraph, platform: Platform, variant: Variant) -> None:
        self.graph = graph
        self.platform = platform
        self.variant = variant
        self.scheduled: set[AnyCall] = set()
        """The matmuls that have a launch already, which may be that of an earlier one."""
        self._tile_tables: dict[tuple[IrValue, int], IrValue] = {}
        """The tables of experts' tiles, by the list of each row's expert and the tiles' height."""
        self._splits: dict[IrValue, _Splits] = {}
        """What each result of a combine kernel was made from."""

    def run(self) -> None:
        """Put a kernel in the place of each call that has one."""
        for call in self.graph.calls():
            self.graph.location = call.operation.location
            if call not in self.scheduled:
                self._schedule(call)
        self.graph.remove_dead_calls()
        for combined in self._splits:  # A matvec may have combined the splits itself.
            if not list(combined.uses):
                combined.owner.erase()

    def _schedule(self, call: AnyCall) -> None:
        """Launch a kernel for a call. An op that has none keeps its reference body."""
        if embedding := as_call(call, PackedEmbedding):
            self._embedding(embedding)
        elif norm := as_call(call, RmsNorm):
            self._norm(norm)
        elif rotation := as_call(call, Hadamard):
            self._hadamard(rotation)
        elif matmul := as_call(call, PackedMatmul):
            self._matmuls(matmul)
        elif attention := as_call(call, PagedAttention):
            self._attention(attention)
        elif sort := as_call(call, SortSlots):
            self._sort_slots(sort)
        elif as_call(call, RecurrentOp):
            generate = scan_kernel if as_call(call, Scan) else convolution_kernel
            arguments = (self.platform, call.types)
            call.replace_with_stateful(self.graph.launch(call.op.name, generate, arguments, call.op.operands))

    def _embedding(self, call: OpCall[PackedEmbedding[IrValue]]) -> None:
        arguments = (self.platform, call.types.tokens.shape, call.op.matrix)
        (rows,) = self.graph.launch(LOOKUP, embedding_kernel, arguments, call.op.operands)
        call.result.replace_all_uses_with(rows)

    def _sort_slots(self, call: OpCall[SortSlots[IrValue]]) -> None:
        choices = call.types.choices
        has_dynamic_rows = choices.shape[0] is None
        if self.graph.most_experts and has_dynamic_rows:
            arguments = (self.platform, choices.size(1), self.graph.most_experts)
            (lists,) = self.graph.launch("sort_slots", sort_slots_kernel, arguments, call.op.operands)
            call.result.replace_all_uses_with(lists)

    def _expert_tiles(self, matmul: MatmulCall, height: int) -> IrValue:
        """Return the table of tiles for a matmul with experts. A layer's matmuls share one."""
        row_experts = matmul.op.experts
        assert matmul.types.experts is not None
        if (row_experts, height) not in self._tile_tables:
            arguments = (self.platform, matmul.types.experts.shape, matmul.op.matrix.experts, height)
            (table,) = self.graph.launch("expert_tiles", expert_tiles_kernel, arguments, [row_experts])
            self._tile_tables[row_experts, height] = table
        return self._tile_tables[row_experts, height]

    def _norm(self, call: OpCall[RmsNorm[IrValue]]) -> None:
        """Launch a norm, unless only matmuls or a rotation read it: those then fuse it or launch it."""
        if not self.graph.has_only_users(call.result, PackedMatmul) and not self.graph.only_user(call.result, Hadamard):
            self._launch_norm(call)

    def _hadamard(self, call: OpCall[Hadamard[IrValue]]) -> None:
        """Launch a rotation, which takes in the norm before it."""
        rows = call.types.rows
        inputs, epsilon = self._rows_before_norm(call)
        arguments = (self.platform, rows.shape[:-1], rows.size(-1), call.op.block, epsilon)
        label = "hadamard" if epsilon is None else "norm_hadamard"
        (result,) = self.graph.launch(label, hadamard_kernel, arguments, inputs)
        call.result.replace_all_uses_with(result)

    def _launch_norm(self, call: OpCall[RmsNorm[IrValue]]) -> IrValue:
        rows = call.types.rows
        arguments = (self.platform, rows.shape[:-1], rows.size(-1), call.op.epsilon)
        (result,) = self.graph.launch("rms_norm", rms_norm_kernel, arguments, call.op.operands)
        call.result.replace_all_uses_with(result)
        return result

    def _matmuls(self, first: MatmulCall) -> None:
        """Launch one kernel for all the matmuls that read the same activations."""
        siblings = self.graph.users(first.op.rows, PackedMatmul)
        self.scheduled.update(siblings)
        for chains in split_into_dispatches(find_chains(self.graph, siblings)):
            outputs = tuple(chain.output for chain in chains)
            operands = chain_operands(chains)
            if self.variant.matrix_tiles and suits_matrices(self.platform, outputs):
                results = self._launch_on_matrices(first, outputs, operands, self.variant.matrix_tiles)
            elif self.variant.height or first.op.matrix.experts:
                results = self._launch_matvec(first, outputs, operands)
            else:
                results = self._launch_tiles(first, outputs, operands)
            for chain, result in zip(chains, results, strict=True):
                chain.last.result.replace_all_uses_with(result)

    def _rows_before_norm(self, call: MatmulCall | OpCall[Hadamard[IrValue]]) -> tuple[list[IrValue], float | None]:
        """Return the operands and the epsilon of a norm that is still to be done, or else the call's rows alone."""
        norm = self.graph.producer(call.op.rows, RmsNorm)
        if norm is None:
            return [call.op.rows], None
        return norm.op.operands, norm.op.epsilon

    def _launch_matvec(self, first: MatmulCall, outputs: Sequence[Output], operands: list[IrValue]) -> list[IrValue]:
        """Launch the kernel for few rows. It takes in the norm before it, or the combining of attention's splits."""
        height = self.variant.height
        if first.op.matrix.experts and height:
            height = 1  # Each row has an expert of its own.
            operands = [first.op.experts, *operands]
        elif first.op.matrix.experts:
            height = _ROWS_OF_AN_EXPERT
            operands = [self._expert_tiles(first, height), *operands]
        on_subgroups = suits_subgroups(self.platform, outputs)
        kind = f"subgroup_matvec{height}" if on_subgroups else f"matvec{height}"
        leading = leading_sizes(first)

        splits = self._splits.get(first.op.rows)
        if on_subgroups and height == 1 and splits:
            label = matmul_label(f"combine_{kind}", outputs)
            merging_arguments = (self.platform, leading, outputs, splits.heads, splits.count)
            return self.graph.launch(label, merging_matvec_kernel, merging_arguments, [splits.results, *operands])

        inputs, epsilon = self._rows_before_norm(first)
        label = matmul_label(kind if epsilon is None else f"norm_{kind}", outputs)
        arguments = (self.platform, leading, outputs, height, epsilon)
        return self.graph.launch(label, matvec_kernel, arguments, [*inputs, *operands])

    def _launch_tiles(self, first: MatmulCall, outputs: Sequence[Output], operands: list[IrValue]) -> list[IrValue]:
        """Launch the tiled matmul for many rows, after any norm in a launch of its own."""
        norm = self.graph.producer(first.op.rows, RmsNorm)
        rows = self._launch_norm(norm) if norm else first.op.rows
        label = matmul_label("matmul", outputs)
        arguments = (self.platform, leading_sizes(first), outputs)
        return self.graph.launch(label, matmul_kernel, arguments, [rows, *operands])

    def _launch_on_matrices(
        self, first: MatmulCall, outputs: Sequence[Output], operands: list[IrValue], shape: TileShape
    ) -> list[IrValue]:
        """Launch a kernel that applies any norm and converts to f16, and then the matmul on cooperative matrices."""
        leading = leading_sizes(first)
        inputs, epsilon = self._rows_before_norm(first)
        label = "to_halves" if epsilon is None else "norm_to_halves"
        halves_arguments = (self.platform, leading, first.op.matrix.inputs, epsilon)
        converted = self.graph.launch(label, to_halves_kernel, halves_arguments, inputs)

        if first.op.matrix.experts:
            operands = [self._expert_tiles(first, shape.height), *operands]
        label = matmul_label(f"coopmat{shape.height}", outputs)
        arguments = (self.platform, leading, outputs, shape)
        return self.graph.launch(label, matrix_tiles_kernel, arguments, [*converted, *operands])

    def _attention(self, call: AttentionCall) -> None:
        """Launch attention, and a kernel that combines its splits if it has several."""
        attention = find_attention(self.graph, call)
        if attention is None or not fills_words(attention.heads.stored):
            return
        heads = attention.heads
        on_subgroups = attends_on_subgroups(self.platform, heads)
        splits = self.variant.splits
        if on_subgroups:
            splits = min(splits, useful_splits(heads))
        result = self._launch_attention(attention, splits, on_subgroups=on_subgroups)
        if splits > 1:
            arguments = (self.platform, attention.leading, heads, splits)
            (combined,) = self.graph.launch("combine", combine_kernel, arguments, [result])
            if on_subgroups:
                self._splits[combined] = _Splits(results=result, heads=heads, count=splits)
            result = combined
        call.result.replace_all_uses_with(result)

    def _launch_attention(self, attention: Attention, splits: int, *, on_subgroups: bool) -> IrValue:
        """Write the cache and attend, in one launch if no row needs another's key."""
        leading = attention.leading
        heads = attention.heads
        label = "attend_subgroup" if on_subgroups else "attend"
        if splits > 1:
            label += "_split"

        if on_subgroups and self.variant.is_one_row and attention.is_causal_alone and attention.bias_type is None:
            label = f"{label}_{attention.store_label}"
            fused_arguments = (self.platform, leading, heads, attention.scale, attention.rotary, splits)
            operands = [*attention.store_operands, *attention.score_operands]
            cache, result = self.graph.launch(label, store_and_attend_kernel, fused_arguments, operands)
            attention.replace_cache(cache)
            return result

        store_arguments = (self.platform, leading, heads, attention.scale, attention.rotary)
        operands = launch_store(self.graph, attention, store_kernel, store_arguments)
        kernel = subgroup_attend_kernel if on_subgroups else attend_kernel
        arguments = (self.platform, leading, heads, splits, attention.bias_type)
        (result,) = self.graph.launch(label, kernel, arguments, operands)
        return result
