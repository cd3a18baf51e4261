"""Finds a PEFT adapter's files, and refuses one that is more than a change of the weights."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qcompile.compiler.source import LocalModel, locate
from qcompile.errors import ModelError
from qcompile.files import read_json_object

_CONFIG, _WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
_UNMERGEABLE = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "target_parameters"),
    *("trainable_token_indices", "use_bdlora", "use_qalora"),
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


def find_adapter(name: str | Path) -> Adapter:
    source = locate(name, None)
    if isinstance(source, LocalModel):
        name = folder = source.folder
    else:
        name, folder = source.repository, source.at_hand(_WEIGHTS[0]) or source.download([_CONFIG, *_WEIGHTS])
    weights = next((folder / each for each in _WEIGHTS if (folder / each).is_file()), None)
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
    return Adapter(str(name), settings, weights, digest.hexdigest())
