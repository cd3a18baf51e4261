"""The public function `pick`, which samples each row's token right after the step, while its logits are in the cache.

It gives the token that `Sampler` gives for the same random number, but sorts nothing. A token's *weight* is its
probability divided by the likeliest token's. Each filter keeps a prefix of the tokens in order of weight, so it only
lowers the weight that is left to draw from. Its end, and then the drawn token, are found by bisection.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from qcompile.compiler.backends.cpu.kernel import Buffer, CpuKernel
from qcompile.compiler.backends.cpu.tasks import TaskGrid
from qcompile.compiler.backends.cpu.vector_math import LOG2_E, exp2, fold, fold_to, sum_of_lanes
from qcompile.compiler.mlir.builder import F32, I1, I32, I64, Value
from qcompile.compiler.mlir.tensors import TensorType
from qcompile.runtime.artifact.picking import PICK, PICK_SETTING_WORDS, PICK_SETTINGS, PICK_WORDS, WEIGHT_FLOORS

_LANES = 32
"""The tokens in a chunk. They fill several registers, whose sums do not wait for each other."""
_GROUP = 8
"""Neighbouring weights are shortlisted this many at a time."""
_BITS_OF_ONE = 0x3F800000
"""Weights are from 0 to 1, and so are in the order of their bits."""
_FIXED_POINT_ONE = 2.0**40
"""Long sums are of 64-bit integers in this unit. In an f32, the rare tokens would vanish beside the likeliest."""
_MOST_TOKENS = 2.0**22
"""More than any vocabulary, and still within a fixed-point number."""
_MOST_UNIFORM = 1 - 2.0**-22
"""Rounding must not take a random number to the very end of the tokens that pass the filters."""

Measure = Callable[[Value], Value]
"""A function from weights to what each adds to a sum."""


def pick_functions(vocabulary: int) -> list[str]:
    """Return the IR of `pick` and of its kernel."""
    logits = TensorType((None, vocabulary))
    settings = TensorType((None, PICK_SETTING_WORDS), I32)
    picks = TensorType((None, PICK_WORDS), I32)
    weights = TensorType((None, _padded(vocabulary)))
    shortlist = TensorType((None, _padded(vocabulary) + _LANES))
    return [
        pick_kernel("pick_tokens", vocabulary),
        f"""
