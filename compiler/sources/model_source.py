"""Finds a model's files, in a local folder or on the Hugging Face hub."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import huggingface_hub

from qcompile.aliases import ALIASES
from qcompile.errors import InputError, ModelError
from qcompile.files import read_json_object
from qcompile.runtime.artifact.manifest import Source

VOCABULARY_FILES = (
    *("tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json", "vocab.txt"),
    *("spiece.model", "sentencepiece.bpe.model"),
)
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    *("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja", "chat_template.json", "processor_config.json"),
)
"""Names and glob patterns."""
_SMALL_FILES = [
    *("config.json", "generation_config.json", "quantize_config.json", "quant_config.json", "adapter_config.json"),
    *TOKENIZER_FILES,
    *("model.safetensors.index.json", "pytorch_model.bin.index.json"),
]
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_TRAINING_STATES = {
    "*.distcp": "FSDP's sharded state. Merge it with `accelerate merge-weights`",
    "pytorch_model_fsdp_0": "FSDP's sharded state. Merge it with `accelerate merge-weights`",
    "pytorch_model_fsdp.bin": "FSDP's full state. Rename it to pytorch_model.bin",
    "global_step*": "DeepSpeed's state. Convert it with the zero_to_fp32.py that DeepSpeed saves",
    "adapter_model.*": "only an adapter. Name its model, and add --lora",
}
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def files_in(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in sorted(folder.glob(pattern)) if path.is_file()]


def copy_tokenizer_files(source: Path, target: Path) -> None:
    for path in files_in(source, TOKENIZER_FILES):
        copied = target / path.relative_to(source)
        copied.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copied)


def _indexed_shards(folder: Path, weights: str) -> list[str]:
    index = folder / f"{weights}.index.json"
    if not index.is_file():
        return []
    shards = read_json_object(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise ModelError(f"{index} has no usable weight_map. Download or copy it again")
    return sorted(set(shards.values()))


def _shard_pattern(weights: str) -> str:
    return weights.replace(".", "-*-of-*.")


def _find_shards(folder: Path, weights: str) -> list[Path]:
    """Find the whole file, or else the index's shards, or else the one full set of numbered shards.

    An index that names no file of the folder is left over from an earlier save.
    """
    if (folder / weights).is_file():
        return [folder / weights]
    indexed = [folder / name for name in _indexed_shards(folder, weights)]
    if any(shard.is_file() for shard in indexed):
        return indexed
    numbered = files_in(folder, [_shard_pattern(weights)])
    totals = {shard.stem.rpartition("-")[2].lstrip("0") for shard in numbered}
    if numbered and totals != {str(len(numbered))}:
        raise ModelError(
            f"{folder} has shards such as {numbered[0].name}, but neither one full set of them nor an index that "
            "names them. Download or copy it again"
        )
    return numbered


def _weight_patterns(folder: Path) -> Iterator[list[str]]:
    """What to ask the hub for, until it has some of it."""
    for weights in _WEIGHT_FILES:
        yield [weights]
        if indexed := _indexed_shards(folder, weights):
            yield indexed
        yield [_shard_pattern(weights)]
    if (folder / "quantize_config.json").is_file():
        yield ["gptq_model-*"]


def _missing_weights(folder: Path) -> ModelError:
    for weights in _WEIGHT_FILES:
        if indexed := _indexed_shards(folder, weights):
            return ModelError(f"{folder} lacks the shard {indexed[0]}. Download or copy it again")
    for pattern, advice in _TRAINING_STATES.items():
        if any(folder.glob(pattern)):
            return ModelError(f"{folder} has no weights that transformers loads: it holds {advice}")
    return ModelError(f"{folder} has no weights. It needs {' or '.join(_WEIGHT_FILES)}, whole or sharded")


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
            shards = _find_shards(folder, weights)
            if missing := [shard.name for shard in shards if not shard.is_file()]:
                raise ModelError(f"{folder} lacks the shard {missing[0]}. Download or copy it again")
            if shards:
                return shards
        if (folder / "quantize_config.json").is_file() and len(named := files_in(folder, ["gptq_model-*"])) == 1:
            return named  # AutoGPTQ names its file after the settings.
        raise _missing_weights(folder)

    def describe(self, folder: Path) -> Source:
        files = [*files_in(folder, _SMALL_FILES), *self.fetch_shards(folder)]
        # The change time also catches a file that was replaced and given its old modification time.
        stats = {os.path.relpath(file, folder): file.stat() for file in files}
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
        snapshot = replace(self, revision=folder.name)
        for patterns in _weight_patterns(folder):
            if not all((folder / name).is_file() for name in patterns):
                snapshot.download(patterns)
            if files_in(folder, patterns):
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
