"""Finds a model's files, in a local folder or on the Hugging Face hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub

from qcompile.errors import InputError, ModelError
from qcompile.files import read_json_object
from qcompile.runtime.manifest import Source

ALIASES = {
    "llama-7b": "huggyllama/llama-7b",
    "llama-2-7b-chat": "meta-llama/Llama-2-7b-chat-hf",
    "llama-3.1-8b": "meta-llama/Llama-3.1-8B-Instruct",
    "llama-3.2-1b": "meta-llama/Llama-3.2-1B-Instruct",
    "llama-3.2-3b": "meta-llama/Llama-3.2-3B-Instruct",
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "smollm2-1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "tinyllama": "TinyLlama/TinyLlama-1.1B-Chat-v1.0",
}

TOKENIZER_FILES = [
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "chat_template.jinja"),
]
_INDEXES = ["model.safetensors.index.json", "pytorch_model.bin.index.json"]
_SMALL_FILES = ["config.json", "generation_config.json", *TOKENIZER_FILES, *_INDEXES]
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def _shard_names(folder: Path, weights: str) -> list[str]:
    index = folder / f"{weights}.index.json"
    if (folder / weights).is_file() or not index.is_file():
        return [weights]
    shards = read_json_object(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise ModelError(f"{index} has no usable weight_map. Download or copy it again")
    return sorted(set(shards.values()))


@dataclass(frozen=True)
class LocalModel:
    folder: Path
    revision = None

    @property
    def name(self) -> str:
        return self.folder.name

    def at_hand(self) -> Path | None:
        """The folder with the config, if that needs no download."""
        return self.folder if (self.folder / "config.json").is_file() else None

    def fetch(self) -> Path:
        """The folder, with the config and the tokenizer in it."""
        if not self.at_hand():
            is_adapter = (self.folder / "adapter_config.json").is_file()
            remedy = (
                "It is an adapter: name its model, and add --lora"
                if is_adapter
                else "Give a folder that `save_pretrained` wrote"
            )
            raise ModelError(f"{self.folder} has no config.json. {remedy}")
        return self.folder

    def fetch_shards(self, folder: Path) -> list[Path]:
        for weights in _WEIGHT_FILES:
            shards = [folder / name for name in _shard_names(folder, weights)]
            if shards == [folder / weights] and not shards[0].is_file():
                continue
            if missing := [shard.name for shard in shards if not shard.is_file()]:
                raise ModelError(f"{folder} lacks the shard {missing[0]}. Download or copy it again")
            return shards
        raise ModelError(f"{folder} has no weights. It needs {' or '.join(_WEIGHT_FILES)}, whole or sharded")

    def describe(self, folder: Path) -> Source:
        files = [*(folder / name for name in _SMALL_FILES), *self.fetch_shards(folder)]
        # The change time also catches a file that was replaced and given its old modification time.
        stats = {file.name: file.stat() for file in files if file.is_file()}
        marks = {name: f"{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}" for name, stat in stats.items()}
        return Source(str(folder), None, None, marks)

    def change_since(self, old: Source) -> str | None:
        new = self.describe(self.fetch())
        if new.model != old.model:
            return f"the model changed from {old.model} to {new.model}"
        changed = [name for name in new.files | old.files if new.files.get(name) != old.files.get(name)]
        return f"{', '.join(changed)} changed" if changed else None


@dataclass(frozen=True)
class HubModel:
    repository: str
    revision: str | None

    @property
    def name(self) -> str:
        return self.repository.rpartition("/")[2]

    def at_hand(self, file: str = "config.json") -> Path | None:
        found = huggingface_hub.try_to_load_from_cache(self.repository, file, revision=self.revision)
        return Path(found).parent if isinstance(found, str) else None

    def download(self, files: list[str]) -> Path:
        with self._explained():
            return Path(
                huggingface_hub.snapshot_download(self.repository, revision=self.revision, allow_patterns=files)
            )

    def fetch(self) -> Path:
        """The snapshot's folder, without the weights yet: an unsupported model is refused before they come."""
        return LocalModel(self.download(_SMALL_FILES)).fetch()

    def fetch_shards(self, folder: Path) -> list[Path]:
        for weights in _WEIGHT_FILES:
            names = _shard_names(folder, weights)
            if not all((folder / name).is_file() for name in names):
                with self._explained():
                    huggingface_hub.snapshot_download(self.repository, revision=folder.name, allow_patterns=names)
            if any((folder / name).is_file() for name in names):
                break
        return LocalModel(folder).fetch_shards(folder)

    def describe(self, folder: Path) -> Source:
        return Source(self.repository, self.revision, folder.name, {})

    def change_since(self, old: Source) -> str | None:
        """Judged from the hub's local cache alone, so that the answer is instant, and the same offline."""
        if old.model != self.repository:
            return f"the model changed from {old.model} to {self.repository}"
        if old.requested_revision != self.revision:
            return f"the revision changed from {old.requested_revision or 'main'} to {self.revision or 'main'}"
        if (snapshot := self.at_hand()) and snapshot.name != old.revision:
            return f"the model's commit changed from {old.revision} to {snapshot.name}"
        return None

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from huggingface_hub import errors  # Slow to import, and a cached compile never gets here.

        name = self.repository
        try:
            yield
        except errors.GatedRepoError as error:
            remedy = f"Accept its licence at https://huggingface.co/{name}, then run `hf auth login`"
            raise ModelError(f"{name} is gated. {remedy}") from error
        except errors.RevisionNotFoundError as error:
            raise ModelError(f"{name} has no revision {self.revision!r}. Check --revision") from error
        except errors.RepositoryNotFoundError as error:
            remedy = "Check the name, or run `hf auth login` if it is private"
            raise ModelError(f"{name} is not a folder, an alias or a model on the hub. {remedy}") from error
        except Exception as error:  # The hub's client also lets its HTTP library's errors through.
            cause = str(error.__cause__ or error).strip().partition("\n")[0][:160]
            remedy = "Check the name, the network and your access, or give a local folder"
            raise ModelError(f"{name} is not a folder, and cannot be downloaded ({cause}). {remedy}") from error


ModelSource = LocalModel | HubModel


def locate(model: str | Path, revision: str | None) -> ModelSource:
    path = Path(model).expanduser()
    if str(model) and path.is_dir():
        if revision:
            raise InputError(f"--revision applies to hub models, and {model} is a local folder. Drop it")
        return LocalModel(path.resolve())
    if path.is_file():
        raise ModelError(f"{model} is a file. Give the folder that holds config.json and the weights")
    if isinstance(model, Path) or not _HUB_ID.fullmatch(model):
        raise ModelError(f"there is no folder {str(model)!r}. Give a local folder, a hub id or an alias")
    return HubModel(ALIASES.get(model.lower(), model), revision)
