"""A transformers model that the caller holds, as the source of a compile."""

import contextlib
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers

from qcompile.compiler.sources.checkpoint import Checkpoint, digest_of
from qcompile.compiler.sources.model_source import copy_tokenizer_files, locate
from qcompile.errors import InputError, ModelError
from qcompile.runtime.artifact.manifest import IN_MEMORY, Source


class ObjectModel:
    """Its config and tokenizer go to a temporary folder. Its weights are read where they are."""

    revision = None

    def __init__(self, model: Any, tokenizer: Any) -> None:
        model = getattr(model, "_orig_mod", model)  # torch.compile wraps it.
        classes, config = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, getattr(model, "config", None)
        if type(config) not in classes or type(model) is not classes[type(config)]:
            remedy = (
                "Call its merge_and_unload first"
                if hasattr(model, "peft_config")
                else "Use compile_module for other modules"
            )
            raise InputError(
                "the model must be a hub id, a folder, an alias or one of transformers' own causal language models, "
                f"not {type(model).__name__}. {remedy}"
            )
        if hasattr(config, "quantization_config") or any(each.is_meta for each in model.parameters()):
            raise InputError("this model's weights are quantized or not loaded. Give its folder or its hub id instead")
        if tokenizer is not None and not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
            raise InputError(f"the tokenizer must be one of transformers', not {type(tokenizer).__name__}")
        self.name = Path(model.name_or_path).name or type(model).__name__
        self.checkpoint = Checkpoint([], held=model.state_dict())
        self._scratch = tempfile.TemporaryDirectory(prefix="qcompile-")
        self._folder = Path(self._scratch.name)
        model.config.to_json_file(self._folder / "config.json")
        if model.generation_config:
            model.generation_config.to_json_file(self._folder / "generation_config.json")
        if tokenizer is not None:
            tokenizer.save_pretrained(self._folder)
        elif model.name_or_path:
            with contextlib.suppress(ModelError):  # The compile warns of a model without a tokenizer.
                copy_tokenizer_files(locate(model.name_or_path, None).fetch(), self._folder)

    def fetch(self) -> Path:
        return self._folder

    at_hand = fetch

    @cached_property
    def _source(self) -> Source:
        files = [path.read_bytes() for path in sorted(self._folder.rglob("*")) if path.is_file()]
        tensors = map(self.checkpoint.read_any, self.checkpoint.shapes)
        return Source(self.name + IN_MEMORY, None, None, {"content": digest_of(repr(files), tensors)})

    def describe(self, folder: Path) -> Source:
        return self._source

    def change_since(self, old: Source) -> str | None:
        return None if old == self._source else "the model changed"
