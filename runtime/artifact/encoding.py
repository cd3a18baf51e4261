"""What an artifact says about a model that embeds or scores texts. docs/embeddings.md describes its arguments."""

from typing import Literal

import msgspec

Pooling = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
"""The ways to make one vector of a text's rows, by sentence-transformers' names."""
Activation = Literal["identity", "tanh", "sigmoid"]

PROJECTIONS = "projections.npz"
"""The file with the `weight` and `bias` of each `Dense` layer, after the layer's index and a dot."""


class Dense(msgspec.Struct, frozen=True, tag="dense"):
    """A linear layer on the pooled vector."""

    activation: Activation


class Normalize(msgspec.Struct, frozen=True, tag="normalize"):
    """Scales the pooled vector to a length of 1."""


class EncoderInfo(msgspec.Struct, frozen=True):
    """How texts go into the compiled model, and how its rows become a vector or a score for each."""

    pooling: list[Pooling]
    """Their results are laid side by side."""
    is_packed: bool = True
    """Whether the texts of a step lie end to end. If not, each is padded to the longest."""
    pools_prompt: bool = True
    layers: list[Dense | Normalize] = []
    activation: Activation = "identity"
    """What turns a cross-encoder's logit into its score."""
    prompts: dict[str, str] = {}
    """Texts to put before an input, by names such as query."""
    default_prompt: str | None = None
    """The name of the one that applies unless another is asked for."""
