"""Replaces calls to reference functions with tensor-core kernels. What does not suit them gets the portable ones.

A Llama block is five launches for one row, and nine for more::

    norm + q, k, v | rotary + cache write + attend | o + residual | norm + gate, up | down + residual
    norm + pack | q, k, v | rotary + cache write | attend + pack | o + residual
        | norm + pack | gate, up | pack | down + residual
"""

from collections.abc import Sequence
from dataclasses import dataclass

from qcompile.compiler.backends.common.call_graph import CallGraph
from qcompile.compiler.backends.common.dispatch_groups import (
    Attention,
    AttentionCall,
    MatmulCall,
    Output,
    chain_operands,
    expert_operands,
    find_attention,
    find_chains,
    launch_store,
    leading_sizes,
    matmul_label,
    split_into_dispatches,
)
from qcompile.compiler.backends.gpu.common.platforms import Platform
from qcompile.compiler.backends.gpu.schedule import GpuScheduler, Variant
from qcompile.compiler.backends.gpu.tensor_cores.activations import CHUNK, pack_kernel
from qcompile.compiler.backends.gpu.tensor_cores.attention import (
    Rotation,
    attend_rows_kernel,
    attend_tiles_kernel,
    blocks_per_row,
    can_pack_result,
    counters_kernel,
)
from qcompile.compiler.backends.gpu.tensor_cores.cache import LARGEST_HEAD, cache_suits_tensor_cores, store_kernel
from qcompile.compiler.backends.gpu.tensor_cores.matmul import matmul_kernel
from qcompile.compiler.backends.gpu.tensor_cores.matvec import MOST_INPUTS, matvec_kernel, matvec_shape
from qcompile.compiler.backends.gpu.tensor_cores.tiling import MMA_ROWS, PREFILL_HEIGHT, choose_tiling
from qcompile.compiler.backends.gpu.tensor_cores.weights import operand_element, suits_tensor_cores
from qcompile.compiler.mlir.bindings import IrValue
from qcompile.compiler.mlir.builder import F16, F32, Type
from qcompile.compiler.ops.attention import PagedAttention
from qcompile.compiler.ops.matrices import PackedMatmul
from qcompile.compiler.weights.codecs import cache_codec


@dataclass(frozen=True)
class _PackedRows:
    """Activations in the order and the type in which the tensor cores take them."""

    rows: IrValue
    scales: IrValue | None


def missed_tensor_cores(graph: CallGraph) -> list[str]:
    """Return notes on the layers whose sizes keep them off the tensor cores. fp32 stays off by the user's choice."""
    matrices = [call.op.matrix for call in graph.calls_of(PackedMatmul)]
    caches = [call.op.cache_shape for call in graph.calls_of(PagedAttention)]
    notes = []

    missed = sum(matrix.format.is_quantized and not suits_tensor_cores(matrix) for matrix in matrices)
    if missed:
        notes.append(f"{missed} layers miss the tensor cores, which need a group size that is a multiple of {CHUNK}")

    missed = sum(cache_codec(cache).element != F32 and not cache_suits_tensor_cores(cache) for cache in caches)
    if missed:
        notes.append(
            f"{missed} attention layers miss the tensor cores, which need a head of up to {LARGEST_HEAD} channels "
            "that is a multiple of 16, or of 32 in a quantized cache"
        )
    return notes


