"""Finds a model, in a local folder, in a GGUF file or on the Hugging Face hub."""

import glob
import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import huggingface_hub
import msgspec
import platformdirs

from qcompile.aliases import ALIASES
from qcompile.compiler.sources.gguf import names
from qcompile.compiler.sources.model_files import SMALL_FILES, files_in, find_shards, weight_patterns
from qcompile.errors import InputError, ModelError
from qcompile.files import write_whole
from qcompile.runtime.artifact.manifest import Source

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_TAG = re.compile(r"\w[\w.-]*")


@dataclass(frozen=True)
class LocalModel:
    """A model in a folder, as `save_pretrained` writes it."""

    folder: Path
    revision = None

    @property
    def name(self) -> str:
        return self.folder.name

    def at_hand(self) -> Path | None:
        """Return the folder if it has a config."""
        return self.folder if (self.folder / "config.json").is_file() else None

    def fetch(self) -> Path:
        """Return the folder with the config and the tokenizer, or refuse a folder without a config."""
        if self.at_hand():
            return self.folder
        if (self.folder / "adapter_config.json").is_file():
            remedy = "It is an adapter: name its model, and add --lora"
        elif models := names.models_among(path.name for path in self.folder.iterdir()):
            remedy = f"Give one of its GGUF files, such as {self.folder / models[0]}"
        else:
            remedy = "Give a folder that `save_pretrained` wrote"
        raise ModelError(f"{self.folder} has no config.json. {remedy}")

    def fetch_shards(self, folder: Path) -> list[Path]:
        """Return the files with the weights. `folder` is the result of `fetch`."""
        return find_shards(folder)

    def describe(self, folder: Path) -> Source:
        """Identify the model for the manifest, by the size and the times of each of its files."""
        return _local_source(folder, [*files_in(folder, SMALL_FILES), *find_shards(folder)], inside=folder)

    def change_since(self, old: Source) -> str | None:
        """Say how the model differs from `old`, or return None if it does not."""
        return _local_change(old, self.describe(self.fetch()))


@dataclass(frozen=True)
class LocalGguf:
    """A model in a GGUF file. Its config and its tokenizer are written out as a folder, in the user's cache."""

    path: Path
    """The file, or its first part."""
    revision = None

    @property
    def name(self) -> str:
        return names.model_name(self.path.name)

    @property
    def _parts(self) -> list[Path]:
        parts = [self.path.with_name(name) for name in names.part_names(self.path.name)]
        for part in parts:
            if not part.is_file():
                raise ModelError(f"{self.path.parent} lacks the part {part.name}. Download or copy it again")
        return parts

    @property
    def _source(self) -> Source:
        return _local_source(self.path, self._parts, inside=self.path.parent)

    @property
    def _folder(self) -> Path:
        return (
            platformdirs.user_cache_path("qcompile") / "gguf" / hashlib.sha256(repr(self._source).encode()).hexdigest()
        )

    def at_hand(self) -> Path | None:
        return LocalModel(self._folder).at_hand()

    def fetch(self) -> Path:
        """Write the folder with the config and the tokenizer, and return it."""
        from qcompile.compiler.sources.gguf.config import config_of  # These import torch.
        from qcompile.compiler.sources.gguf.reader import GgufFile
        from qcompile.compiler.sources.gguf.tokenizer import tokenizer_files

        file = GgufFile(self._parts)
        config = json.dumps(config_of(file))
        folder = self._folder
        files = tokenizer_files(file) | {"config.json": config}  # The config is last, and shows that all are there.
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            write_whole(folder / name, text.encode())
        return folder

    def fetch_shards(self, folder: Path) -> list[Path]:
        return self._parts

    def describe(self, folder: Path) -> Source:
        return self._source

    def change_since(self, old: Source) -> str | None:
        return _local_change(old, self._source)


def _local_source(model: Path, files: list[Path], inside: Path) -> Source:
    fingerprints = {}
    for file in files:
        stat = file.stat()
        # The change time also catches a file that was replaced and given its old modification time.
        fingerprints[os.path.relpath(file, inside)] = f"{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"
    return Source(model=str(model), requested_revision=None, revision=None, files=fingerprints)


def _local_change(old: Source, new: Source) -> str | None:
    if new.model != old.model:
        return f"the model changed from {old.model} to {new.model}"
    changed = [name for name in new.files | old.files if new.files.get(name) != old.files.get(name)]
    return f"{', '.join(changed)} changed" if changed else None


