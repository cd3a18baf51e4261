"""Finds a PEFT adapter's files, and refuses one that is more than a change of the weights."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qcompile.compiler.sources.model_source import TOKENIZER_FILES, HubModel, LocalModel, ModelSource, files_in, locate
from qcompile.errors import ModelError
from qcompile.files import read_json_object

_CONFIG, _WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
_TEXT_FILES = (*TOKENIZER_FILES, "generation_config.json")
_UNMERGEABLE = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "target_parameters"),
    *("use_bdlora", "use_qalora"),
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
"""PEFT's other ways to start an adapter also change the base model."""
_IN_PEFT = "Merge it with PEFT's merge_and_unload, and compile the result"


@dataclass(frozen=True)
class Adapter:
    name: str
    """A hub id or an absolute path."""
    settings: dict[str, Any]
    weights: Path
    digest: str
    """Of its settings, its weights and its tokenizer's files."""

    @property
    def folder(self) -> Path:
        return self.weights.parent


def find_adapter(name: str | Path) -> Adapter:
    source = locate(name, None)
    if isinstance(source, LocalModel):
        return _read_adapter(str(source.folder), source.folder)
    return _read_adapter(source.repository, _downloaded(source))


def adapter_beside(model: ModelSource, folder: Path) -> Adapter | None:
    """Find an adapter among a model's own files. transformers applies such an adapter when it loads the model."""
    if not (folder / _CONFIG).is_file():
        return None
    if isinstance(model, LocalModel):
        name = str(folder)
    else:
        name = model.repository
        folder = _downloaded(model)
    return _read_adapter(name, folder) if files_in(folder, _WEIGHTS) else None


def _downloaded(source: HubModel) -> Path:
    """The hub's cache may hold the weights without the tokenizer, as PEFT leaves it."""
    folder = source.at_hand(_WEIGHTS[0])
    if folder and (folder / "tokenizer_config.json").is_file():
        return folder
    return source.download([_CONFIG, *_WEIGHTS, *_TEXT_FILES])


def _read_adapter(name: str, folder: Path) -> Adapter:
    weights = next(iter(files_in(folder, _WEIGHTS)), None)
    if not weights or not (folder / _CONFIG).is_file():
        raise ModelError(f"{name} lacks {_CONFIG} or {_WEIGHTS[0]}. Give --lora a folder that PEFT saved")
    settings = read_json_object(folder / _CONFIG)
    if str(settings.get("peft_type")).upper() != "LORA":
        raise ModelError(f"{name} is an adapter of type {settings.get('peft_type')}, not LoRA. {_IN_PEFT}")
    if used := [key for key in _UNMERGEABLE if settings.get(key)]:
        raise ModelError(f"{name} uses {used[0]}, which --lora does not merge. {_IN_PEFT}")
    if (start := settings.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        raise ModelError(f"{name} was started with {start}, which changes the base model too. {_IN_PEFT}")
    with weights.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.sha256(repr(sorted(settings.items())).encode()))
    for path in files_in(folder, _TEXT_FILES):
        digest.update(path.name.encode() + path.read_bytes())
    return Adapter(name, settings, weights, digest.hexdigest())
