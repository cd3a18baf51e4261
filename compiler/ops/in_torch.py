"""What the custom ops on rows compute, in torch. The checks of language models and of other modules run these."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from qcompile.compiler.ops import definitions as ops

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


def _rotary(rows: Tensor, cos: Tensor, sin: Tensor, size: int) -> Tensor:
    heads = torch.unflatten(rows, -1, (-1, size))
    width = cos.shape[-1]
    first, second = heads[..., :width].chunk(2, -1)
    turned = heads[..., :width] * cos[..., None, :] + torch.cat([-second, first], -1) * sin[..., None, :]
    return torch.cat([turned, heads[..., width:]], -1).flatten(-2)


ROW_OPS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(ops.EMBEDDINGS, lambda tokens, table, *_: functional.embedding(tokens, table)),
    **dict.fromkeys((ops.bias_add, ops.residual_add), torch.add),
    ops.rms_norm: lambda rows, weight, epsilon: functional.rms_norm(rows, weight.shape, weight, epsilon),
    ops.layer_norm: lambda rows, weight, *rest: functional.layer_norm(rows, weight.shape, weight, *rest),
    ops.activation: lambda rows, function: ACTIVATIONS[function](rows),
    ops.gated_activation: lambda gate, up, function: ACTIVATIONS[function](gate) * up,
    ops.rotary: _rotary,
}
