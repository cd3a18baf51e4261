"""Takes over transformers' mixtures of experts while a model is exported. The router stays the model's own code."""

import torch
from torch import Tensor
from transformers.integrations import moe

from qcompile.compiler.ops.experts import MixSlots, SortSlots
from qcompile.compiler.ops.in_torch import trace
from qcompile.compiler.ops.matrices import ExpertMatmul
from qcompile.compiler.ops.rows import SelectRows
from qcompile.compiler.sources.transformers_types import HfModule
from qcompile.errors import unsupported

SORTED = "qcompile_sorted"


def _experts(module: HfModule, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if module.has_post_expert_norm:
        raise unsupported("its experts each end in a norm")
    slots = trace(SortSlots(top_k_index.to(torch.int32)))
    places = slots[0]
    rows = slots[1]
    experts = slots[2]

    def linear(name: str, operand: Tensor, start: int | None = None, end: int | None = None) -> Tensor:
        weight = getattr(module, name)
        weight = weight.transpose(1, 2) if module.is_transposed else weight
        weight = weight if end is None else weight[:, start:end]
        product = trace(ExpertMatmul(lhs=operand, rhs=weight, experts=experts))
        if not module.has_bias:
            return product
        biases: Tensor = getattr(module, f"{name}_bias")[:, start:end]
        return product + biases[experts.long()]

    hidden = trace(SelectRows(rows=hidden_states.unsqueeze(0), chosen=rows))
    if not module.has_gate:
        hidden = module.act_fn(linear("up_proj", hidden))
    elif type(module)._apply_gate is moe._default_apply_gate:  # As two matrices, they get the fused kernel.
        width = module.down_proj.shape[1 if module.is_transposed else 2]
        gate = module.act_fn(linear("gate_up_proj", hidden, 0, width))
        hidden = gate * linear("gate_up_proj", hidden, width, 2 * width)
    else:
        hidden = module._apply_gate(linear("gate_up_proj", hidden)[0]).unsqueeze(0)
    mixed = trace(MixSlots(rows=linear("down_proj", hidden), places=places, shares=top_k_weights.float()))
    return mixed.reshape(hidden_states.shape)


moe.ExpertsInterface.register(SORTED, _experts)
