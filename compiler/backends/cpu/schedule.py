"""Replaces calls to reference functions with tuned kernels, and decides which ops share a dispatch.

For a Llama block that gives nine dispatches::

    rms_norm + quantize | q, k, v | rotary + cache write | attend | combine + quantize | o + residual
    rms_norm + quantize | gate, up + activation + quantize | down + residual
"""

from dataclasses import replace

from qcompile.compiler.backends.common.call_graph import AnyCall, CallGraph, as_call
from qcompile.compiler.backends.common.dispatch_groups import (
    AttentionCall,
    MatmulCall,
    chain_operands,
    expert_operands,
    find_attention,
    find_chains,
    launch_store,
    leading_sizes,
    matmul_label,
    split_into_dispatches,
)
from qcompile.compiler.backends.cpu.activations import (
    ROW_KERNELS,
    layer_norm_kernel,
    quantize_kernel,
    rms_norm_kernel,
)
from qcompile.compiler.backends.cpu.amx import permission_initializer
from qcompile.compiler.backends.cpu.attention import attend_kernel, combine_kernel
from qcompile.compiler.backends.cpu.cache import store_kernel
from qcompile.compiler.backends.cpu.isa import InstructionSet
from qcompile.compiler.backends.cpu.kernel import WORKERS_INITIALIZER
from qcompile.compiler.backends.cpu.matmul import is_tuned, matmul_kernel
from qcompile.compiler.backends.cpu.panels import activation_group_size, takes_integers
from qcompile.compiler.mlir.bindings import IrValue
from qcompile.compiler.mlir.tensors import TensorType
from qcompile.compiler.ops.attention import PagedAttention
from qcompile.compiler.ops.calls import append_text
from qcompile.compiler.ops.matrices import PackedMatmul
from qcompile.compiler.ops.rows import LayerNorm, RmsNorm


def initializers(isa: InstructionSet) -> list[str]:
    """Return the IR that a module with kernels for `isa` needs once."""
    return [WORKERS_INITIALIZER, permission_initializer()] if isa.has_tiles else [WORKERS_INITIALIZER]


def use_tuned_kernels(graph: CallGraph, isa: InstructionSet) -> None:
    """Put a kernel for `isa` in the place of each call that has one. The others keep their reference bodies."""
    append_text(graph.module, initializers(isa))
    _CpuScheduler(graph, isa).run()
    graph.remove_dead_calls()


def _input_group_size(matmuls: list[MatmulCall]) -> int:
    """Return the group size in which these matmuls can share quantized rows, or 0 if they need floats."""
    formats = [matmul.op.matrix.format for matmul in matmuls]
    return activation_group_size(*formats)


