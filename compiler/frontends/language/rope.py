"""Rotary embeddings whose frequencies depend on the length of the text.

transformers switches those frequencies while a sequence grows, which leaves stale keys in its cache. Here
the length is the context chosen at load, so one set of frequencies serves the whole sequence.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from qcompile.compiler.sources.transformers_types import HfConfig, HfModule

_Frequencies = Callable[[Tensor], Tensor]
"""Takes the length of the context, and returns the rotary module's `inv_freq`."""


class Rope:
    """Takes over the frequencies of transformers' rotary module, whose own code then does the rest."""

    def __init__(self, name: str, module: HfModule) -> None:
        self._name = name
        prepare = _PREPARE_BY_TYPE[module.rope_type]
        module.rope_type = "default"  # This stops the module from switching frequencies itself.
        module.register_buffer("original_inv_freq", module.inv_freq.clone())
        self._frequencies = prepare(module)

    def overrides(self, context: Tensor) -> dict[str, Tensor]:
        """Return the buffers to use in place of the stored ones, for a context of this length."""
        return {f"{self._name}.inv_freq": self._frequencies(context)}


def _prepare_dynamic(module: HfModule) -> _Frequencies:
    """Set up dynamic NTK scaling: past the model's length, each frequency is scaled by a power of one stretch."""
    factor = module.config.rope_parameters["factor"]
    length = module.config.max_position_embeddings
    module.register_buffer("powers", torch.linspace(0, -1, len(module.inv_freq)))

    def frequencies(context: Tensor) -> Tensor:
        stretch = (context.float() * (factor / length) - (factor - 1)).clamp_min(1)
        scaled: Tensor = module.original_inv_freq * torch.pow(stretch, module.powers)
        return scaled

    return frequencies


def _prepare_longrope(module: HfModule) -> _Frequencies:
    """Set up LongRoPE: past the original length, a second set of frequencies is used."""
    original_length = module.config.rope_parameters["original_max_position_embeddings"]
    long_inv_freq, _ = ROPE_INIT_FUNCTIONS["longrope"](module.config, seq_len=original_length + 1)
    module.register_buffer("long_inv_freq", long_inv_freq)

    def frequencies(context: Tensor) -> Tensor:
        return torch.where(context > original_length, module.long_inv_freq, module.original_inv_freq)

    return frequencies


_PREPARE_BY_TYPE = {"dynamic": _prepare_dynamic, "longrope": _prepare_longrope}


def ropes_of(model: torch.nn.Module) -> list[Rope]:
    """Take over each of the model's rotary modules whose frequencies depend on the length."""
    ropes = []
    for name, module in model.named_modules():
        rope_type = getattr(module, "rope_type", None)  # A dict, in a module that serves several kinds of layer.
        if hasattr(module, "inv_freq") and isinstance(rope_type, str) and rope_type in _PREPARE_BY_TYPE:
            ropes.append(Rope(name, module))
    return ropes


def longest_context(config: HfConfig, length: int) -> int:
    """Return the longest context that the model supports. Some rope types promise more than its stated `length`."""
    rope = getattr(config, "rope_parameters", None) or {}
    factor = rope.get("factor") or 1
    if rope.get("rope_type") in ("linear", "dynamic"):
        return max(length, int(length * factor))
    if rope.get("rope_type") == "yarn":
        return max(length, int(rope["original_max_position_embeddings"] * factor))
    return length