func.func @{PICK}(%logits: {logits}, %settings: {settings}) -> {picks} {{
  %results:3 = call @pick_tokens(%logits, %settings) : ({logits}, {settings}) -> ({picks}, {weights}, {shortlist})
  return %results#0 : {picks}
}}
""",
    ]


def _padded(vocabulary: int) -> int:
    return math.ceil(vocabulary / _LANES) * _LANES


class _Settings(NamedTuple):
    """One row of `PICK_SETTINGS`."""

    temperature: Value
    top_k: Value
    top_p: Value
    log_min_p: Value
    uniform: Value
    vocabulary: Value

    @classmethod
    def load(cls, table: Buffer, row: Value) -> "_Settings":
        words = {name: table.load([row, column]) for column, name in enumerate(PICK_SETTINGS.names or ())}
        floats = {name: word.bitcast(F32) for name, word in words.items() if PICK_SETTINGS[name].kind == "f"}
        given = cls(**words | floats)
        top_k = (given.top_k < given.vocabulary).select(given.top_k, 0)
        return given._replace(top_k=top_k, uniform=given.uniform.min(_MOST_UNIFORM))

    @property
    def has_top_k(self) -> Value:
        return self.top_k > 0

    @property
    def has_top_p(self) -> Value:
        return self.top_p < 1.0


def pick_kernel(name: str, vocabulary: int) -> str:
    """Generate the kernel in which a worker picks one row's token. A row whose logits are not all finite gets -1.

    Operands: logits `[rows, vocabulary]`, and `PICK_SETTINGS`. Results: `PICKS`, and two arrays of working memory.
    """
    kernel = CpuKernel(name, leading=(None,))
    code = kernel.code
    logits = kernel.input_rows(vocabulary)
    settings_table = kernel.input_rows(PICK_SETTING_WORDS, element=I32)
    picks = kernel.output_rows(PICK_WORDS, element=I32)
    weights_table = kernel.output_rows(_padded(vocabulary))
    shortlist_table = kernel.output_rows(_padded(vocabulary) + _LANES)

    with kernel.tasks(TaskGrid(most_rows=1)) as task:
        row = task.first
        settings = _Settings.load(settings_table, row)
        likeliest, largest = _likeliest(logits, row, settings.vocabulary)
        picks.store([row, 0], likeliest)
        picks.store([row, 1], code.constant(_BITS_OF_ONE, I32))

        with code.when((settings.temperature > 0.0) & (likeliest > -1)):
            weights = _Weights(weights_table, row, length=code.index(settings.vocabulary).ceil_div(_LANES) * _LANES)
            total = _fill(weights, logits, largest, settings)
            is_cut = settings.has_top_k | settings.has_top_p

            def store(token: Value) -> None:
                picks.store([row, 0], token.to(I32))
                picks.store([row, 1], (weights_table.load([row, token]) / total).bitcast(I32))

            with code.when(is_cut):
                store(_draw_by_weight(weights, shortlist_table, total, settings))
            with code.when(is_cut.equals(0)):
                store(_draw_by_id(weights, settings))
    return kernel.finish()


def _chunk_of_logits(logits: Buffer, row: Value, start: Value, vocabulary: Value, padding: float) -> Value:
    tokens = logits.code.vector(range(_LANES)) + start.to(I32)
    return (tokens < vocabulary).select(logits.load_chunk([row, start], _LANES), padding)


def _likeliest(logits: Buffer, row: Value, vocabulary: Value) -> tuple[Value, Value]:
    """Return the first token with the largest logit, or -1 if any is not finite, and that logit."""
    code = logits.code
    lowest = -3.4028234e38
    state = [code.constant(lowest, F32 * _LANES), code.constant(0, I32 * _LANES), code.constant(0.0, F32 * _GROUP)]
    with code.loop(0, vocabulary, _LANES, carry=state) as start:
        largest, starts, zeros = state
        chunk = _chunk_of_logits(logits, row, start, vocabulary, padding=lowest)
        state[:] = [
            chunk.max(largest),
            (chunk > largest).select(starts.like(start.to(I32)), starts),
            zeros + fold_to(chunk * 0.0, _GROUP, Value.__add__),  # An infinity or a NaN makes it NaN.
        ]
    by_lane, starts, zeros = state
    largest = fold(by_lane, Value.max)
    token = fold(by_lane.equals(largest).select(starts + code.vector(range(_LANES)), vocabulary), Value.min)
    return sum_of_lanes(zeros).equals(0.0).select(token, -1), largest


def _to_fixed_point(value: Value) -> Value:
    return (value * _FIXED_POINT_ONE).to(I64)


def _from_fixed_point(value: Value) -> Value:
    return value.to(F32) * (1 / _FIXED_POINT_ONE)


def _itself(weights: Value) -> Value:
    return weights


def _one_each(weights: Value) -> Value:
    return weights.like(1.0)


def _from(least: Value, measure: Measure = _itself) -> Measure:
    """Return the measure that leaves out the weights below `least`."""
    return lambda weights: (weights < least).select(weights.like(0.0), measure(weights))


def _above(weight: Value, measure: Measure = _itself) -> Measure:
    """Return the measure that takes only the weights above that one."""
    return lambda weights: (weights > weight).select(measure(weights), 0.0)


@dataclass(frozen=True)
class _Weights:
    """A row of weights, padded with zeros to whole chunks."""

    table: Buffer
    row: Value
    length: Value

    def load(self, start: Value, lanes: int = _LANES) -> Value:
        return self.table.load([self.row, start], lanes)

    def sum(self, measure: Measure) -> Value:
        code = self.table.code
        sums = [code.constant(0.0, F32 * _LANES)]
        with code.loop(0, self.length, _LANES, carry=sums) as start:
            sums[0] += measure(self.load(start))
        return sum_of_lanes(sums[0])

    def exact_sum(self, measure: Measure) -> Value:
        """Return the sum in fixed point, as `find` adds it up."""
        code = self.table.code
        total = [code.constant(0, I64)]
        with code.loop(0, self.length, _LANES, carry=total) as start:
            total[0] += _to_fixed_point(sum_of_lanes(measure(self.load(start))))
        return total[0]

    def find(self, measure: Measure, point: Value) -> Value:
        """Return the last token that has any measure, and before which the measures add up to at most `point`."""
        first = self.table.code.index(0)
        chunk, rest = self._walk(measure, _to_fixed_point(point), first, self.length, _LANES)
        token, _ = self._walk(measure, rest, chunk, chunk + _LANES, step=1)
        return token

    def _walk(self, measure: Measure, point: Value, first: Value, end: Value, step: int) -> tuple[Value, Value]:
        """Return the start of the `step` weights that hold the point, and how far into them it lies."""
        state = [point, first, point]
        with self.table.code.loop(first, end, step, carry=state) as start:
            ahead, holder, rest = state
            own = _to_fixed_point(sum_of_lanes(measure(self.load(start, step))))
            has_point = (ahead > -1) & (own > 0)
            state[:] = [ahead - own, has_point.select(start, holder), has_point.select(ahead, rest)]
        _, holder, rest = state
        return holder, rest

    def cut(self, measure: Measure, wanted: Value, least: Value) -> Value:
        """Return the largest weight from `least` up at which the measures, from the top, add up to `wanted`."""
        code = self.table.code
        bounds = [least.bitcast(I32), code.constant(_BITS_OF_ONE, I32)]
        with code.loop(0, _BITS_OF_ONE.bit_length(), carry=bounds):
            low, high = bounds
            middle = (low + high + 1) >> 1
            is_enough = wanted <= self.sum(_from(middle.bitcast(F32), measure))
            bounds[:] = [is_enough.select(middle, low), is_enough.select(high, (middle - 1).max(low))]
        return bounds[0].bitcast(F32)


def _fill(weights: _Weights, logits: Buffer, largest: Value, settings: _Settings) -> Value:
    """Compute the weights from the logits, and return their sum."""
    code = logits.code
    factor = code.constant(LOG2_E, F32) / settings.temperature
    total = [code.constant(0, I64)]
    with code.loop(0, weights.length, _LANES, carry=total) as start:
        chunk = _chunk_of_logits(logits, weights.row, start, settings.vocabulary, padding=-math.inf)
        chunk = exp2((chunk - largest) * factor)
        weights.table.store([weights.row, start], chunk)
        total[0] += _to_fixed_point(sum_of_lanes(chunk))
    return _from_fixed_point(total[0])


def _min_p(settings: _Settings) -> Value:
    return exp2(settings.log_min_p * LOG2_E)


def _draw_by_id(weights: _Weights, settings: _Settings) -> Value:
    """Draw a token where only min-p applies, with the tokens in the order of their ids."""
    passing = _from(_min_p(settings))
    return weights.find(passing, settings.uniform * _from_fixed_point(weights.exact_sum(passing)))


def _draw_by_weight(weights: _Weights, shortlist_table: Buffer, total: Value, settings: _Settings) -> Value:
    """Draw a token after top-k, top-p and min-p, with the likeliest first. Equal ones go by their ids."""
    top_k = settings.top_k.to(F32)
    needed_weight = settings.has_top_k.select(total.like(0.0), settings.top_p * total)
    shortlist, floor = _shortlist(weights, shortlist_table, count=top_k, weight=needed_weight)

    prefix = _Prefix(weight=total, least=floor)
    prefix = prefix.shortened(shortlist, _one_each, top_k, only_if=settings.has_top_k)
    prefix = prefix.shortened(shortlist, _itself, settings.top_p * prefix.weight, only_if=settings.has_top_p)
    least = prefix.least.max(_min_p(settings))
    point = settings.uniform * prefix.weight.min(shortlist.sum(_from(least)))

    drawn = _least_from(shortlist, shortlist.cut(_itself, _next_float(point), least))
    earlier_equals = (point - shortlist.sum(_above(drawn))) / drawn
    return weights.find(lambda each: each.equals(drawn).select(each.like(1.0), 0.0), earlier_equals.min(_MOST_TOKENS))


class _Prefix(NamedTuple):
    """The likeliest tokens, as far as the filters have kept them."""

    weight: Value
    """That of all of them together."""
    least: Value
    """That of the last one. Some tokens of the same weight may have been cut off."""

    def shortened(self, weights: _Weights, measure: Measure, wanted: Value, only_if: Value) -> "_Prefix":
        """Return the shortest prefix whose measures add up to `wanted`."""
        weights = replace(weights, length=only_if.select(weights.length, 0))
        least = weights.cut(measure, wanted, self.least)
        equals = ((wanted - weights.sum(_above(least, measure))) / measure(least)).apply("math.ceil")
        weight = equals.fma(least, weights.sum(_above(least)))
        return _Prefix(weight=only_if.select(weight, self.weight), least=only_if.select(least, self.least))


def _next_float(value: Value) -> Value:
    return (value.bitcast(I32) + 1).bitcast(F32)


def _least_from(weights: _Weights, least: Value) -> Value:
    """Return the least of the weights from `least` up. A cut that rounding has left short may lie at no token's."""
    code = least.code
    found = [code.constant(1.0, F32 * _LANES)]
    with code.loop(0, weights.length, _LANES, carry=found) as start:
        chunk = weights.load(start)
        found[0] = (chunk < least).select(found[0], chunk.min(found[0]))
    return fold(found[0], Value.min)