class _CpuScheduler:
    """Goes through the calls in order. A kernel quantizes its result itself where only matmuls read it."""

    def __init__(self, graph: CallGraph, isa: InstructionSet) -> None:
        self.graph = graph
        self.isa = isa
        self.scheduled: set[AnyCall] = set()
        """The matmuls that have a launch already, which may be that of an earlier one."""
        self.quantized: dict[tuple[IrValue, int], IrValue] = {}
        """The quantized form of a call's result, by that result and the group size."""

    def run(self) -> None:
        for call in self.graph.calls():
            self.graph.location = call.operation.location
            if call not in self.scheduled:
                self._schedule(call)

    def _schedule(self, call: AnyCall) -> None:
        if isinstance(call.types, RmsNorm | LayerNorm):
            self._norm(call, call.types)
        elif type(call.types) in ROW_KERNELS:
            self._row_kernel(call)
        elif attention := as_call(call, PagedAttention):
            self._attention(attention)
        elif matmul := as_call(call, PackedMatmul):
            self._matmuls(matmul)

    def _tuned_matmuls(self, rows: IrValue) -> list[MatmulCall]:
        """Return the matmuls that read `rows` and have a tuned kernel."""
        return [matmul for matmul in self.graph.users(rows, PackedMatmul) if is_tuned(matmul.op.matrix.format)]

    def _wanted_group_size(self, call: AnyCall) -> int:
        """Return the group size in which all users want this call's result quantized, or 0 if any wants floats."""
        matmuls = self._tuned_matmuls(call.result)
        has_other_users = len(matmuls) < len(list(call.result.uses))
        if not matmuls or has_other_users:
            return 0
        return _input_group_size(matmuls)

    def _provide(self, call: AnyCall, result: IrValue, group_size: int) -> None:
        """Make a kernel's result stand for a call's. If it is quantized, the matmuls pick it up later."""
        if group_size:
            self.quantized[call.result, group_size] = result
        else:
            call.result.replace_all_uses_with(result)

    def _norm(self, call: AnyCall, norm: RmsNorm[TensorType] | LayerNorm[TensorType]) -> None:
        group_size = self._wanted_group_size(call)
        arguments = (norm.rows.shape[:-1], norm.rows.size(-1), norm.epsilon, group_size)
        label = f"{norm.name}_quantize" if group_size else norm.name
        kernel = rms_norm_kernel if isinstance(norm, RmsNorm) else layer_norm_kernel
        (result,) = self.graph.launch(label, kernel, arguments, call.op.operands)
        self._provide(call, result, group_size)

    def _row_kernel(self, call: AnyCall) -> None:
        """Launch an op's kernel from `ROW_KERNELS`."""
        op = call.op
        rows = call.types.first_operand
        arguments = (rows.shape[:-1], rows.size(-1), *op.settings.values())
        (result,) = self.graph.launch(op.name, ROW_KERNELS[type(op)], arguments, op.operands)
        call.result.replace_all_uses_with(result)

    def _attention(self, call: AttentionCall) -> None:
        """Launch three kernels: one writes the cache, one attends to each split, and one combines the splits."""
        attention = find_attention(self.graph, call)
        if attention is None:
            return
        leading = attention.leading
        heads = attention.heads

        store_arguments = (leading, heads, attention.scale, attention.rotary)
        operands = launch_store(self.graph, attention, store_kernel, store_arguments)

        attend_arguments = (self.isa, leading, heads, attention.bias_type)
        (partials,) = self.graph.launch("attend", attend_kernel, attend_arguments, operands)

        group_size = self._wanted_group_size(call)
        label = "combine_quantize" if group_size else "combine"
        combine_arguments = (leading, heads, group_size)
        *_, combined = self.graph.launch(label, combine_kernel, combine_arguments, [partials, attention.op.positions])
        self._provide(call, combined, group_size)

    def _matmuls(self, first: MatmulCall) -> None:
        """Launch one kernel for all the matmuls that read the same activations in the same form."""
        if not is_tuned(first.op.matrix.format):
            return
        as_integers = takes_integers(first.op.matrix.format)
        readers = self._tuned_matmuls(first.op.rows)
        siblings = [matmul for matmul in readers if takes_integers(matmul.op.matrix.format) == as_integers]
        self.scheduled.update(siblings)
        chains = find_chains(self.graph, siblings)
        for chain in chains:
            wanted = self._wanted_group_size(chain.last)
            if wanted and chain.output.width % wanted == 0:
                chain.output = replace(chain.output, group_size=wanted)

        rows = self._activations(first, _input_group_size(siblings))
        for group in split_into_dispatches(chains):
            outputs = tuple(chain.output for chain in group)
            operands = [rows, *expert_operands(first), *chain_operands(group)]
            arguments = (self.isa, leading_sizes(first), outputs)
            results = self.graph.launch(matmul_label("matmul", outputs), matmul_kernel, arguments, operands)
            for chain, result in zip(group, results, strict=True):
                self._provide(chain.last, result, chain.output.group_size)

    def _activations(self, matmul: MatmulCall, group_size: int) -> IrValue:
        """Return a matmul's rows, quantized in groups of that size unless it is 0."""
        rows = matmul.op.rows
        if not group_size:
            return rows
        if (rows, group_size) in self.quantized:
            return self.quantized[rows, group_size]
        arguments = (leading_sizes(matmul), matmul.types.rows.size(-1), group_size)
        (quantized,) = self.graph.launch("quantize", quantize_kernel, arguments, [rows])
        return quantized
