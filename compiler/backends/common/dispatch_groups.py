"""Finds the calls that can share a dispatch on any target: matmuls with what follows them, and attention."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from iree.compiler import ir

from qcompile.compiler.backends.common.call_graph import AnyCall, CallGraph, OpCall
from qcompile.compiler.mlir.bindings import IrValue
from qcompile.compiler.mlir.tensors import Shape, TensorType
from qcompile.compiler.ops.attention import CacheWrite, PagedAttention
from qcompile.compiler.ops.matrices import PackedMatmul
from qcompile.compiler.ops.rows import Activation, BiasAdd, GatedActivation, ResidualAdd, Rotary
from qcompile.compiler.weights.activation_groups import FLOATS, RowForm
from qcompile.compiler.weights.codecs import cache_codec
from qcompile.compiler.weights.layout import PackedMatrix
from qcompile.runtime.artifact.paging import CacheShape

_MOST_BINDINGS = 16
"""The most tensors that IREE's CUDA driver lets one dispatch take. Its CPU driver allows 32."""
_SHARED_BINDINGS = 3
"""The most tensors that a matmul kernel's chains share: rows, their scales or a norm's weight, and experts."""

MatmulCall = OpCall[PackedMatmul[IrValue]]
AttentionCall = OpCall[PagedAttention[IrValue]]


@dataclass(frozen=True)
class Projection:
    """One matrix of a matmul kernel."""

    matrix: PackedMatrix
    has_bias: bool = False


@dataclass(frozen=True)
class Output:
    """One result of a matmul kernel.

    It is `activation(projection)` for one projection, and `activation(first) * second` for two.
    The activation of a single projection is optional. Last, it is multiplied by `factor`, and any residual is added.
    """

    projections: tuple[Projection, ...]
    activation: str | None = None
    has_residual: bool = False
    factor: float = 1.0
    form: RowForm = FLOATS
    """The form in which a CPU quantizes the result for the next matmul. Its groups must divide the width."""

    @property
    def width(self) -> int:
        return self.projections[0].matrix.outputs


@dataclass
class Chain:
    """The calls that make one result of a matmul kernel."""

    output: Output
    matmuls: list[MatmulCall]
    last: AnyCall
    """The call whose result the kernel's result stands for."""
    biases: list[IrValue] = field(default_factory=list)
    residuals: list[IrValue] = field(default_factory=list)
    gate: AnyCall | None = None
    """The gated activation that joins two matmuls."""

    @property
    def operands(self) -> list[IrValue]:
        """The kernel's operands for this result: the weights, the biases, and any residual."""
        weights = [matmul.op.weights for matmul in self.matmuls]
        return [*weights, *self.biases, *self.residuals]


def chain_operands(chains: Sequence[Chain]) -> list[IrValue]:
    """Return the operands of all the chains of a dispatch, in the kernel's order."""
    return [operand for chain in chains for operand in chain.operands]


def leading_sizes(matmul: MatmulCall) -> Shape:
    """Return the shape of a matmul's rows, without their last axis."""
    rows: TensorType = matmul.types.rows
    return rows.shape[:-1]


def expert_operands(matmul: MatmulCall) -> list[IrValue]:
    """Return the list of each row's expert as a kernel's operand, or no operand for a dense matmul."""
    experts = matmul.op.experts
    return [] if experts is None else [experts]


def find_chains(graph: CallGraph, matmuls: Sequence[MatmulCall]) -> list[Chain]:
    """Extend matmuls that read the same activations with the biases, activations and residual that follow them."""
    projections = [_with_bias(graph, matmul) for matmul in matmuls]
    chains = list(_join_gates(graph, projections))
    for chain in chains:
        _add_activation(graph, chain)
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
    """Return whether IREE can bind all their tensors, and every operand is defined before any result is due."""
    operands = chain_operands(chains)
    results = len(chains)
    if _SHARED_BINDINGS + len(operands) + results > _MOST_BINDINGS:
        return False
    return all(chain.last.comes_after(operand) for chain in chains for operand in operands)


