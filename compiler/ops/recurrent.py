"""The ops that carry a state from each token of a sequence to the next: a short convolution, and the scans.

Their rows are `[1, rows, width]`. `state` is `[slots, size]`, and a target's kernels choose the order within a slot.
`slots` says for each row where its run starts and which slot to write: see `runtime/artifact/step.py`.

An operand with a `_start` setting may be wider than the op needs. The op reads its columns from there on, so that the
parts of one matmul's result need no copies.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from qcompile.compiler.mlir.builder import I32, INDEX, Value
from qcompile.compiler.mlir.functions import activate, plain_exp
from qcompile.compiler.mlir.tensors import Tensor, filled, generic, loop_index, scatter, tabulate, tensor_loop
from qcompile.compiler.ops.op import Op, T
from qcompile.compiler.ops.rows import Activation
from qcompile.runtime.artifact.step import END_ROW, FIRST_ROW, SOURCE_SLOT, TARGET_SLOT

if TYPE_CHECKING:
    import torch

LENGTH_EPSILON = 1e-6
"""What is added to a query's or a key's squared length before it is normalized."""


class RecurrentOp(Op[T]):
    """An op whose results are rows of `width` columns, and then its state with the target slots written."""

    state: T
    slots: T

    updated_operand = "state"
    result_count = 2
    sliced_operands: ClassVar[tuple[str, ...]]
    """The operands that have a `_start` setting."""

    @property
    def width(self) -> int:
        raise NotImplementedError

    @property
    def state_size(self) -> int:
        """The number of floats in a slot."""
        raise NotImplementedError

    def result_shape(self: RecurrentOp[torch.Tensor]) -> Sequence[int]:
        return 1, self.slots.shape[0], self.width

    def compute(self: RecurrentOp[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        """Compute each run from a state of zeros, which is all that the check needs. The state stays as it is."""
        import torch

        runs = dict.fromkeys(map(tuple, self.slots[:, [FIRST_ROW, END_ROW]].tolist()))
        return torch.cat([self._compute_run(slice(first, end)) for first, end in runs])[None], self.state

    def _compute_run(self: RecurrentOp[torch.Tensor], rows: slice) -> torch.Tensor:
        raise NotImplementedError

    def _source_state(self: RecurrentOp[Tensor], row: Value, index: Value) -> Value:
        """Emit the load of one float of the state from which a row's run starts."""
        source = self.slots.at(row, SOURCE_SLOT)
        return (source > -1).select(self.state.at(source.max(0), index), 0.0)

    def _with_target_written(self: RecurrentOp[Tensor], state: Tensor, row: Value, new: Tensor) -> Tensor:
        """Emit the write of `new`, which is flat, to a row's target slot. Without one, slot 0 gets its own values."""
        code = state.code

        def update(_: Value, index: Value) -> Value:
            return (self.slots.at(row, TARGET_SLOT) > -1).select(new.at(index), state.at(0, index))

        place = tabulate(code, [1, 1], lambda *_: self.slots.at(row, TARGET_SLOT).max(0), I32)
        return scatter(tabulate(code, [1, self.state_size], update), place, state)


@dataclass(frozen=True)
class CausalConvolution(RecurrentOp[T], name="causal_convolution"):
    """activation(bias + sum(weight[tap] * rows[t - (taps - 1 - tap) * dilation])), for each channel on its own.

    `weight` is `[taps, channels]`. The state is the `history` rows before the next one. An empty `activation` is none.
    """

    rows: T
    weight: T
    state: T
    slots: T
    rows_start: int
    channels: int
    taps: int
    dilation: int
    activation: str
    bias: T | None = None

    sliced_operands = ("rows",)

    @property
    def history(self) -> int:
        return (self.taps - 1) * self.dilation

    @property
    def width(self) -> int:
        return self.channels

    @property
    def state_size(self) -> int:
        return self.history * self.channels

    def _compute_run(self: CausalConvolution[torch.Tensor], rows: slice) -> torch.Tensor:
        from torch.nn import functional

        signal = self.rows[0, rows].narrow(1, self.rows_start, self.channels).T
        padded = functional.pad(signal, (self.history, 0))
        sums = functional.conv1d(
            padded, self.weight.T[:, None], self.bias, dilation=self.dilation, groups=self.channels
        ).T
        return Activation(sums, self.activation).compute() if self.activation else sums

    def reference_body(self: CausalConvolution[Tensor]) -> tuple[Tensor, Tensor]:
        code = self.rows.code

        def convolve(_: Value, row: Value, channel: Value) -> Value:
            total = self.bias.at(channel) if self.bias else code.constant(0.0, self.rows.type.element)
            for tap in range(self.taps):
                rows_back = code.index(self.history - tap * self.dilation)
                total += self.weight.at(tap, channel) * self._earlier(row, rows_back, channel)
            return activate(self.activation, total) if self.activation else total

        def history_after(row: Value) -> Tensor:
            def remembered(index: Value) -> Value:
                rows_back = code.index(self.history - 1) - index // self.channels
                return self._earlier(row, rows_back, index % self.channels)

            return tabulate(code, [self.state_size], remembered)

        rows = self.slots.sizes[0]
        result = tabulate(code, [1, rows, self.channels], convolve)
        state = [self.state]
        with tensor_loop(code, rows, carry=state) as row:
            state[0] = self._with_target_written(state[0], row, history_after(row))
        return result, state[0]

    def _earlier(self: CausalConvolution[Tensor], row: Value, rows_back: Value, channel: Value) -> Value:
        """Emit the load of a channel some rows back: from the row's run, or else from the state before that."""
        first = self.slots.at(row, FIRST_ROW).to(INDEX)
        is_in_run = first + rows_back <= row
        in_run = self.rows.at(0, row.max(first + rows_back) - rows_back, channel + self.rows_start)
        place = (row - first + self.history - rows_back).min(self.history - 1)
        return is_in_run.select(in_run, self._source_state(row, place * self.channels + channel))


