"""Which of transformers' classes continues text for a config: a causal language model, or a wrapper round one."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import transformers

from qcompile.compiler.sources.patching import replaced_in_this_thread
from qcompile.compiler.sources.transformers_types import HfConfig, HfModel

_AUTO_CLASSES = (transformers.AutoModelForCausalLM, transformers.AutoModelForMultimodalLM)
_MEDIA = {"vision_config": "images", "audio_config": "audio"}


def auto_class(config: HfConfig) -> type[HfModel] | None:
    """Return the first of transformers' `AutoModelFor...` classes that can build this model, if any can."""
    return next((auto for auto in _AUTO_CLASSES if type(config) in auto._model_mapping), None)


def model_classes(config: HfConfig) -> list[type[HfModel]]:
    """Return the classes that continue text for this config. The first is the one that `auto_class` builds."""
    return [auto._model_mapping[type(config)] for auto in _AUTO_CLASSES if type(config) in auto._model_mapping]


def other_media(config: HfConfig) -> str | None:
    """Name what a multimodal model takes besides text, or return None for a model of text alone."""
    media = [name for key, name in _MEDIA.items() if getattr(config, key, None)]
    if media:
        return " and ".join(media)
    return None if config.get_text_config(decoder=True) is config else "other media"


def text_only_attention(config: HfConfig, attention: str | None) -> dict[str, str | None]:
    """Return transformers' `attn_implementation` that gives `attention` to the text model, and none to the others."""
    text_config = config.get_text_config(decoder=True)
    parts = {key: getattr(config, key, None) for key in config.sub_configs}
    holders = [key for key, part in parts.items() if part and part.get_text_config(decoder=True) is text_config]
    return dict.fromkeys(["", *holders], attention)


@contextmanager
def without_timm() -> Iterator[None]:
    """Have wrappers build an empty module in place of a vision tower of timm's, so that timm need not be installed."""
    build = transformers.AutoModel.from_config

    def from_config(config: HfConfig, **options: object) -> torch.nn.Module:
        is_timm = hasattr(config, "architecture") and hasattr(config, "model_args")
        return torch.nn.Identity() if is_timm else build(config, **options)

    with replaced_in_this_thread(transformers.AutoModel, "from_config", from_config):
        yield
