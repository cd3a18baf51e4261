"""A transformers model that the caller holds, as the source of a compile."""

import contextlib
import tempfile
from functools import cached_property
from pathlib import Path

import transformers

from qcompile.compiler.sources.checkpoint import Checkpoint, digest_of
from qcompile.compiler.sources.model_classes import model_classes
from qcompile.compiler.sources.model_files import copy_tokenizer_files
from qcompile.compiler.sources.model_source import locate
from qcompile.compiler.sources.transformers_types import HfModel, HfTokenizer
from qcompile.errors import InputError, ModelError
from qcompile.runtime.artifact.manifest import IN_MEMORY, Source


class ObjectModel:
    """A model in memory, with the methods of a `ModelSource`.

    Its config and tokenizer go to a temporary folder. Its weights are read where they are.
    """

    revision = None

    def __init__(self, model: HfModel, tokenizer: HfTokenizer | None) -> None:
        model = getattr(model, "_orig_mod", model)  # torch.compile wraps it.
        _check_model(model)
        if tokenizer is not None and not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
            raise InputError(f"the tokenizer must be one of transformers', not {type(tokenizer).__name__}")
        self.name = Path(model.name_or_path).name or type(model).__name__
        self.checkpoint = Checkpoint([], held=model.state_dict())
        self._scratch = tempfile.TemporaryDirectory(prefix="qcompile-")
        self._folder = Path(self._scratch.name)
        _save_config_and_tokenizer(model, tokenizer, self._folder)

    def fetch(self) -> Path:
        """Return the folder with the config and the tokenizer."""
        return self._folder

    at_hand = fetch

    def describe(self, folder: Path) -> Source:
        """Identify the model for the manifest, by a hash of its files and weights."""
        return self._source

    def change_since(self, old: Source) -> str | None:
        """Say that the model is no longer `old`, or return None if it is."""
        return None if old == self._source else "the model changed"

    @cached_property
    def _source(self) -> Source:
        contents = [path.read_bytes() for path in sorted(self._folder.rglob("*")) if path.is_file()]
        tensors = map(self.checkpoint.read_any, self.checkpoint.shapes)
        digest = digest_of(repr(contents), tensors)
        return Source(model=self.name + IN_MEMORY, requested_revision=None, revision=None, files={"content": digest})


def _check_model(model: HfModel) -> None:
    """Refuse anything but one of transformers' own causal language models, with float weights loaded."""
    config = getattr(model, "config", None)
    if type(model) not in model_classes(config):
        if hasattr(model, "peft_config"):
            remedy = "Call its merge_and_unload first"
        else:
            remedy = "Use compile_module for other modules"
        raise InputError(
            "the model must be a hub id, a folder, an alias or one of transformers' own causal language models, "
            f"not {type(model).__name__}. {remedy}"
        )
    if hasattr(config, "quantization_config") or any(parameter.is_meta for parameter in model.parameters()):
        raise InputError("this model's weights are quantized or not loaded. Give its folder or its hub id instead")


def _save_config_and_tokenizer(model: HfModel, tokenizer: HfTokenizer | None, folder: Path) -> None:
    """Write them to `folder`. Without `tokenizer`, take the one from where the model was loaded."""
    model.config.to_json_file(folder / "config.json")
    if model.generation_config:
        model.generation_config.to_json_file(folder / "generation_config.json")
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    elif model.name_or_path:
        with contextlib.suppress(ModelError):  # The compile warns of a model without a tokenizer.
            origin = locate(model.name_or_path, revision=None).fetch()
            copy_tokenizer_files(origin, folder)