@dataclass(frozen=True)
class Scan(RecurrentOp[T]):
    """A linear recurrence, whose state is a matrix S of `[key_size, value_size]` for each head. For each row::

        S = exp(log_decay) * S
        S += outer(key, strength * value)
        result = query @ S + skip * value

    Neighbouring heads share the query and the key of one of the `key_heads`. `log_decay` and `strength` have a number
    for each head, unless a subclass says otherwise.
    """

    query: T
    key: T
    value: T
    log_decay: T
    strength: T
    state: T
    slots: T
    query_start: int
    key_start: int
    value_start: int
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    skip: T | None = None
    """A factor for each column."""
    rates: T | None = None
    """`[key_size, value_size]`. With them, `log_decay` and `strength` have a number for each column, and S decays by
    `log_decay * rates`."""

    sliced_operands = ("query", "key", "value")
    is_delta_rule: ClassVar[bool] = False
    decays_by_key: ClassVar[bool] = False
    """Whether `log_decay` has a number for each channel of each head's key."""

    @property
    def width(self) -> int:
        return self.heads * self.value_size

    @property
    def state_size(self) -> int:
        return self.key_size * self.width

    @property
    def query_scale(self) -> float:
        return float(self.key_size**-0.5) if self.is_delta_rule else 1.0

    def _compute_run(self: Scan[torch.Tensor], rows: slice) -> torch.Tensor:
        import torch

        def by_head(vectors: torch.Tensor, start: int) -> torch.Tensor:
            heads = vectors[0, rows].narrow(1, start, self.key_heads * self.key_size)
            heads = torch.unflatten(heads, 1, (self.key_heads, -1)).repeat_interleave(self.heads // self.key_heads, 1)
            if self.is_delta_rule:
                heads = heads * (heads.square().sum(-1, keepdim=True) + LENGTH_EPSILON).rsqrt()
            return heads

        queries = by_head(self.query, self.query_start) * self.query_scale
        keys = by_head(self.key, self.key_start)
        values = self.value[0, rows].narrow(1, self.value_start, self.width).reshape(len(keys), self.heads, -1)
        strengths = self.strength[0, rows].reshape(len(keys), self.heads, -1)
        log_decays = self.log_decay[0, rows].reshape(
            len(keys), self.heads, self.key_size if self.decays_by_key else 1, -1
        )
        if self.rates is not None:
            log_decays = log_decays * self.rates

        state = torch.zeros(self.heads, self.key_size, self.value_size)
        results = []
        for query, key, value, strength, log_decay in zip(queries, keys, values, strengths, log_decays, strict=True):
            state = state * log_decay.exp()
            recalled = torch.einsum("hk,hkv->hv", key, state) if self.is_delta_rule else 0
            state = state + torch.einsum("hk,hv->hkv", key, strength * (value - recalled))
            results.append(torch.einsum("hk,hkv->hv", query, state).flatten())
        return torch.stack(results) + (0 if self.skip is None else self.skip * values.flatten(1))

    def reference_body(self: Scan[Tensor]) -> tuple[Tensor, Tensor]:
        """Emit a loop over the rows. The subscripts are k for a key's channels, and c for the columns of all heads."""
        code = self.state.code
        rows = self.slots.sizes[0]
        queries = self._vectors(self.query, self.query_start)
        keys = self._vectors(self.key, self.key_start)
        carried = [filled(code, [self.key_size, self.width], 0.0), filled(code, [rows, self.width], 0.0), self.state]
        with tensor_loop(code, rows, carry=carried) as row:
            matrices, results, state = carried
            matrices = self._updated(self._decayed(matrices, row), keys, row)
            read = self._product(queries, row, matrices)
            results = scatter(
                tabulate(code, [1, self.width], lambda _, column: read.at(column) * self.query_scale),
                tabulate(code, [1, 1], lambda *_: row.to(I32), I32),
                results,
            )
            flat = tabulate(code, [self.state_size], lambda index: matrices.at(index // self.width, index % self.width))
            carried[:] = [matrices, results, self._with_target_written(state, row, flat)]
        _, results, state = carried

        def with_skip(batch: Value, row: Value, column: Value) -> Value:
            if not self.skip:
                return results.at(row, column)
            return results.at(row, column) + self.skip.at(column) * self.value.at(batch, row, column + self.value_start)

        return tabulate(code, [1, rows, self.width], with_skip), state

    def _vectors(self: Scan[Tensor], source: Tensor, start: int) -> Tensor:
        """Emit the queries or the keys as `[rows, key heads, channels]`, with a length of 1 for the delta rule."""
        code = source.code
        sizes = [self.slots.sizes[0], self.key_heads, self.key_size]
        vectors = tabulate(code, sizes, lambda row, head, k: source.at(0, row, head * self.key_size + k + start))
        if not self.is_delta_rule:
            return vectors
        squares = generic("rhk->rh", [vectors], filled(code, sizes[:2], LENGTH_EPSILON), lambda x, total: total + x * x)
        return tabulate(code, sizes, lambda *index: vectors.at(*index) * squares.at(*index[:2]).apply("math.rsqrt"))

    def _channel(self: Scan[Tensor], vectors: Tensor, row: Value, channel: Value, column: Value) -> Value:
        """Emit the load of a channel of the query or key that goes with a column."""
        return vectors.at(row, column // (self.width // self.key_heads), channel)

    def _product(self: Scan[Tensor], vectors: Tensor, row: Value, matrices: Tensor) -> Tensor:
        """Emit vector @ S for each head."""
        code = matrices.code

        def add_product(element: Value, total: Value) -> Value:
            return total + element * self._channel(vectors, row, loop_index(code, 1), loop_index(code, 0))

        return generic("kc->c", [matrices], filled(code, [self.width], 0.0), add_product)

    def _decayed(self: Scan[Tensor], matrices: Tensor, row: Value) -> Tensor:
        """Emit the state before a row, times its decay. That is the last row's state, unless a run starts here."""

        def decayed(channel: Value, column: Value) -> Value:
            head = column // self.value_size
            if self.rates:
                log_decay = self.log_decay.at(0, row, column) * self.rates.at(channel, column)
            else:
                log_decay = self.log_decay.at(0, row, head * self.key_size + channel if self.decays_by_key else head)
            starts_run = self.slots.at(row, FIRST_ROW).to(INDEX).equals(row)
            stored = self._source_state(row, channel * self.width + column)
            return starts_run.select(stored, matrices.at(channel, column)) * plain_exp(log_decay)

        return tabulate(matrices.code, [self.key_size, self.width], decayed)

    def _updated(self: Scan[Tensor], matrices: Tensor, keys: Tensor, row: Value) -> Tensor:
        recalled = self._product(keys, row, matrices) if self.is_delta_rule else None

        def updated(channel: Value, column: Value) -> Value:
            value = self.value.at(0, row, column + self.value_start)
            if recalled:
                value -= recalled.at(column)
            strength = self.strength.at(0, row, column if self.rates else column // self.value_size)
            return matrices.at(channel, column) + self._channel(keys, row, channel, column) * strength * value

        return tabulate(matrices.code, [self.key_size, self.width], updated)


@dataclass(frozen=True)
class Mamba2Scan(Scan[T], name="mamba2_scan"):
    """Mamba 2's scan. The query is its C, the key B, the value x, the strength dt, the log decay dt A, the skip D."""


@dataclass(frozen=True)
class Mamba1Scan(Scan[T], name="mamba1_scan"):
    """Mamba 1's scan, which has one head. Both `log_decay` and `strength` are its dt, and the `rates` its A."""


@dataclass(frozen=True)
class GatedDeltaRule(Scan[T], name="gated_delta_rule"):
    """The gated delta rule, which writes `value - key @ S` in place of the value.

    Queries and keys are first brought to a length of 1, and queries are then divided by the root of `key_size`.
    """

    is_delta_rule = True


@dataclass(frozen=True)
class KeyGatedDeltaRule(GatedDeltaRule[T], name="key_gated_delta_rule"):
    """The gated delta rule with a decay for each of a key's channels, as in Kimi's delta attention."""

    decays_by_key = True