@dataclass(frozen=True)
class HubModel:
    """A model on the hub. Its files go to the hub's local cache, in a snapshot folder named after the commit."""

    repository: str
    revision: str | None

    @property
    def name(self) -> str:
        return self.repository.rpartition("/")[2]

    def at_hand(self, file: str = "config.json") -> Path | None:
        """Return the snapshot's folder if `file` is already cached. This never uses the network."""
        cached = huggingface_hub.try_to_load_from_cache(self.repository, file, revision=self.revision)
        return Path(cached).parent if isinstance(cached, str) else None

    def download(self, files: list[str]) -> Path:
        """Download the files that match these glob patterns, and return the snapshot's folder."""
        with self._explained():
            folder = huggingface_hub.snapshot_download(self.repository, revision=self.revision, allow_patterns=files)
            return Path(folder)

    def fetch(self) -> Path:
        """Download the config and the tokenizer, and return the snapshot's folder.

        The weights are left for `fetch_shards`, so that an unsupported model is refused before they come.
        """
        folder = self.download(list(SMALL_FILES))
        if not LocalModel(folder).at_hand() and (models := names.models_among(self.files())):
            example = names.model_name(models[0]).rpartition("-")[2]
            raise ModelError(f"{self.repository} has only GGUF files. Choose one, as in {self.repository}:{example}")
        return LocalModel(folder).fetch()

    def files(self) -> list[str]:
        """Ask the hub for the names of the repository's files."""
        with self._explained():
            return huggingface_hub.list_repo_files(self.repository, revision=self.revision)

    def snapshot(self) -> Path | None:
        """Return the snapshot's folder if any of its files is cached. This never uses the network."""
        repository = Path(huggingface_hub.constants.HF_HUB_CACHE, f"models--{self.repository.replace('/', '--')}")
        reference = repository / "refs" / (self.revision or "main")
        folder = repository / "snapshots" / (reference.read_text() if reference.is_file() else self.revision or "main")
        return folder if folder.is_dir() else None

    def fetch_shards(self, folder: Path) -> list[Path]:
        """Download the weights of the commit that `fetch` got, in the first form that the hub has them."""
        same_commit = replace(self, revision=folder.name)
        for patterns in weight_patterns(folder):
            if not all((folder / name).is_file() for name in patterns):
                same_commit.download(patterns)
            if files_in(folder, patterns):
                break
        return find_shards(folder)

    def describe(self, folder: Path) -> Source:
        """Identify the model for the manifest, by its commit."""
        return Source(model=self.repository, requested_revision=self.revision, revision=folder.name, files={})

    def change_since(self, old: Source) -> str | None:
        """Say how the model differs from `old`, or return None if it does not.

        Only the hub's local cache is asked, so that the answer is instant, and the same offline.
        """
        if old.model != self.repository:
            return f"the model changed from {old.model} to {self.repository}"
        if old.requested_revision != self.revision:
            return f"the revision changed from {old.requested_revision or 'main'} to {self.revision or 'main'}"
        snapshot = self.snapshot()
        if snapshot and snapshot.name != old.revision:
            return f"the model's commit changed from {old.revision} to {snapshot.name}"
        return None

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Turn the errors of the hub's client into `ModelError`s with a remedy."""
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


@dataclass(frozen=True)
class HubGguf:
    """One of the GGUF files of a repository on the hub, as in `ORG/REPO:Q4_K_M`."""

    hub: HubModel
    tag: str

    @property
    def name(self) -> str:
        return f"{self.hub.name}-{names.model_name(self.tag)}"

    @property
    def revision(self) -> str | None:
        return self.hub.revision

    def _cached(self) -> LocalGguf | None:
        snapshot = self.hub.snapshot()
        found = names.with_tag(map(str, snapshot.rglob("*")), self.tag) if snapshot else []
        is_whole = len(found) == 1 and all(Path(part).is_file() for part in names.part_names(found[0]))
        return LocalGguf(Path(found[0])) if is_whole else None

    def _file(self) -> LocalGguf:
        """Download the file, unless it is cached."""
        if cached := self._cached():
            return cached
        chosen = names.choose(self.hub.files(), self.tag, self.hub.repository)
        return LocalGguf(self.hub.download([glob.escape(part) for part in names.part_names(chosen)]) / chosen)

    def at_hand(self) -> Path | None:
        cached = self._cached()
        return cached.at_hand() if cached else None

    def fetch(self) -> Path:
        return self._file().fetch()

    def fetch_shards(self, folder: Path) -> list[Path]:
        return self._file().fetch_shards(folder)

    def describe(self, folder: Path) -> Source:
        snapshot = self.hub.snapshot()
        commit = snapshot.name if snapshot else None
        model = f"{self.hub.repository}:{self.tag}"
        return Source(model=model, requested_revision=self.revision, revision=commit, files={})

    def change_since(self, old: Source) -> str | None:
        repository, _, tag = old.model.rpartition(":")
        if tag.lower() != self.tag.lower():
            return f"the model changed from {old.model} to {self.hub.repository}:{self.tag}"
        return self.hub.change_since(msgspec.structs.replace(old, model=repository))


ModelSource = LocalModel | HubModel | LocalGguf | HubGguf


def locate(model: str | Path, revision: str | None) -> ModelSource:
    """Decide whether `model` names a folder, a GGUF file, an alias or a hub id. Nothing is downloaded."""
    path = Path(model).expanduser()
    if str(model) and path.exists() and revision:
        kind = "folder" if path.is_dir() else "file"
        raise InputError(f"--revision applies to hub models, and {model} is a local {kind}. Drop it")
    if str(model) and path.is_dir():
        return LocalModel(path.resolve())
    if path.is_file():
        if not names.is_gguf(path):
            raise ModelError(f"{model} is a file, but not GGUF. Give the folder that holds config.json and the weights")
        # A link keeps its own name, as in the hub's cache, since the other parts are found by that.
        return LocalGguf(path.parent.resolve() / names.part_names(path.name)[0])
    repository, colon, tag = str(model).partition(":")
    if path.suffix.lower() == ".gguf" and not colon:
        raise ModelError(f"there is no file {str(model)!r}. Check its path, or for one on the hub give ORG/REPO:Q4_K_M")
    if isinstance(model, Path) or not _HUB_ID.fullmatch(repository) or (colon and not _TAG.fullmatch(tag)):
        raise ModelError(f"there is no folder {str(model)!r}. Give a local folder, a hub id or an alias")
    hub = HubModel(ALIASES.get(repository.lower(), repository), revision)
    return HubGguf(hub, tag) if tag else hub
