"""Finds a PEFT adapter's files, and refuses one that is more than a change of the weights."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from qcompile.compiler.sources.model_files import TOKENIZER_FILES, files_in
from qcompile.compiler.sources.model_source import HubModel, LocalModel, ModelSource, locate
from qcompile.errors import ModelError
from qcompile.files import JsonObject, read_json_object

_CONFIG = "adapter_config.json"
_SAFETENSORS = "adapter_model.safetensors"
_WEIGHT_FILES = (_SAFETENSORS, "adapter_model.bin")
_TEXT_FILES = (*TOKENIZER_FILES, "generation_config.json")
_UNMERGEABLE_SETTINGS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "target_parameters",
    "use_bdlora",
    "use_qalora",
)
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
"""The values of `init_lora_weights` that leave the base model as it is."""
_MERGE_IN_PEFT = "Merge it with PEFT's merge_and_unload, and compile the result"


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter on disk that can be merged into its model."""

    name: str
    """A hub id or an absolute path."""
    settings: JsonObject
    """The content of adapter_config.json."""
    weights: Path
    digest: str
    """A hash of the settings, the weights and the tokenizer's files."""

    @property
    def folder(self) -> Path:
        return self.weights.parent


def find_adapter(name: str | Path) -> Adapter:
    """Find and check the adapter that a folder or a hub id names, downloading it if need be."""
    source = locate(name, revision=None)
    if isinstance(source, LocalModel):
        return _read_adapter(str(source.folder), source.folder)
    if not isinstance(source, HubModel):
        raise ModelError(f"{name} is in GGUF, and --lora reads only PEFT's adapters. Give the folder that PEFT saved")
    return _read_adapter(source.repository, _fetch_adapter(source))


def adapter_beside(model: ModelSource, folder: Path) -> Adapter | None:
    """Find an adapter among a model's own files. transformers applies such an adapter when it loads the model."""
    if not (folder / _CONFIG).is_file():
        return None
    name = str(folder)
    if isinstance(model, HubModel):
        name = model.repository
        folder = _fetch_adapter(model)
    if not files_in(folder, _WEIGHT_FILES):
        return None
    return _read_adapter(name, folder)


def _fetch_adapter(source: HubModel) -> Path:
    """Return the folder of an adapter from the hub.

    PEFT leaves the weights in the hub's cache without the tokenizer, so cached weights alone are not enough.
    """
    folder = source.at_hand(_SAFETENSORS)
    if folder and (folder / "tokenizer_config.json").is_file():
        return folder
    return source.download([_CONFIG, *_WEIGHT_FILES, *_TEXT_FILES])


def _read_adapter(name: str, folder: Path) -> Adapter:
    weight_files = files_in(folder, _WEIGHT_FILES)
    if not weight_files or not (folder / _CONFIG).is_file():
        raise ModelError(f"{name} lacks {_CONFIG} or {_SAFETENSORS}. Give --lora a folder that PEFT saved")
    settings = read_json_object(folder / _CONFIG)
    _check_mergeable(name, settings)
    weights = weight_files[0]
    return Adapter(name=name, settings=settings, weights=weights, digest=_digest(settings, weights))


def _check_mergeable(name: str, settings: JsonObject) -> None:
    peft_type = settings.get("peft_type")
    if str(peft_type).upper() != "LORA":
        raise ModelError(f"{name} is an adapter of type {peft_type}, not LoRA. {_MERGE_IN_PEFT}")
    for setting in _UNMERGEABLE_SETTINGS:
        if settings.get(setting):
            raise ModelError(f"{name} uses {setting}, which --lora does not merge. {_MERGE_IN_PEFT}")
    initialization = settings.get("init_lora_weights", True)
    if initialization not in _PLAIN_INITIALIZATIONS:
        raise ModelError(
            f"{name} was started with {initialization}, which changes the base model too. {_MERGE_IN_PEFT}"
        )


def _digest(settings: JsonObject, weights: Path) -> str:
    settings_text = repr(sorted(settings.items()))
    with weights.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.sha256(settings_text.encode()))
    for path in files_in(weights.parent, _TEXT_FILES):
        digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()
