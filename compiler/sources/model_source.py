"""Finds a model, in a local folder or on the Hugging Face hub."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import huggingface_hub

from qcompile.aliases import ALIASES
from qcompile.compiler.sources.model_files import SMALL_FILES, files_in, find_shards, weight_patterns
from qcompile.errors import InputError, ModelError
from qcompile.runtime.artifact.manifest import Source

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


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
        else:
            remedy = "Give a folder that `save_pretrained` wrote"
        raise ModelError(f"{self.folder} has no config.json. {remedy}")

    def fetch_shards(self, folder: Path) -> list[Path]:
        """Return the files with the weights. `folder` is the result of `fetch`."""
        return find_shards(folder)

    def describe(self, folder: Path) -> Source:
        """Identify the model for the manifest, by the size and the times of each of its files."""
        fingerprints = {}
        for file in [*files_in(folder, SMALL_FILES), *find_shards(folder)]:
            stat = file.stat()
            # The change time also catches a file that was replaced and given its old modification time.
            fingerprints[os.path.relpath(file, folder)] = f"{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"
        return Source(model=str(folder), requested_revision=None, revision=None, files=fingerprints)

    def change_since(self, old: Source) -> str | None:
        """Say how the model differs from `old`, or return None if it does not."""
        new = self.describe(self.fetch())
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
        return LocalModel(folder).fetch()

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
        snapshot = self.at_hand()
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


ModelSource = LocalModel | HubModel


def locate(model: str | Path, revision: str | None) -> ModelSource:
    """Decide whether `model` names a folder, an alias or a hub id. Nothing is downloaded."""
    path = Path(model).expanduser()
    if str(model) and path.is_dir():
        if revision:
            raise InputError(f"--revision applies to hub models, and {model} is a local folder. Drop it")
        return LocalModel(path.resolve())
    if path.is_file():
        raise ModelError(f"{model} is a file. Give the folder that holds config.json and the weights")
    if isinstance(model, Path) or not _HUB_ID.fullmatch(model):
        raise ModelError(f"there is no folder {str(model)!r}. Give a local folder, a hub id or an alias")
    repository = ALIASES.get(model.lower(), model)
    return HubModel(repository, revision)