def _shortlist(weights: _Weights, table: Buffer, count: Value, weight: Value) -> tuple[_Weights, Value]:
    """Copy the groups that reach the first floor with that `count` and `weight` above it. Return them and the floor."""
    code = table.code
    row = weights.row
    state = [code.index(0), code.constant(0.0, F32), code.constant(0, I1)]
    with code.loop(0, len(WEIGHT_FLOORS), carry=state) as attempt:
        length, floor, is_enough = state
        next_floor = code.constant(WEIGHT_FLOORS[0], F32)
        for index, later_floor in enumerate(WEIGHT_FLOORS[1:], 1):
            next_floor = attempt.equals(index).select(next_floor.like(later_floor), next_floor)
        floor = is_enough.select(floor, next_floor)

        end = [is_enough.select(length, 0)]
        with code.loop(0, is_enough.select(code.index(0), weights.length), _GROUP, carry=end) as start:
            group = weights.load(start, _GROUP)
            table.store([row, end[0]], group)
            reaches = code.value(f"vector.reduction <or>, {group.like(floor) <= group} : {I1 * _GROUP} into {I1}", I1)
            end[0] += reaches.select(code.index(_GROUP), 0)
        table.store([row, end[0]], code.constant(0.0, F32 * _LANES))
        length = end[0].ceil_div(_LANES) * _LANES

        shortlist = _Weights(table, row, length)
        is_enough = (count <= shortlist.sum(_from(floor, _one_each))) & (weight <= shortlist.sum(_from(floor)))
        state[:] = [end[0], floor, is_enough]
    length, floor, _ = state
    return _Weights(table, row, length.ceil_div(_LANES) * _LANES), floor
