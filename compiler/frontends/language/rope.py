"""Rotary embeddings whose frequencies depend on the length of the text.

transformers switches those frequencies while a sequence grows, which leaves stale keys in its cache. Here
the length is the context chosen at load, so one set of frequencies serves the whole sequence.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS


class Rope:
    """Takes over the frequencies of transformers' rotary module, whose own code then does the rest."""

    def __init__(self, name: str, module: Any) -> None:
        self._name, config = name, module.config
        rope_type, module.rope_type = module.rope_type, "default"
        module.register_buffer("original_inv_freq", module.inv_freq.clone())
        self._for_context: Callable[[Tensor], Tensor]
        if rope_type == "dynamic":
            # Past the model's length its base grows, which scales each frequency by a power of one stretch.
            factor, length = config.rope_parameters["factor"], config.max_position_embeddings
            module.register_buffer("powers", torch.linspace(0, -1, len(module.inv_freq)))
            self._for_context = lambda context: (
                module.original_inv_freq
                * torch.pow((context.float() * (factor / length) - (factor - 1)).clamp_min(1), module.powers)
            )
        else:
            limit = config.rope_parameters["original_max_position_embeddings"]
            module.register_buffer("long_inv_freq", ROPE_INIT_FUNCTIONS[rope_type](config, seq_len=limit + 1)[0])
            self._for_context = lambda context: torch.where(
                context > limit, module.long_inv_freq, module.original_inv_freq
            )

    def overrides(self, context: Tensor) -> dict[str, Tensor]:
        """Buffers to use in place of the stored ones."""
        return {f"{self._name}.inv_freq": self._for_context(context)}


def ropes_of(model: torch.nn.Module) -> list[Rope]:
    modules = ((name, each) for name, each in model.named_modules() if hasattr(each, "inv_freq"))
    return [Rope(name, each) for name, each in modules if getattr(each, "rope_type", None) in ("dynamic", "longrope")]


def longest_context(config: Any, length: int) -> int:
    """Some rope types promise more than the length that the config states."""
    rope = getattr(config, "rope_parameters", None) or {}
    factor = rope.get("factor") or 1
    if rope.get("rope_type") in ("linear", "dynamic"):
        return max(length, int(length * factor))
    if rope.get("rope_type") == "yarn":
        return max(length, int(rope["original_max_position_embeddings"] * factor))
    return length