def _with_bias(graph: CallGraph, matmul: MatmulCall) -> Chain:
    """Start a chain with a matmul, and with its bias if nothing else uses its result."""
    add = graph.only_user(matmul.result, BiasAdd)
    projection = Projection(matmul.op.matrix, has_bias=add is not None)
    output = Output(projections=(projection,))
    if add is None:
        return Chain(output=output, matmuls=[matmul], last=matmul)
    return Chain(output=output, matmuls=[matmul], last=add, biases=[add.op.bias])


def _join_gates(graph: CallGraph, chains: list[Chain]) -> Iterator[Chain]:
    """Join each pair of chains that only feed one gated activation, and yield the others as they are."""
    by_result = {chain.last.result: chain for chain in chains}

    def only_feeds_gate(side: IrValue) -> bool:
        return side in by_result and graph.only_user(side, GatedActivation) is not None

    for chain in chains:
        gated = graph.only_user(chain.last.result, GatedActivation)
        if gated is None or not (only_feeds_gate(gated.op.gate) and only_feeds_gate(gated.op.up)):
            yield chain
        elif chain.last.result == gated.op.gate:  # The pair is yielded once, in the place of its gate.
            up = by_result[gated.op.up]
            output = Output(chain.output.projections + up.output.projections, activation=gated.op.function)
            matmuls = chain.matmuls + up.matmuls
            yield Chain(output=output, matmuls=matmuls, last=gated, biases=chain.biases + up.biases, gate=gated)


def _add_activation(graph: CallGraph, chain: Chain) -> None:
    activation = graph.only_user(chain.last.result, Activation)
    if activation and not chain.output.activation:
        chain.output = replace(chain.output, activation=activation.op.function)
        chain.last = activation


def _add_residual(graph: CallGraph, chain: Chain) -> None:
    add = graph.only_user(chain.last.result, ResidualAdd)
    if add and add.op.rows == chain.last.result:
        chain.output = replace(chain.output, has_residual=True, factor=add.op.factor)
        chain.last = add
        chain.residuals = [add.op.residual]


def matmul_label(kind: str, outputs: Sequence[Output]) -> str:
    """Return a kernel's label, such as matmul_int4_576x1536x1536_silu_quantize.

    The sizes are the inputs and then each matrix's outputs. The last words say what follows the products.
    """
    matrices = [projection.matrix for output in outputs for projection in output.projections]
    words = [kind, "experts"] if matrices[0].experts else [kind]
    words += dict.fromkeys(matrix.format.precision for matrix in matrices)
    sizes = [matrices[0].inputs, *(matrix.outputs for matrix in matrices)]
    words.append("x".join(map(str, sizes)))
    endings = []
    for output in outputs:
        if output.activation:
            endings.append(output.activation)
        if output.has_residual:
            endings.append("residual")
        if output.form.group_size:
            endings.append("quantize")
    return "_".join([*words, *dict.fromkeys(endings)])


@dataclass(frozen=True)
class Heads:
    """The sizes and settings that an attention kernel is generated for."""

    queries: int
    """The number of query heads."""
    stored: CacheShape
    """The shape and format of the KV cache."""
    window: int = 0
    """The size of the sliding window, or 0 for none."""
    softcap: float = 0.0
    """The soft cap of the scores, or 0 for none."""
    has_sinks: bool = False
    """Whether the kernel takes a sink for each query head, as the operand after any bias."""

    @property
    def sinks(self) -> TensorType | None:
        """The type of the sinks, if there are any."""
        return TensorType((self.queries,)) if self.has_sinks else None

    @property
    def kv(self) -> int:
        """The number of KV heads."""
        return self.stored.heads

    @property
    def size(self) -> int:
        """The number of channels in a head."""
        return self.stored.head_size

    @property
    def cache(self) -> TensorType:
        """The type of the KV cache: `[pages, KV heads, keys or values, items]`."""
        return TensorType((None, self.kv, 2, self.stored.width), cache_codec(self.stored).element)

    @property
    def shared(self) -> int:
        """The number of query heads that share a KV head."""
        return self.queries // self.kv


