"""Tells the user which layers miss the kernels on subgroups, or on cooperative matrices."""

from qcompile.compiler.backends.common.call_graph import CallGraph
from qcompile.compiler.backends.common.dispatch_groups import Heads, Output, Projection, find_attention
from qcompile.compiler.backends.gpu.common.platforms import Platform
from qcompile.compiler.backends.gpu.portable.attention import fills_words
from qcompile.compiler.backends.gpu.subgroups.attention import attends_on_subgroups
from qcompile.compiler.backends.gpu.subgroups.matvec import suits_subgroups
from qcompile.compiler.backends.gpu.subgroups.tiles import suits_matrices
from qcompile.compiler.ops.attention import PagedAttention
from qcompile.compiler.ops.matrices import PackedMatmul


def missed_subgroups(graph: CallGraph, platform: Platform) -> list[str]:
    """Return notes on the layers that miss the faster kernels. It needs the graph as it is before scheduling."""
    if not platform.has_subgroups:
        return []
    projections = [Projection(call.op.matrix) for call in graph.calls_of(PackedMatmul)]
    outputs = [Output(projections=(projection,)) for projection in projections]
    notes = []

    missed = sum(not suits_subgroups(platform, [output]) for output in outputs)
    if missed:
        need = "a group size that is a multiple of 32"
        notes.append(f"{missed} layers decode on the slower generic GPU kernel: those on subgroups need {need}")

    missed = sum(not attends_on_subgroups(platform, heads) for heads in _tuned_attention(graph))
    if missed:
        need = "a head of up to 256 channels whose cached keys are a multiple of 32 bytes"
        notes.append(f"{missed} attention layers use the slower generic GPU kernel: those on subgroups need {need}")

    if platform.matrix_size:
        missed = sum(not suits_matrices(platform, [output]) for output in outputs)
        if missed:
            notes.append(f"{missed} layers in fp32 or bf16 do not use cooperative matrices, which multiply in f16")
    return notes


def _tuned_attention(graph: CallGraph) -> list[Heads]:
    """Return the heads of each attention layer that gets a tuned kernel at all."""
    layers = [find_attention(graph, call) for call in graph.calls_of(PagedAttention)]
    return [layer.heads for layer in layers if layer and fills_words(layer.heads.stored)]
