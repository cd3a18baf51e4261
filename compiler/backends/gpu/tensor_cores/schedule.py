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
    expert_operands,
    find_attention,
    find_chains,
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
    if missed := sum(each.format.is_quantized and not suits_tensor_cores(each) for each in matrices):
        notes.append(f"{missed} layers miss the tensor cores, which need a group size that is a multiple of {CHUNK}")
    if missed := sum(cache_codec(each).element != F32 and not cache_suits_tensor_cores(each) for each in caches):
        notes.append(
            f"{missed} attention layers miss the tensor cores, which need a head of up to {LARGEST_HEAD} channels "
            "that is a multiple of 16, or of 32 in a quantized cache"
        )
    return notes


class TensorCoreScheduler(GpuScheduler):
    def __init__(self, graph: CallGraph, platform: Platform, portable: Variant, height: int) -> None:
        """A matmul takes `height` rows at a time. If that is 1, the step has only one."""
        super().__init__(graph, platform, portable)
        self._height = height
        self._packed: dict[tuple[IrValue, Type], _PackedRows] = {}
        self._counters: dict[int, IrValue] = {}
        """The counters that attention kernels hand on to each other, by their number in each row."""

    def _readers(self, rows: IrValue) -> list[MatmulCall]:
        return self.graph.users(rows, PackedMatmul)

    def _suit_tensor_cores(self, rows: IrValue) -> bool:
        return all(suits_tensor_cores(matmul.op.matrix) for matmul in self._readers(rows))

    def _go_only_to_tensor_cores(self, rows: IrValue) -> bool:
        return self.graph.has_only_users(rows, PackedMatmul) and self._suit_tensor_cores(rows)

    def _matmuls(self, first: MatmulCall) -> None:
        """Launch one kernel for all the matmuls that read the same activations in the same type."""
        source = first.op.rows
        element = operand_element(first.op.matrix)
        if not self._suit_tensor_cores(source):
            super()._matmuls(first)
            return
        siblings = [
            matmul
            for matmul in self._readers(source)
            if operand_element(matmul.op.matrix) == element and expert_operands(matmul) == expert_operands(first)
        ]
        self.scheduled.update(siblings)
        launch = self._matvec if self._height == 1 and first.op.matrix.inputs <= MOST_INPUTS else self._matmul
        for chains in split_into_dispatches(find_chains(self.graph, siblings)):
            outputs = tuple(chain.output for chain in chains)
            results = launch(first, outputs, [operand for chain in chains for operand in chain.operands])
            for chain, result in zip(chains, results, strict=True):
                chain.last.result.replace_all_uses_with(result)

    def _matvec(self, first: MatmulCall, outputs: Sequence[Output], operands: list[IrValue]) -> list[IrValue]:
        inputs, epsilon = self._rows_before_norm(first)
        label = matmul_label("mma1" if epsilon is None else "norm_mma1", outputs)
        arguments = (self.platform, first.types.rows.shape[:-1], outputs, epsilon, matvec_shape(outputs))
        return self.graph.launch(label, matvec_kernel, arguments, [*inputs, *expert_operands(first), *operands])

    def _matmul(self, first: MatmulCall, outputs: Sequence[Output], operands: list[IrValue]) -> list[IrValue]:
        tiling = choose_tiling(outputs, max(self._height, MMA_ROWS))
        packed = self._pack(first)
        inputs = [packed.rows] if packed.scales is None else [packed.rows, packed.scales]
        if first.op.matrix.experts:
            inputs.append(self._expert_tiles(first, tiling.height))
        label = matmul_label(f"mma{tiling.height}", outputs)
        arguments = (self.platform, first.types.rows.shape[:-1], outputs, packed.scales is not None, tiling)
        return self.graph.launch(label, matmul_kernel, arguments, inputs + operands)

    def _pack(self, matmul: MatmulCall) -> _PackedRows:
        source = matmul.op.rows
        type = matmul.types.rows
        element = operand_element(matmul.op.matrix)
        if (source, element) not in self._packed:
            inputs, epsilon = self._rows_before_norm(matmul)
            arguments = (self.platform, type.shape[:-1], type.size(-1), element, epsilon)
            label = "pack" if epsilon is None else "norm_pack"
            rows, scales = self.graph.launch(label, pack_kernel, arguments, inputs)
            self._packed[source, element] = _PackedRows(rows, scales)
        return self._packed[source, element]

    def _attention(self, call: AttentionCall) -> None:
        attention = find_attention(self.graph, call)
        if attention is None or not cache_suits_tensor_cores(attention.heads.stored):
            super()._attention(call)
            return
        is_packed = (
            self._height > 1
            and can_pack_result(attention.heads)
            and self._go_only_to_tensor_cores(call.result)
            and all(operand_element(matmul.op.matrix) == F16 for matmul in self._readers(call.result))
        )
        result = self._attend(attention, is_packed)
        if is_packed:
            self._packed[call.result, F16] = _PackedRows(result, scales=None)
        else:
            call.result.replace_all_uses_with(result)

    def _attend(self, attention: Attention, is_packed: bool) -> IrValue:
        """Write the cache and attend, in one launch if the step has one row."""
        common = (self.platform, attention.leading, attention.heads)
        takes_tiles = self._height >= PREFILL_HEIGHT
        is_fused = self._height == 1 and attention.is_causal
        if is_fused:
            operands = [*attention.store_operands, *attention.bias_operands]
            label = f"attend_mma_{attention.store_label}"
        else:
            arguments = (*common, attention.scale, attention.rotary)
            cache, queries = self.graph.launch(attention.store_label, store_kernel, arguments, attention.store_operands)
            attention.hand_on(cache)
            operands = [queries, cache, *attention.attend_operands]
            label = "attend_mma_tiles" if takes_tiles else "attend_mma"
            label += "_pack" if is_packed else ""
        if takes_tiles:
            return self.graph.launch(label, attend_tiles_kernel, (*common, attention.bias_type, is_packed), operands)[0]

        count = blocks_per_row(attention.heads)
        if count not in self._counters:
            sizes = (self.platform, (None,), count)
            self._counters[count] = self.graph.launch("counters", counters_kernel, sizes, [attention.op.positions])[0]
        rotation = Rotation(scale=attention.scale, channels=attention.rotary) if is_fused else None
        settings = (*common, rotation, attention.bias_type, is_packed)
        results = self.graph.launch(label, attend_rows_kernel, settings, [*operands, self._counters[count]])
        if is_fused:
            attention.hand_on(results.pop(0))
        self._counters[count], result, _ = results
        return result