@dataclass(frozen=True)
class Attention:
    """A call of paged attention, with the cache write and the rotary embedding that feed it."""

    heads: Heads
    leading: Shape
    """The shape of the queries, without their last axis."""
    scale: float
    rotary: int
    """The number of each head's channels that are rotated, or 0 without a rotary embedding."""
    bias_type: TensorType | None
    op: PagedAttention[IrValue]
    write: OpCall[CacheWrite[IrValue]]
    store_operands: list[IrValue]
    """A store kernel's operands: query, key, value, [cos, sin,] cache, positions, sequences and page table."""

    @property
    def score_operands(self) -> list[IrValue]:
        """Any bias, and any sinks."""
        return [operand for operand in (self.op.bias, self.op.sinks) if operand is not None]

    @property
    def places(self) -> list[IrValue]:
        """Positions, sequences and the page table."""
        return _places(self.op)

    @property
    def is_causal_alone(self) -> bool:
        """Whether a row that is alone in its step attends up to the position where its own key is stored.

        In a language model it always does, since rows that see later ones come with those.
        """
        is_state = isinstance(self.write.op.cache.owner, ir.Block)
        own_positions, *others = _places(self.write.op)
        return self.places[1:] == others and (is_state or self.op.positions == own_positions)

    @property
    def store_label(self) -> str:
        return "rotary_cache_write" if self.rotary else "cache_write"

    def replace_cache(self, cache: IrValue) -> None:
        """Have the users of the cache write take the cache that a kernel wrote instead.

        If the types differ, the cache has a fixed size. It is then this attention's own, and has no other users.
        """
        if cache.type == self.write.result.type:
            self.write.result.replace_all_uses_with(cache)


def _places(op: CacheWrite[IrValue] | PagedAttention[IrValue]) -> list[IrValue]:
    """Return the operands that locate each row in the cache."""
    return [op.positions, op.sequences, op.page_table]


def launch_store(
    graph: CallGraph, attention: Attention, generate: Callable[..., str], arguments: tuple[object, ...]
) -> list[IrValue]:
    """Launch the kernel that writes the cache, and return the operands of the kernel that then attends.

    Those are the queries, the cache, positions, sequences, the page table, and any bias and sinks.
    """
    cache, queries = graph.launch(attention.store_label, generate, arguments, attention.store_operands)
    attention.replace_cache(cache)
    return [queries, cache, *attention.places, *attention.score_operands]


def find_attention(graph: CallGraph, call: AttentionCall) -> Attention | None:
    """Gather what feeds a call of paged attention. Return None if its cache does not come from a cache write."""
    op = call.op
    write = graph.producer(op.cache, CacheWrite)
    if write is None:
        return None
    query = graph.producer(op.query, Rotary)
    key = graph.producer(write.op.key, Rotary)
    # The store kernel does the rotations itself, if both have the same angles.
    if query and key and query.op.cos == key.op.cos and query.op.sin == key.op.sin:
        vectors = [query.op.rows, key.op.rows, write.op.value, query.op.cos, query.op.sin]
        rotary = key.types.cos.size(-1)
    else:
        vectors = [op.query, write.op.key, write.op.value]
        rotary = 0
    query_heads = call.types.query.size(-1) // op.head_size
    return Attention(
        heads=Heads(
            queries=query_heads,
            stored=op.cache_shape,
            window=op.window,
            softcap=op.softcap,
            has_sinks=op.sinks is not None,
        ),
        leading=call.types.query.shape[:-1],
        scale=op.scale,
        rotary=rotary,
        bias_type=call.types.bias,
        op=op,
        write=write,
        store_operands=[*vectors, write.op.cache, *_places(write.op)],
    )
