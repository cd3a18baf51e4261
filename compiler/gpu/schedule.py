"""Replaces calls to reference functions with GPU kernels.

A Llama block is seven launches for few rows, and eight for many::

    norm + q, k, v | rotary + cache write | attend | combine | o + residual | norm + gate, up | down + residual
    norm | q, k, v | rotary + cache write | attend | o + residual | norm | gate, up | down + residual
"""

from dataclasses import dataclass

from qcompile.compiler.fused import find_attention, find_chains, matmul_label
from qcompile.compiler.gpu.attention import attend_kernel, combine_kernel, fills_words, store_kernel
from qcompile.compiler.gpu.experts import expert_tiles_kernel, sort_slots_kernel
from qcompile.compiler.gpu.matmul import matmul_kernel, matvec_kernel, uses_tensor_cores
from qcompile.compiler.gpu.platforms import Platform
from qcompile.compiler.gpu.rows import embedding_kernel, rms_norm_kernel
from qcompile.compiler.mlir.call_graph import LOOKUP, Call, CallGraph, IrValue


@dataclass(frozen=True)
class Variant:
    height: int
    """The rows that a matvec takes at a time, or 0 for the tiled matmul."""
    splits: int


class Scheduler:
    def __init__(self, graph: CallGraph, platform: Platform, variant: Variant) -> None:
        self.graph, self.platform, self.variant = graph, platform, variant
        self.scheduled: set[Call] = set()
        self._experts = max((call.op.matrix.experts for call in graph.calls() if call.op.kind == "matmul"), default=0)
        self._tile_tables: dict[tuple[IrValue, int], IrValue] = {}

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

    def _embedding(self, call: Call) -> None:
        arguments = (self.platform, call.op.operands[0].shape, call.op.matrix)
        call.result.replace_all_uses_with(*self.graph.launch(LOOKUP, embedding_kernel, arguments, call.operands))

    def _sort_slots(self, call: Call) -> None:
        choices = call.op.operands[0]
        if self._experts and choices.shape[0] is None:
            arguments = (self.platform, choices.size(1), self._experts)
            (lists,) = self.graph.launch("sort_slots", sort_slots_kernel, arguments, call.operands)
            call.result.replace_all_uses_with(lists)

    def _expert_tiles(self, matmul: Call, height: int) -> IrValue:
        """The table of tiles for a matmul with experts. A layer's matmuls share one."""
        row_experts = matmul.operands[2]
        if (row_experts, height) not in self._tile_tables:
            arguments = (self.platform, matmul.op.operands[2].shape, matmul.op.matrix.experts, height)
            (table,) = self.graph.launch("expert_tiles", expert_tiles_kernel, arguments, [row_experts])
            self._tile_tables[row_experts, height] = table
        return self._tile_tables[row_experts, height]

    def _norm(self, call: Call) -> None:
        if self.variant.height and all(user and user.op.kind == "matmul" for user in self.graph.users(call.result)):
            return  # The matvec does it.
        rows = call.op.operands[0]
        arguments = (self.platform, rows.shape[:-1], rows.size(-1), call.op.number("epsilon"))
        call.result.replace_all_uses_with(*self.graph.launch("rms_norm", rms_norm_kernel, arguments, call.operands))

    def _matmuls(self, first: Call) -> None:
        """One launch for all the matmuls that read the same activations."""
        source, experts = first.operands[0], first.operands[2:]
        height = 1 if experts else self.variant.height
        siblings = [user for user in self.graph.users(source) if user and user.op.kind == "matmul"]
        self.scheduled.update(siblings)
        chains, norm = find_chains(self.graph, siblings), self.graph.producer(source, "rms_norm")
        outputs = tuple(chain.output for chain in chains)
        arguments = (self.platform, first.op.operands[0].shape[:-1], outputs)
        operands = [
            *(norm.operands if norm else [source]),
            *experts,
            *(each for chain in chains for each in chain.operands),
        ]
        if height:
            label = matmul_label(f"{'norm_' if norm else ''}matvec{height}", outputs)
            epsilon = norm.op.number("epsilon") if norm else None
            results = self.graph.launch(label, matvec_kernel, (*arguments, height, epsilon), operands)
        else:
            label = matmul_label("mma" if uses_tensor_cores(self.platform, outputs) else "matmul", outputs)
            results = self.graph.launch(label, matmul_kernel, arguments, operands)
        for chain, result in zip(chains, results, strict=True):
            chain.last.result.replace_all_uses_with(result)

    def _attention(self, call: Call) -> None:
        attention, splits = find_attention(self.graph, call), self.variant.splits
        if attention is None or not fills_words(attention.heads.stored):
            return
        common, places = (self.platform, call.op.operands[0].shape[:-1], attention.heads), attention.places
        arguments = (*common, call.op.number("scale"), attention.rotary)
        cache, queries = self.graph.launch(attention.store_label, store_kernel, arguments, attention.operands)
        attention.hand_on(cache)
        label = "attend_split" if splits > 1 else "attend"
        results = self.graph.launch(
            label, attend_kernel, (*common, splits, attention.bias_type), [queries, cache, *places]
        )
        if splits > 1:
            results = self.graph.launch("combine", combine_kernel, (*common, splits), results)
        call.result.replace_all_uses_with(*results)
