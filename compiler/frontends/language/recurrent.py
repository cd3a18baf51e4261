"""Takes over transformers' recurrent layers while a model is exported.

Each model's module has its own copy of the few functions that mix tokens, for a runtime to replace with its kernels.
They are found by name. The check against transformers guards against one that differs from its namesakes.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import ACT2FN

from qcompile.compiler.frontends.language.step_inputs import current_inputs
from qcompile.compiler.ops.in_torch import torch_arguments, torch_op
from qcompile.compiler.ops.recurrent import (
    CausalConvolution,
    GatedDeltaRule,
    KeyGatedDeltaRule,
    Mamba1Scan,
    Mamba2Scan,
    RecurrentOp,
    Scan,
)
from qcompile.compiler.sources.patching import replaced_in_this_thread
from qcompile.errors import unsupported


def _trace(op: RecurrentOp[Tensor]) -> Tensor:
    """Add an op to the graph, with a state of its own, and return its rows. Its `state` gives the number of slots."""
    state = op.state.new_empty((op.state.shape[0], op.state_size), dtype=torch.float32)
    with_state = op.with_operands([state if operand is op.state else operand for operand in op.operands])
    rows: Tensor = torch_op(type(op))(*torch_arguments(with_state))[0]
    return rows


def _convolution(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: object,
) -> Tensor:
    """`hidden_states` and the result are `[1, channels, rows]`, and `weight` is `[channels, taps]`."""
    inputs = current_inputs()
    channels, taps = weight.shape
    if hidden_states.shape[0] != 1 or taps < 2:
        raise unsupported("it has a convolution that is not over the last few tokens")
    is_silu = activation in ("silu", "swish")
    op = CausalConvolution(
        rows=hidden_states.transpose(1, 2),
        weight=weight.t(),
        state=inputs.slot_count,
        slots=inputs.slots,
        rows_start=0,
        channels=channels,
        taps=taps,
        dilation=dilation,
        activation="silu" if is_silu else "",
        bias=bias,
    )
    rows = _trace(op)
    if activation and not is_silu:
        rows = ACT2FN[activation](rows)
    return rows.transpose(1, 2)


def _scan(
    definition: type[Scan[Tensor]],
    *,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    strength: Tensor,
    **others: Tensor,
) -> Tensor:
    """Trace a scan. The query, the key, the value and the result are `[1, rows, heads, channels]`."""
    inputs = current_inputs()
    heads, value_size = value.shape[2:]
    key_heads, key_size = key.shape[2:]
    op = definition(
        query=query.flatten(2),
        key=key.flatten(2),
        value=value.flatten(2),
        log_decay=log_decay.flatten(2),
        strength=strength,
        state=inputs.slot_count,
        slots=inputs.slots,
        query_start=0,
        key_start=0,
        value_start=0,
        heads=heads,
        key_heads=key_heads,
        key_size=key_size,
        value_size=value_size,
        **others,
    )
    return torch.unflatten(_trace(op), 2, (heads, value_size))


def _time_steps(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    dt = dt if bias is None else dt + bias
    return functional.softplus(dt) if softplus else dt


def _mamba1(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    **_: object,
) -> Tensor:
    """All that varies with the token, and the result, is `[1, channels, rows]`."""
    steps = _time_steps(dt.transpose(1, 2), delta_bias, delta_softplus)
    query, key, value = (rows.transpose(1, 2).unsqueeze(2) for rows in (C, B, hidden_states))
    heads = _scan(Mamba1Scan, query=query, key=key, value=value, log_decay=steps, strength=steps, skip=D, rates=A.t())
    result = heads.squeeze(2)
    if z is not None:
        result = functional.silu(z.transpose(1, 2)) * result
    return result.transpose(1, 2)


def _mamba2(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, torch.inf),
    **_: object,
) -> Tensor:
    steps = _time_steps(dt, dt_bias, dt_softplus).clamp(dt_limit[0], min(dt_limit[1], torch.finfo(torch.float32).max))
    skip = D.repeat_interleave(hidden_states.shape[-1])
    return _scan(Mamba2Scan, query=C, key=B, value=hidden_states, log_decay=steps * A, strength=steps, skip=skip)


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: object,
) -> tuple[Tensor, None]:
    if not use_qk_l2norm_in_kernel:
        raise unsupported("its delta rule does not normalize its queries and keys")
    definition: type[Scan[Tensor]] = KeyGatedDeltaRule if g.ndim == 4 else GatedDeltaRule
    return _scan(definition, query=query, key=key, value=value, log_decay=g, strength=beta), None


def _without_padding(hidden_states: Tensor, attention_mask: Tensor | None) -> Tensor:
    return hidden_states


_TOKEN_MIXERS: dict[str, Callable[..., object]] = {
    "causal_conv1d_fn": _convolution,
    "mamba_selective_scan": _mamba1,
    "mamba2_chunk_scan": _mamba2,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
}
_REPLACEMENTS = {**_TOKEN_MIXERS, "apply_mask_to_padding_states": _without_padding}


def has_recurrent_functions(model_class: type[nn.Module]) -> bool:
    """Return whether the module that defines a model has any of the functions that are taken over."""
    return any(hasattr(sys.modules[model_class.__module__], name) for name in _TOKEN_MIXERS)


@contextmanager
def recurrent_ops(model: nn.Module) -> Iterator[None]:
    """Have the model's recurrent layers call our ops, in this thread alone."""
    sources: set[ModuleType | None] = {sys.modules.get(type(module).__module__) for module in model.modules()}
    with ExitStack() as stack:
        for source in sources:
            for name, ours in _REPLACEMENTS.items():
                if hasattr(source, name):
                    stack.enter_context(replaced_in_this_thread(source, name, ours))
        yield
