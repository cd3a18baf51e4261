"""Takes over transformers' mixtures of experts while a model is exported. The router stays the model's own code."""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations import moe

from qcompile.compiler.ops import definitions as ops
from qcompile.errors import unsupported

SORTED = "qcompile_sorted"


def _experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if module.has_post_expert_norm:
        raise unsupported("its experts each end in a norm")
    slots = ops.sort_slots(top_k_index.to(torch.int32))
    places, rows, experts = slots[0], slots[1], slots[2]

    def linear(name: str, operand: Tensor, start: int | None = None, end: int | None = None) -> Tensor:
        weight = getattr(module, name)
        weight = weight.transpose(1, 2) if module.is_transposed else weight
        product: Tensor = ops.expert_matmul(operand, weight if end is None else weight[:, start:end], experts)
        return product + getattr(module, f"{name}_bias")[:, start:end][experts] if module.has_bias else product

    hidden = ops.select_rows(hidden_states.unsqueeze(0), rows)
    if not module.has_gate:
        hidden = module.act_fn(linear("up_proj", hidden))
    elif type(module)._apply_gate is moe._default_apply_gate:  # As two matrices, they get the fused kernel.
        width = module.down_proj.shape[1 if module.is_transposed else 2]
        hidden = module.act_fn(linear("gate_up_proj", hidden, 0, width)) * linear(
            "gate_up_proj", hidden, width, 2 * width
        )
    else:
        hidden = module._apply_gate(linear("gate_up_proj", hidden)[0]).unsqueeze(0)
    mixed: Tensor = ops.mix_slots(linear("down_proj", hidden), places, top_k_weights.float())
    return mixed.reshape(hidden_states.shape)


moe.ExpertsInterface.register(SORTED, _experts)