class TensorCoreScheduler(GpuScheduler):
    """Schedules one variant of a step, in which a matmul takes `height` rows at a time.

    If `height` is 1, the step has exactly one row. `portable` is the variant for what does not suit the tensor cores.
    """

    def __init__(self, graph: CallGraph, platform: Platform, portable: Variant, height: int) -> None:
        super().__init__(graph, platform, portable)
        self._height = height
        self._packed: dict[tuple[IrValue, Type], _PackedRows] = {}
        """The packed form of some rows, by those rows and the type of its elements."""
        self._counters: dict[int, IrValue] = {}
        """The counters that each attention kernel passes to the next, by how many of them a row has."""

    def _readers(self, rows: IrValue) -> list[MatmulCall]:
        return self.graph.users(rows, PackedMatmul)

    def _readers_suit_tensor_cores(self, rows: IrValue) -> bool:
        return all(suits_tensor_cores(matmul.op.matrix) for matmul in self._readers(rows))

    def _is_only_read_as_f16(self, rows: IrValue) -> bool:
        """Return whether all users of `rows` are matmuls that multiply on the tensor cores in f16."""
        if not self.graph.has_only_users(rows, PackedMatmul) or not self._readers_suit_tensor_cores(rows):
            return False
        return all(operand_element(matmul.op.matrix) == F16 for matmul in self._readers(rows))

    def _matmuls(self, first: MatmulCall) -> None:
        """Launch one kernel for all the matmuls that read the same activations in the same type."""
        source = first.op.rows
        element = operand_element(first.op.matrix)
        if not self._readers_suit_tensor_cores(source):
            super()._matmuls(first)
            return
        siblings = [
            matmul
            for matmul in self._readers(source)
            if operand_element(matmul.op.matrix) == element and expert_operands(matmul) == expert_operands(first)
        ]
        self.scheduled.update(siblings)
        suits_matvec = self._height == 1 and first.op.matrix.inputs <= MOST_INPUTS
        launch = self._matvec if suits_matvec else self._matmul
        for chains in split_into_dispatches(find_chains(self.graph, siblings)):
            outputs = tuple(chain.output for chain in chains)
            results = launch(first, outputs, chain_operands(chains))
            for chain, result in zip(chains, results, strict=True):
                chain.last.result.replace_all_uses_with(result)

    def _matvec(self, first: MatmulCall, outputs: Sequence[Output], operands: list[IrValue]) -> list[IrValue]:
        """Launch the kernel for one row, which takes in the norm before it."""
        inputs, epsilon = self._rows_before_norm(first)
        label = matmul_label("mma1" if epsilon is None else "norm_mma1", outputs)
        arguments = (self.platform, leading_sizes(first), outputs, epsilon, matvec_shape(outputs))
        return self.graph.launch(label, matvec_kernel, arguments, [*inputs, *expert_operands(first), *operands])

    def _matmul(self, first: MatmulCall, outputs: Sequence[Output], operands: list[IrValue]) -> list[IrValue]:
        """Launch the tiled matmul, on packed rows."""
        tiling = choose_tiling(outputs, max(self._height, MMA_ROWS))
        packed = self._pack(first)
        has_scales = packed.scales is not None
        inputs = [packed.rows, packed.scales] if has_scales else [packed.rows]
        if first.op.matrix.experts:
            inputs.append(self._expert_tiles(first, tiling.height))
        label = matmul_label(f"mma{tiling.height}", outputs)
        arguments = (self.platform, leading_sizes(first), outputs, has_scales, tiling)
        return self.graph.launch(label, matmul_kernel, arguments, inputs + operands)

    def _pack(self, matmul: MatmulCall) -> _PackedRows:
        """Return a matmul's packed rows. If no kernel has packed them yet, launch one, which takes in any norm."""
        source = matmul.op.rows
        element = operand_element(matmul.op.matrix)
        if (source, element) not in self._packed:
            inputs, epsilon = self._rows_before_norm(matmul)
            arguments = (self.platform, leading_sizes(matmul), matmul.types.rows.size(-1), element, epsilon)
            label = "pack" if epsilon is None else "norm_pack"
            rows, scales = self.graph.launch(label, pack_kernel, arguments, inputs)
            self._packed[source, element] = _PackedRows(rows=rows, scales=scales)
        return self._packed[source, element]

    def _attention(self, call: AttentionCall) -> None:
        """Launch attention. For several rows, it packs its result itself if the matmuls after it can take that."""
        attention = find_attention(self.graph, call)
        if attention is None or not cache_suits_tensor_cores(attention.heads.stored):
            super()._attention(call)
            return
        is_packed = self._height > 1 and can_pack_result(attention.heads) and self._is_only_read_as_f16(call.result)
        if self._height == 1 and attention.is_causal_alone:
            result = self._store_and_attend(attention)
        elif self._height >= PREFILL_HEIGHT:
            result = self._attend_tiles(attention, is_packed=is_packed)
        else:
            result = self._attend_rows(attention, is_packed=is_packed)
        if is_packed:
            self._packed[call.result, F16] = _PackedRows(rows=result, scales=None)
        else:
            call.result.replace_all_uses_with(result)

    def _store_and_attend(self, attention: Attention) -> IrValue:
        """Write the cache and attend in one launch, for a step of one row."""
        label = f"attend_mma_{attention.store_label}"
        rotation = Rotation(scale=attention.scale, channels=attention.rotary)
        operands = [*attention.store_operands, *attention.score_operands]
        cache, result = self._launch_rows_kernel(label, attention, operands, rotation=rotation, is_packed=False)
        attention.replace_cache(cache)
        return result

    def _attend_rows(self, attention: Attention, *, is_packed: bool) -> IrValue:
        """Write the cache, and then attend from each row on its own."""
        operands = self._store(attention)
        label = "attend_mma_pack" if is_packed else "attend_mma"
        (result,) = self._launch_rows_kernel(label, attention, operands, rotation=None, is_packed=is_packed)
        return result

    def _attend_tiles(self, attention: Attention, *, is_packed: bool) -> IrValue:
        """Write the cache, and then attend from tiles of rows, for a prefill."""
        operands = self._store(attention)
        label = "attend_mma_tiles_pack" if is_packed else "attend_mma_tiles"
        arguments = (self.platform, attention.leading, attention.heads, attention.bias_type, is_packed)
        (result,) = self.graph.launch(label, attend_tiles_kernel, arguments, operands)
        return result

    def _store(self, attention: Attention) -> list[IrValue]:
        """Write the cache, and return the operands of the kernel that attends."""
        arguments = (self.platform, attention.leading, attention.heads, attention.scale, attention.rotary)
        return launch_store(self.graph, attention, store_kernel, arguments)

    def _launch_rows_kernel(
        self, label: str, attention: Attention, operands: list[IrValue], *, rotation: Rotation | None, is_packed: bool
    ) -> list[IrValue]:
        """Launch `attend_rows_kernel` with its counters. Return the cache, if it writes that, and its result."""
        count = blocks_per_row(attention.heads)
        if count not in self._counters:
            any_rows = (None,)
            counters_arguments = (self.platform, any_rows, count)
            (counters,) = self.graph.launch("counters", counters_kernel, counters_arguments, [attention.op.positions])
            self._counters[count] = counters

        arguments = (self.platform, attention.leading, attention.heads, rotation, attention.bias_type, is_packed)
        results = self.graph.launch(label, attend_rows_kernel, arguments, [*operands, self._counters[count]])
        *caches, counters, result, _scratch = results
        self._counters[count] = counters
        return [*caches, result]
