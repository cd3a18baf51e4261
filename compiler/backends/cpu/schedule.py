"""Replaces calls to reference functions with tuned kernels, and decides which ops share a dispatch.

For a Llama block that gives five dispatches, with each norm shared between two of them::

    q, k, v + rotary + cache write | attend + quantize | o + residual + quantize
    gate, up + activation + quantize | down + residual + quantize
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from qcompile.compiler.backends.common.call_graph import AnyCall, CallGraph, OpCall, as_call, widest_rows
from qcompile.compiler.backends.common.dispatch_groups import (
    Attention,
    AttentionCall,
    Chain,
    MatmulCall,
    chain_operands,
    expert_operands,
    find_attention,
    find_chains,
    leading_sizes,
    matmul_label,
    split_into_dispatches,
)
from qcompile.compiler.backends.cpu.activations import (
    FLOAT_CHUNK,
    ROW_KERNELS,
    gated_activation_kernel,
    quantize_kernel,
)
from qcompile.compiler.backends.cpu.amx import permission_initializer
from qcompile.compiler.backends.cpu.attention import attend_kernel
from qcompile.compiler.backends.cpu.cache import CacheStore, store_kernel
from qcompile.compiler.backends.cpu.endings import Ending, NextNorm
from qcompile.compiler.backends.cpu.experts import mix_slots_kernel, route_kernel, sort_slots_kernel
from qcompile.compiler.backends.cpu.head import LIMIT_FUNCTION, Head
from qcompile.compiler.backends.cpu.isa import InstructionSet
from qcompile.compiler.backends.cpu.kernel import WORKERS_INITIALIZER
from qcompile.compiler.backends.cpu.matmul import can_write_heads, is_tuned, matmul_kernel
from qcompile.compiler.backends.cpu.norms import layer_norm_kernel, norm_start_kernel, rms_norm_kernel
from qcompile.compiler.backends.cpu.recurrent import convolution_kernel, scan_kernel
from qcompile.compiler.backends.cpu.sampling import pick_functions
from qcompile.compiler.mlir.bindings import IrValue
from qcompile.compiler.mlir.tensors import TensorType
from qcompile.compiler.ops.attention import CacheWrite, PagedAttention
from qcompile.compiler.ops.calls import append_text, tensor_type
from qcompile.compiler.ops.experts import ChooseExperts, ExpertShares, MixSlots, SortSlots
from qcompile.compiler.ops.matrices import PackedMatmul
from qcompile.compiler.ops.recurrent import CausalConvolution, Scan
from qcompile.compiler.ops.rows import (
    GatedActivation,
    Hadamard,
    LayerNorm,
    ResidualAdd,
    RmsNorm,
    Rotary,
    SelectRows,
    Unshared,
)
from qcompile.compiler.weights.activation_groups import FLOATS, RowForm, takes_integers

NormCall = OpCall[RmsNorm[IrValue]]
_LABEL_ENDINGS: dict[type, str] = {CacheStore: "_cache_write", NextNorm: "_norm_start"}


def _taking_in(rotation: OpCall[Hadamard[IrValue]], form: RowForm) -> RowForm:
    """Return the form that also applies this rotation, or floats if its blocks do not lie within the groups."""
    block = rotation.op.block
    return replace(form, rotation=block) if form.group_size and form.group_size % block == 0 else FLOATS


@dataclass(frozen=True)
class _Activations:
    """The rows that a matmul kernel reads."""

    operands: list[IrValue]
    epsilon: float | None = None
    """That of an RMS norm which the matmul is to finish."""
    are_gathered: bool = False
    """Whether the last operand says which of the rows to take for each of the matmul's."""


def initializers(isa: InstructionSet) -> list[str]:
    """Return the IR that a module with kernels for `isa` needs once."""
    return [WORKERS_INITIALIZER, permission_initializer()] if isa.has_tiles else [WORKERS_INITIALIZER]


