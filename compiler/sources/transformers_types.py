"""Names for the objects of transformers, whose types mypy does not follow. Importing them does not import it."""

from typing import Any, TypeAlias

HfConfig: TypeAlias = Any
"""A `transformers.PreTrainedConfig`."""
HfModel: TypeAlias = Any
"""A `transformers.PreTrainedModel`."""
HfModule: TypeAlias = Any
"""A layer of an `HfModel`, with the attributes that its own class adds to `torch.nn.Module`."""
HfTokenizer: TypeAlias = Any
"""A `transformers.PreTrainedTokenizerBase`."""
