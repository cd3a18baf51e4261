"""Calls of the recurrent ops with runs of every kind, and what NumPy makes of them, row by row."""

from dataclasses import dataclass, replace

import numpy as np

from qcompile.compiler.mlir.builder import F32, I32
from qcompile.compiler.mlir.tensors import TensorType
from qcompile.compiler.ops.recurrent import CausalConvolution, GatedDeltaRule, KeyGatedDeltaRule, Mamba1Scan, Mamba2Scan

SLOTS = 6
LENGTH = 14
STEPS = [
    [(0, 0, 9, -1, {3: 0, 9: 1}), (1, 0, 1, -1, {1: 2})],
    [(0, 9, 10, 1, {10: 1}), (0, 3, 6, 0, {4: 3, 5: 4, 6: 5}), (1, 1, 14, 2, {})],
    [(0, 5, 14, 4, {}), (0, 10, 12, 1, {})],
]
"""Each step's runs: a sequence, a range of its tokens, the source slot, and the target slots by their lengths.

They start from zeros, take a snapshot in mid-run, overwrite their source, and go on from a draft token's slot.
"""


def convolution(channels, taps, dilation=1, activation="", has_bias=False):
    return CausalConvolution(
        rows=(channels + 5,),
        weight=(taps, channels),
        state=(),
        slots=(),
        rows_start=3,
        channels=channels,
        taps=taps,
        dilation=dilation,
        activation=activation,
        bias=(channels,) if has_bias else None,
    )


def scan(definition, heads, key_heads, key_size, value_size):
    keys = key_heads * key_size
    width = heads * value_size
    is_mamba1 = definition is Mamba1Scan
    return definition(
        query=(keys + 1,),
        key=(2 * keys,),
        value=(width + 2,),
        log_decay=(width if is_mamba1 else heads * key_size if definition.decays_by_key else heads,),
        strength=(width if is_mamba1 else heads,),
        state=(),
        slots=(),
        query_start=1,
        key_start=keys,
        value_start=2,
        heads=heads,
        key_heads=key_heads,
        key_size=key_size,
        value_size=value_size,
        skip=None if definition.is_delta_rule else (width,),
        rates=(key_size, width) if is_mamba1 else None,
    )


OPS = {
    "convolution": convolution(1056, 4, activation="silu", has_bias=True),
    "dilated convolution": convolution(22, 3, dilation=2),
    "delta rule": scan(GatedDeltaRule, 4, 2, 128, 128),
    "delta rule by key": scan(KeyGatedDeltaRule, 2, 2, 24, 40),
    "mamba 2": scan(Mamba2Scan, 6, 1, 96, 8),
    "mamba 1": scan(Mamba1Scan, 1, 1, 16, 80),
}
"""Ops whose operands are the shapes of a row, or of a weight."""
_WEIGHTS = ("weight", "bias", "skip", "rates")


@dataclass
class Case:
    types: object
    """The op with the types of its operands."""
    steps: list
    """Each step's operands with None for the state, and its expected rows."""

    @property
    def unwritten_state(self):
        return np.full((SLOTS, self.types.state_size), np.nan, np.float32)


def case_of(name):
    op = OPS[name]
    random = np.random.default_rng(0)
    names = [name for name in op.operand_names() if getattr(op, name) is not None]
    arrays = {}
    types = {"state": TensorType((None, op.state_size)), "slots": TensorType((None, 4), I32)}
    for operand in sorted(set(names) - set(types)):
        shape = getattr(op, operand)
        is_weight = operand in _WEIGHTS
        arrays[operand] = random.normal(size=shape if is_weight else (2, LENGTH, *shape)).astype(np.float32)
        types[operand] = TensorType(shape if is_weight else (1, None, *shape), F32)
    if "log_decay" in arrays:
        arrays["log_decay"] = -0.2 * abs(arrays["log_decay"])
        arrays["strength"] = abs(np.tanh(arrays["strength"]))
    if "rates" in arrays:
        arrays["rates"] = abs(arrays["rates"])
    compute = _convolved if isinstance(op, CausalConvolution) else _scanned
    whole = [
        compute(op, **{key: each if key in _WEIGHTS else each[at] for key, each in arrays.items()}) for at in (0, 1)
    ]

    steps = []
    for runs in STEPS:
        given = {key: each if key in _WEIGHTS else _rows_of(each, runs) for key, each in arrays.items()}
        given |= {"state": None, "slots": _slot_table(runs)}
        steps.append(([given[operand] for operand in names], _rows_of(whole, runs)))
    return Case(replace(op, **types), steps)


def _rows_of(sequences, runs):
    return np.concatenate([sequences[sequence][start:end] for sequence, start, end, _, _ in runs])[None]


def _slot_table(runs):
    table = []
    for _, start, end, source, targets in runs:
        first = len(table)
        table += [(first, first + end - start, source, targets.get(at + 1, -1)) for at in range(start, end)]
    return np.array(table, np.int32)


def _convolved(op, rows, weight, bias=0):
    padded = np.pad(rows[:, op.rows_start :][:, : op.channels].astype(np.float64), ((op.history, 0), (0, 0)))
    total = bias + sum(weight[tap] * padded[tap * op.dilation :][:LENGTH] for tap in range(op.taps))
    return total / (1 + np.exp(-total)) if op.activation else total


def _scanned(op, query, key, value, log_decay, strength, skip=0, rates=1):
    results = np.zeros((LENGTH, op.heads, op.value_size))
    values = value[:, op.value_start :]
    for head in range(op.heads):
        first = head // (op.heads // op.key_heads) * op.key_size
        state = np.zeros((op.key_size, op.value_size))
        for row in range(LENGTH):
            asked = query[row, op.query_start + first :][: op.key_size]
            address = key[row, op.key_start + first :][: op.key_size]
            written = values[row].reshape(op.heads, -1)[head]
            decay = log_decay[row].reshape(op.heads, -1)[head]
            state *= np.exp((decay[:, None] if op.decays_by_key else decay) * rates)
            if op.is_delta_rule:
                asked = asked / np.linalg.norm(asked) / op.key_size**0.5
                address = address / np.linalg.norm(address)
                written = written - address @ state
            state += np.outer(address, written * strength[row].reshape(op.heads, -1)[head])
            results[row, head] = asked @ state
    return results.reshape(LENGTH, -1) + skip * values
