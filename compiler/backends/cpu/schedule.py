"""Replaces calls to reference functions with tuned kernels, and decides which ops share a dispatch.

For a Llama block that gives nine dispatches::

    rms_norm + quantize | q, k, v | rotary + cache write | attend | combine + quantize | o + residual
    rms_norm + quantize | gate, up + activation + quantize | down + residual
"""

from dataclasses import replace
from typing import Any

from qcompile.compiler.backends.common.call_graph import CallGraph, OpCall
from qcompile.compiler.backends.common.dispatch_groups import (
    find_attention,
    find_chains,
    matmul_label,
    split_into_dispatches,
)
from qcompile.compiler.backends.cpu.activations import (
    layer_norm_kernel,
    quantize_kernel,
    rms_norm_kernel,
    round_to_fp8_kernel,
)
from qcompile.compiler.backends.cpu.attention import attend_kernel, combine_kernel, store_kernel
from qcompile.compiler.backends.cpu.isa import InstructionSet
from qcompile.compiler.backends.cpu.kernel import WORKERS_INITIALIZER
from qcompile.compiler.backends.cpu.matmul import is_tuned, matmul_kernel
from qcompile.compiler.backends.cpu.panels import activation_group_size, takes_integers
from qcompile.compiler.ops.calls import append_text


def use_tuned_kernels(graph: CallGraph, isa: InstructionSet) -> None:
    append_text(graph.module, [WORKERS_INITIALIZER])
    _Scheduler(graph, isa).run()
    graph.remove_dead_calls()


def _is_tuned_matmul(call: OpCall) -> bool:
    return call.op.kind == "matmul" and is_tuned(call.op.matrix.format)


def _input_group_size(matmuls: list[OpCall]) -> int:
    return activation_group_size(*(matmul.op.matrix.format for matmul in matmuls))


class _Scheduler:
    def __init__(self, graph: CallGraph, isa: InstructionSet) -> None:
        self.graph, self.isa = graph, isa
        self.scheduled: set[OpCall] = set()
        self.quantized: dict[tuple[Any, int], Any] = {}

    def run(self) -> None:
        for call in self.graph.calls():
            self.graph.location = call.operation.location
            if call.op.kind in ("rms_norm", "layer_norm"):
                self._norm(call)
            elif call.op.kind == "round_to_fp8":
                self._round_to_fp8(call)
            elif call.op.kind == "paged_attention":
                self._attention(call)
            elif _is_tuned_matmul(call) and call not in self.scheduled:
                self._matmuls(call)

    def _wanted_group_size(self, call: OpCall) -> int:
        """The group size in which all users want this call's result quantized, or 0 if any wants floats."""
        users = self.graph.users(call.result)
        matmuls = [user for user in users if user and _is_tuned_matmul(user)]
        return _input_group_size(matmuls) if matmuls and matmuls == users else 0

    def _provide(self, call: OpCall, result: Any, group_size: int) -> None:
        if group_size:
            self.quantized[call.result, group_size] = result
        else:
            call.result.replace_all_uses_with(result)

    def _norm(self, call: OpCall) -> None:
        rows, group_size = call.op.operands[0], self._wanted_group_size(call)
        arguments = (rows.shape[:-1], rows.size(-1), call.op.number("epsilon"), group_size)
        label = f"{call.op.kind}_quantize" if group_size else call.op.kind
        kernel = rms_norm_kernel if call.op.kind == "rms_norm" else layer_norm_kernel
        (result,) = self.graph.launch(label, kernel, arguments, call.operands)
        self._provide(call, result, group_size)

    def _round_to_fp8(self, call: OpCall) -> None:
        rows = call.op.operands[0]
        arguments = (rows.shape[:-1], rows.size(-1))
        (result,) = self.graph.launch("round_to_fp8", round_to_fp8_kernel, arguments, call.operands)
        self._provide(call, result, 0)

    def _attention(self, call: OpCall) -> None:
        attention = find_attention(self.graph, call)
        if attention is None:
            return
        leading, heads, places = call.op.operands[0].shape[:-1], attention.heads, attention.places
        arguments = (leading, heads, call.op.number("scale"), attention.rotary)
        cache, queries = self.graph.launch(attention.store_label, store_kernel, arguments, attention.operands)
        attention.hand_on(cache)
        (partials,) = self.graph.launch(
            "attend", attend_kernel, (self.isa, leading, heads, attention.bias_type), [queries, cache, *places]
        )
        group_size = self._wanted_group_size(call)
        label = "combine_quantize" if group_size else "combine"
        results = self.graph.launch(label, combine_kernel, (leading, heads, group_size), [partials, places[0]])
        self._provide(call, results[-1], group_size)

    def _matmuls(self, first: OpCall) -> None:
        """One dispatch for all the matmuls that read the same activations in the same form."""
        source, rows = first.operands[0], first.op.operands[0]
        as_integers = takes_integers(first.op.matrix.format)
        siblings = [
            user
            for user in self.graph.users(source)
            if user and _is_tuned_matmul(user) and takes_integers(user.op.matrix.format) == as_integers
        ]
        group_size = _input_group_size(siblings)
        self.scheduled.update(siblings)
        chains = find_chains(self.graph, siblings)
        for chain in chains:
            wanted = self._wanted_group_size(chain.last)
            if wanted and chain.output.width % wanted == 0:
                chain.output = replace(chain.output, group_size=wanted)

        if group_size and (source, group_size) in self.quantized:
            source = self.quantized[source, group_size]
        elif group_size:
            arguments = (rows.shape[:-1], rows.size(-1), group_size)
            (source,) = self.graph.launch("quantize", quantize_kernel, arguments, [source])
        for group in split_into_dispatches(chains):
            outputs = tuple(chain.output for chain in group)
            operands = [source, *first.operands[2:], *(operand for chain in group for operand in chain.operands)]
            label = matmul_label("matmul", outputs)
            results = self.graph.launch(label, matmul_kernel, (self.isa, rows.shape[:-1], outputs), operands)
            for chain, result in zip(group, results, strict=True):
                self._provide(chain.last, result, chain.output.group_size)
