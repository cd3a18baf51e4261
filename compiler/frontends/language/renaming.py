"""transformers' rules for the names of a checkpoint's tensors, and for stacking or splitting them."""

from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from qcompile.compiler.sources.checkpoint import Checkpoint
from qcompile.compiler.sources.transformers_types import HfModel


class Renaming:
    """The rules for one model. A model in memory has its own names already."""

    def __init__(self, model: HfModel, checkpoint: Checkpoint) -> None:
        rules = [] if checkpoint.held else get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        self._prefix = model.base_model_prefix
        self.state = model.state_dict()

    def target_of(self, key: str) -> tuple[str, str | None]:
        """Return the model's name for a saved tensor. If it is only a part of that, also the pattern that matched."""
        name, pattern = loading.rename_source_key(key, self._renamings, self._converters, self._prefix, self.state)
        return (name, pattern) if name in self.state else (key, None)

    def converter_of(self, pattern: str) -> loading.WeightConverter:
        return next(rule for rule in self._converters if pattern in rule.source_patterns)