def use_tuned_kernels(graph: CallGraph, isa: InstructionSet) -> None:
    """Put a kernel for `isa` in the place of each call that has one. The others keep their reference bodies."""
    if graph.has_state:  # A language model at int8 is chosen for its accuracy, so its activations keep every bit.
        isa = replace(isa, bounded_dot=None)
    append_text(graph.module, initializers(isa))
    _CpuScheduler(graph, isa).run()
    graph.remove_dead_calls()
    if graph.has_state:
        logits, *_state = graph.function.type.results
        append_text(graph.module, pick_functions(vocabulary=tensor_type(logits).size(-1)))


class _CpuScheduler:
    """Goes through the calls in order. A kernel quantizes its result itself where only matmuls read it."""

    def __init__(self, graph: CallGraph, isa: InstructionSet) -> None:
        self.graph = graph
        self.isa = isa
        self.scheduled: set[AnyCall] = set()
        """The calls that have a launch already, which may be that of an earlier one."""
        self.quantized: dict[tuple[IrValue, RowForm], _Activations] = {}
        """The quantized form of a call's result, by that result and the form."""
        self.stored: dict[AttentionCall, list[IrValue]] = {}
        """The results of each attention's `CacheStore`, if a matmul has taken that in."""
        self._attention_form = FLOATS
        """The form in which the last attention was quantized."""

    def run(self) -> None:
        for call in self.graph.calls():
            self.graph.location = call.operation.location
            if call not in self.scheduled:
                self._schedule(call)

    def _schedule(self, call: AnyCall) -> None:
        if rms_norm := as_call(call, RmsNorm):
            self._rms_norm(rms_norm)
        elif layer_norm := as_call(call, LayerNorm):
            self._layer_norm(layer_norm)
        elif type(call.types) in ROW_KERNELS:
            self._row_kernel(call)
        elif attention := as_call(call, PagedAttention):
            self._attention(attention)
        elif matmul := as_call(call, PackedMatmul):
            self._matmuls(matmul)
        elif gated := as_call(call, GatedActivation):
            self._gated_activation(gated)
        elif choice := as_call(call, ChooseExperts):
            self._route(choice)
        elif self.graph.most_experts and (sort := as_call(call, SortSlots)):
            self._sort_slots(sort)
        elif mix := as_call(call, MixSlots):
            self._mix_slots(mix)
        elif as_call(call, CausalConvolution):
            self._recurrent(call, convolution_kernel, (call.types,))
        elif as_call(call, Scan):
            self._recurrent(call, scan_kernel, (self.isa, call.types))

    def _gated_activation(self, call: OpCall[GatedActivation[IrValue]]) -> None:
        """Launch a kernel that reads both sides where they lie, which is often in one matmul's result."""
        rows = call.types.gate
        form = self._readers_form(call)
        if not self.graph.has_state or rows.size(-1) % (form.group_size or FLOAT_CHUNK):
            return
        sources, sides = zip(*map(widest_rows, call.op.operands), strict=True)
        arguments = (rows.shape[:-1], rows.size(-1), sides, call.op.function, form)
        label = "gated_activation_quantize" if form.group_size else "gated_activation"
        (result,) = self.graph.launch(label, gated_activation_kernel, arguments, sources)
        self._provide(call, result, form)

    def _route(self, call: OpCall[ChooseExperts[IrValue]]) -> None:
        """Launch a kernel that chooses the experts, weighs them and sorts the slots."""
        shares = self.graph.users(call.result, ExpertShares)
        sorts = self.graph.users(call.result, SortSlots)
        if len(shares) != 1 or len(sorts) != 1 or shares[0].op.logits != call.op.logits:
            return
        arguments = (call.op.count, call.types.logits.size(1), shares[0].op.among)
        results = self.graph.launch("route", route_kernel, arguments, call.op.operands)
        for replaced, result in zip((call, *shares, *sorts), results, strict=True):
            replaced.result.replace_all_uses_with(result)
        self.scheduled.update(sorts)

    def _sort_slots(self, call: OpCall[SortSlots[IrValue]]) -> None:
        arguments = (call.types.choices.size(1), self.graph.most_experts)
        (result,) = self.graph.launch("sort_slots", sort_slots_kernel, arguments, call.op.operands)
        call.result.replace_all_uses_with(result)

    def _mix_slots(self, call: OpCall[MixSlots[IrValue]]) -> None:
        """Launch a kernel that sums the experts' results, with the residual and the start of a norm that follow."""
        last: AnyCall = call
        factor = None
        operands = call.op.operands
        add = self.graph.only_user(call.result, ResidualAdd)
        if add and add.op.rows == call.result:
            last = add
            factor = add.op.factor
            operands.append(add.op.residual)
        norm = self._fed_norm(last, call.types.rows.size(-1))
        ending = norm and NextNorm(self._wanted_form(norm))
        operands += [norm.op.weight] if norm else []
        results = self.graph.launch("mix_slots", mix_slots_kernel, (call.types, factor, ending), operands)
        if norm:
            self._provide_with_norm(last, norm, results)
        else:
            self._provide(last, results[0], FLOATS)

    def _recurrent(self, call: AnyCall, generate: Callable[..., str], arguments: tuple[object, ...]) -> None:
        call.replace_with_stateful(self.graph.launch(call.op.name, generate, arguments, call.op.operands))

    def _tuned_matmuls(self, rows: IrValue) -> list[MatmulCall]:
        """Return the matmuls that read `rows` and have a tuned kernel."""
        return [matmul for matmul in self.graph.users(rows, PackedMatmul) if is_tuned(matmul.op.matrix.format)]

    def _input_form(self, matmuls: list[MatmulCall]) -> RowForm:
        """Return the form in which these matmuls can share their rows. For none, that is floats."""
        return self.isa.input_form(*(matmul.op.matrix.format for matmul in matmuls)) if matmuls else FLOATS

    def _readers_form(self, call: AnyCall) -> RowForm:
        """Return the form in which all users want this call's result. It is floats unless they are all matmuls."""
        matmuls = self._tuned_matmuls(call.result)
        has_other_users = len(matmuls) < len(list(call.result.uses))
        return FLOATS if has_other_users else self._input_form(matmuls)

    def _wanted_form(self, call: AnyCall) -> RowForm:
        """Return the form in which all users want this call's result, looking through a `Hadamard`."""
        if rotation := self.graph.only_user(call.result, Hadamard):
            return _taking_in(rotation, self._readers_form(rotation))
        return self._readers_form(call)

    def _provide(self, call: AnyCall, result: IrValue, form: RowForm) -> None:
        """Make a kernel's result stand for a call's. If it is quantized, the matmuls pick it up later."""
        if form.group_size:
            self.quantized[call.result, form] = _Activations([result])
        else:
            call.result.replace_all_uses_with(result)

    def _rms_norm(self, call: NormCall) -> None:
        rows = call.types.rows
        sizes = (rows.shape[:-1], rows.size(-1))
        form = self._wanted_form(call)
        if form.group_size:
            started = self.graph.launch("norm_start", norm_start_kernel, (*sizes, form), call.op.operands)
            self.quantized[call.result, form] = _Activations(started, call.op.epsilon)
        else:
            (result,) = self.graph.launch("rms_norm", rms_norm_kernel, (*sizes, call.op.epsilon), call.op.operands)
            call.result.replace_all_uses_with(result)

    def _layer_norm(self, call: OpCall[LayerNorm[IrValue]]) -> None:
        """Launch a kernel that gives floats, quantized rows, or both, as where a residual follows the norm."""
        rows = call.types.rows
        form = self._input_form(self._tuned_matmuls(call.result))
        forms = tuple(dict.fromkeys([form, self._readers_form(call)]))
        arguments = (rows.shape[:-1], rows.size(-1), call.op.epsilon, forms)
        label = "layer_norm_quantize" if form.group_size else "layer_norm"
        first, *floats = self.graph.launch(label, layer_norm_kernel, arguments, call.op.operands)
        if floats:
            call.result.replace_all_uses_with(floats[0])
            self.quantized[floats[0], form] = _Activations([first])
        else:
            self._provide(call, first, form)

    def _row_kernel(self, call: AnyCall) -> None:
        """Launch an op's kernel from `ROW_KERNELS`."""
        op = call.op
        rows = call.types.first_operand
        arguments = (rows.shape[:-1], rows.size(-1), *op.settings.values())
        (result,) = self.graph.launch(op.name, ROW_KERNELS[type(op)], arguments, op.operands)
        call.result.replace_all_uses_with(result)

    def _store_of(self, attention: Attention) -> tuple[CacheStore, list[IrValue]]:
        """Return an attention's store, and its operands. A module's cache starts empty, so the kernel makes its own."""
        cache = attention.write.op.cache
        makes_cache = self.graph.producer(cache, Unshared) is not None
        operands = [operand for operand in attention.store_operands if not (makes_cache and operand == cache)]
        return CacheStore(attention.heads, attention.scale, attention.rotary, makes_cache), operands

    def _attention(self, call: AttentionCall) -> None:
        """Launch the kernel that attends, after one that writes the cache unless a matmul has done so."""
        attention = find_attention(self.graph, call)
        if attention is None:
            return
        heads = attention.heads
        stored = self.stored.get(call)
        if stored is None:
            store, operands = self._store_of(attention)
            stored = self.graph.launch(attention.store_label, store_kernel, (attention.leading, store), operands)
        cache, queries, finished_splits = stored
        attention.replace_cache(cache)

        # The last layer's rows are picked before they are quantized. One kernel less to compile is worth the waste.
        form = self._wanted_form(call)
        if not form.group_size:
            form = self._attention_form
        if form.group_size and heads.shared * heads.size % form.group_size:
            form = FLOATS
        self._attention_form = form
        arguments = (self.isa, attention.leading, heads, form, attention.bias_type)
        operands = [queries, finished_splits, cache, *attention.places, *attention.score_operands]
        label = "attend_quantize" if form.group_size else "attend"
        _, _, floats, *quantized = self.graph.launch(label, attend_kernel, arguments, operands)
        call.result.replace_all_uses_with(floats)
        if quantized:
            self.quantized[floats, form] = _Activations(quantized)

    def _matmuls(self, first: MatmulCall) -> None:
        """Launch one kernel for all the matmuls that read the same activations in the same form."""
        if not is_tuned(first.op.matrix.format):
            return
        as_integers = takes_integers(first.op.matrix.format)
        readers = self._tuned_matmuls(first.op.rows)
        siblings = [matmul for matmul in readers if takes_integers(matmul.op.matrix.format) == as_integers]
        self.scheduled.update(siblings)
        chains = find_chains(self.graph, siblings)
        self.scheduled.update(chain.gate for chain in chains if chain.gate)
        for chain in chains:
            wanted = self._wanted_form(chain.last)
            if wanted.group_size and chain.output.width % wanted.group_size == 0:
                chain.output = replace(chain.output, form=wanted)

        rows = self._activations(first, self._input_form(siblings))
        for group in split_into_dispatches(chains):
            if attention := self._fed_attention(group):
                self._launch_into_cache(rows, group, attention)
            elif len(group) == 1 and (norm := self._fed_norm(group[0].last, group[0].output.width)):
                results = self._launch(rows, group, NextNorm(self._wanted_form(norm)), [norm.op.weight])
                self._provide_with_norm(group[0].last, norm, results)
            elif self._is_head(group):
                append_text(self.graph.module, [LIMIT_FUNCTION])
                (logits,) = self._launch(rows, group, Head())
                group[0].last.result.replace_all_uses_with(logits)
            else:
                for chain, result in zip(group, self._launch(rows, group), strict=True):
                    self._provide(chain.last, result, chain.output.form)

    def _launch(
        self, rows: _Activations, chains: list[Chain], ending: Ending = None, ending_operands: Sequence[IrValue] = ()
    ) -> list[IrValue]:
        """Launch a matmul kernel, and return its results."""
        first = chains[0].matmuls[0]
        outputs = tuple(chain.output for chain in chains)
        operands = [*rows.operands, *expert_operands(first), *chain_operands(chains), *ending_operands]
        arguments = (self.isa, leading_sizes(first), outputs, rows.epsilon, ending, rows.are_gathered)
        label = matmul_label("matmul", outputs) + _LABEL_ENDINGS.get(type(ending), "")
        return self.graph.launch(label, matmul_kernel, arguments, operands)

    def _is_head(self, chains: list[Chain]) -> bool:
        """Whether a single chain gives a language model's logits, and nothing else reads them."""
        users = [use.owner.operation.name for use in chains[0].last.result.uses]
        return len(chains) == 1 and users == ["func.return"] and self.graph.has_state

    def _fed_attention(self, chains: list[Chain]) -> AttentionCall | None:
        """Return the attention whose queries, keys and values are just these chains' results, if it alone uses them."""
        results = [chain.last.result for chain in chains]
        if any(len(list(result.uses)) != 1 for result in results):
            return None
        writes = (self.graph.only_user(result, CacheWrite) for result in results)
        readers = list({call for write in writes if write for call in self.graph.users(write.result, PagedAttention)})
        attention = find_attention(self.graph, readers[0]) if len(readers) == 1 else None
        if attention is None or not can_write_heads(attention.heads.size):
            return None
        vectors = attention.store_operands[:3]
        if len(results) != len(vectors) or set(results) != set(vectors):
            return None
        rotations = (self.graph.only_user(result, Rotary) for result in results)
        is_shared = any(len(list(rotation.result.uses)) != 1 for rotation in rotations if rotation)
        return None if is_shared else readers[0]

    def _launch_into_cache(self, rows: _Activations, chains: list[Chain], call: AttentionCall) -> None:
        attention = find_attention(self.graph, call)
        assert attention
        by_result = {chain.last.result: chain for chain in chains}
        store, operands = self._store_of(attention)
        in_order = [by_result[vector] for vector in operands[:3]]
        self.stored[call] = self._launch(rows, in_order, store, operands[3:])

    def _fed_norm(self, last: AnyCall, width: int) -> NormCall | None:
        """Return an RMS norm that a kernel can start, if its only result is that of `last`."""
        for norm in self.graph.users(last.result, RmsNorm):
            group_size = self._wanted_form(norm).group_size
            has_whole_groups = group_size and width % group_size == 0
            if has_whole_groups and norm.op.rows == last.result and last.comes_after(norm.op.weight):
                return norm
        return None

    def _provide_with_norm(self, last: AnyCall, norm: NormCall, results: Sequence[IrValue]) -> None:
        """Make the results of a kernel that ends in `NextNorm` stand for a call's, and for the norm's."""
        *started, floats = results
        last.result.replace_all_uses_with(floats)
        self.quantized[norm.result, self._wanted_form(norm)] = _Activations(started, norm.op.epsilon)
        self.scheduled.add(norm)

    def _activations(self, matmul: MatmulCall, form: RowForm) -> _Activations:
        """Return a matmul's rows in that form."""
        selection = self.graph.producer(matmul.op.rows, SelectRows)
        if selection and matmul.op.matrix.experts:  # Each row goes to several experts, and is quantized once.
            source = self._quantized(selection.op.rows, selection.types.rows, form)
            return _Activations([source, selection.op.chosen], are_gathered=True)
        rows = matmul.op.rows
        rotation = self.graph.producer(rows, Hadamard)
        if rotation and (fused := _taking_in(rotation, form)).group_size:
            rows = rotation.op.rows
            form = fused
        known = self.quantized.get((rows, form))
        return known or _Activations([self._quantized(rows, matmul.types.rows, form)])

    def _quantized(self, rows: IrValue, type: TensorType, form: RowForm) -> IrValue:
        if not form.group_size:
            return rows
        (result,) = self.graph.launch("quantize", quantize_kernel, (type.shape[:-1], type.size(-1), form), [rows])
        return result
