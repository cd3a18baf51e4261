"""Finds the calls that can share a dispatch on any target: matmuls with what follows them, and attention."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from qcompile.compiler.backends.common.call_graph import CallGraph, OpCall
from qcompile.compiler.mlir.tensors import TensorType
from qcompile.compiler.weights.layout import PackedMatrix
from qcompile.compiler.weights.numbers import cache_element
from qcompile.runtime.artifact.paging import CacheShape

_MOST_BINDINGS = 16
"""The tensors that IREE's CUDA driver lets one dispatch take. Its CPU driver allows 32."""
_SHARED_BINDINGS = 3
"""The most that a matmul kernel's chains share: the rows, their scales or a norm's weight, and the experts."""


@dataclass(frozen=True)
class Projection:
    matrix: PackedMatrix
    has_bias: bool = False


@dataclass(frozen=True)
class Output:
    """One result: a projection with any activation, or `activation(first) * second` of two; then any residual."""

    projections: tuple[Projection, ...]
    activation: str | None = None
    has_residual: bool = False
    group_size: int = 0
    """On a CPU: quantize the result for the next matmul. The width must be a multiple of this."""

    @property
    def width(self) -> int:
        return self.projections[0].matrix.outputs


@dataclass
class Chain:
    """The calls that make one result of a matmul kernel."""

    output: Output
    matmuls: list[OpCall]
    last: OpCall
    biases: list[Any] = field(default_factory=list)
    residuals: list[Any] = field(default_factory=list)

    @property
    def operands(self) -> list[Any]:
        return [*(matmul.operands[1] for matmul in self.matmuls), *self.biases, *self.residuals]


def find_chains(graph: CallGraph, matmuls: Sequence[OpCall]) -> list[Chain]:
    """For matmuls that read the same activations."""
    chains = list(_gated(graph, [_biased(graph, matmul) for matmul in matmuls]))
    for chain in chains:
        if not chain.output.activation and (activation := graph.only_user(chain.last.result, "activation")):
            chain.output, chain.last = replace(chain.output, activation=activation.op.text("function")), activation
    if len(chains) == 1:  # With several results, the residual could depend on one of the others.
        _add_residual(graph, chains[0])
    return chains


def split_into_dispatches(chains: Sequence[Chain]) -> Iterator[list[Chain]]:
    """Group the chains that read the same activations into as few dispatches as can be."""
    group: list[Chain] = []
    for chain in chains:
        if group and not _can_share_dispatch([*group, chain]):
            yield group
            group = []
        group.append(chain)
    yield group


def _can_share_dispatch(chains: Sequence[Chain]) -> bool:
    """IREE must be able to bind all their tensors, and no bias may be computed later than a result is due."""
    bindings = _SHARED_BINDINGS + sum(len(chain.operands) + 1 for chain in chains)
    operands = [operand for chain in chains for operand in chain.operands]
    return bindings <= _MOST_BINDINGS and all(chain.last.comes_after(each) for chain in chains for each in operands)


def _biased(graph: CallGraph, matmul: OpCall) -> Chain:
    add = graph.only_user(matmul.result, "bias_add")
    output = Output((Projection(matmul.op.matrix, has_bias=add is not None),))
    return Chain(output, [matmul], add or matmul, add.operands[1:] if add else [])


def _gated(graph: CallGraph, chains: list[Chain]) -> Iterator[Chain]:
    by_result = {chain.last.result: chain for chain in chains}
    for chain in chains:
        gate = graph.only_user(chain.last.result, "gated_activation")
        if not gate or not all(
            side in by_result and graph.only_user(side, "gated_activation") for side in gate.operands
        ):
            yield chain
        elif chain.last.result == gate.operands[0]:
            up = by_result[gate.operands[1]]
            output = Output(chain.output.projections + up.output.projections, gate.op.text("function"))
            yield Chain(output, chain.matmuls + up.matmuls, gate, chain.biases + up.biases)


def _add_residual(graph: CallGraph, chain: Chain) -> None:
    add = graph.only_user(chain.last.result, "residual_add")
    if add and add.operands[0] == chain.last.result:
        chain.output = replace(chain.output, has_residual=True)
        chain.last, chain.residuals = add, add.operands[1:]


def matmul_label(kind: str, outputs: Sequence[Output]) -> str:
    """Such as matmul_int4_576x1536x1536_silu_quantize: the inputs, each matrix's outputs, and what follows."""
    matrices = [projection.matrix for output in outputs for projection in output.projections]
    words = [
        kind,
        *(["experts"] if matrices[0].experts else []),
        *dict.fromkeys(matrix.format.precision for matrix in matrices),
    ]
    words.append("x".join(map(str, [matrices[0].inputs, *(matrix.outputs for matrix in matrices)])))
    extras = (
        word
        for output in outputs
        for word in (output.activation, output.has_residual and "residual", output.group_size and "quantize")
    )
    return "_".join([*words, *dict.fromkeys(word for word in extras if isinstance(word, str))])


@dataclass(frozen=True)
class Heads:
    queries: int
    stored: CacheShape
    window: int = 0
    softcap: float = 0.0

    @property
    def kv(self) -> int:
        return self.stored.heads

    @property
    def size(self) -> int:
        return self.stored.head_size

    @property
    def cache(self) -> TensorType:
        return TensorType((None, self.kv, 2, self.stored.width), cache_element(self.stored))

    @property
    def shared(self) -> int:
        """Query heads per key head."""
        return self.queries // self.kv


@dataclass(frozen=True)
class Attention:
    """A call of paged attention, with the cache write and the rotary embedding that feed it."""

    heads: Heads
    write: OpCall
    rotary: int
    """How many of each head's channels are rotated."""
    operands: list[Any]
    """query, key, value, [cos, sin,] cache, and where the keys go: positions, sequences, page table"""
    places: list[Any]
    """What the queries see: positions, sequences, page table, [bias]"""
    bias_type: TensorType | None

    def hand_on(self, cache: Any) -> None:
        """A cache of a fixed size is attention's own, and nothing else reads it."""
        if cache.type == self.write.result.type:
            self.write.result.replace_all_uses_with(cache)

    @property
    def store_label(self) -> str:
        return "rotary_cache_write" if self.rotary else "cache_write"


def find_attention(graph: CallGraph, call: OpCall) -> Attention | None:
    (query, written, *places), op = call.operands, call.op
    write = graph.producer(written, "cache_write")
    if write is None:
        return None
    cache, key, value, *destination = write.operands
    heads = Heads(
        op.operands[0].size(-1) // op.cache.head_size, op.cache, int(op.number("window")), op.number("softcap")
    )
    angles, rotary = [], 0
    turned_query, turned_key = (graph.producer(each, "rotary") for each in (query, key))
    if turned_query and turned_key and turned_query.operands[1:] == turned_key.operands[1:]:
        (query, *angles), key, rotary = (
            turned_query.operands,
            turned_key.operands[0],
            turned_key.op.operands[1].size(-1),
        )
    operands = [query, key, value, *angles, cache, *destination]
    return Attention(heads, write, rotary, operands, places, op.operands[5] if places[3:] else None)
