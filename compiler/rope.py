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

    def __init__(self, name: str, placeholder: Any) -> None:
        config = placeholder.config
        self.name = name
        self.module = type(placeholder)(config)  # The model's own copy is on the meta device.
        self.tensors: dict[str, Tensor] = {"inv_freq": self.module.inv_freq}
        """What the artifact stores for this module."""
        self._for_context: Callable[[Tensor], Tensor] | None = None
        rope_type, self.module.rope_type = self.module.rope_type, "default"
        if rope_type == "dynamic":
            # Past the model's length its base grows, which scales each frequency by a power of one stretch.
            factor, length = config.rope_parameters["factor"], config.max_position_embeddings
            self.tensors["powers"] = torch.linspace(0, -1, len(self.module.inv_freq))
            self._for_context = lambda context: (
                self.module.original_inv_freq
                * torch.pow((context.float() * (factor / length) - (factor - 1)).clamp_min(1), self.module.powers)
            )
        elif rope_type == "longrope":
            limit = config.rope_parameters["original_max_position_embeddings"]
            self.tensors["long_inv_freq"] = ROPE_INIT_FUNCTIONS[rope_type](config, seq_len=limit + 1)[0]
            self._for_context = lambda context: torch.where(
                context > limit, self.module.long_inv_freq, self.module.original_inv_freq
            )
        self.tensors["original_inv_freq"] = self.module.inv_freq
        for buffer, tensor in self.tensors.items():
            self.module.register_buffer(buffer, tensor.to("meta"))

    def overrides(self, context: Tensor) -> dict[str, Tensor]:
        """Buffers to use in place of the stored ones."""
        return {f"{self.name}.inv_freq": self._for_context(context)} if self._for_context else {}


def longest_context(config: Any) -> int:
    """The model's length. Some rope types promise more than `max_position_embeddings` says."""
    length: int = config.max_position_embeddings
    rope = getattr(config, "rope_parameters", None) or {}
    factor = rope.get("factor") or 1
    if rope.get("rope_type") in ("linear", "dynamic"):
        return max(length, int(length * factor))
    if rope.get("rope_type") == "yarn":
        return max(length, int(rope["original_max_position_embeddings"] * factor))
    return length
