"""What a calibration has finished, kept beside the artifact until the compile succeeds."""

import shutil
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
from torch import Tensor

from qcompile.compiler.sources.checkpoint import Checkpoint
from qcompile.files import write_whole


class SavedWork:
    """A folder from which an interrupted calibration resumes.

    Each file appears whole or not at all. Work that was done for another `key` is discarded.
    """

    def __init__(self, folder: Path, key: bytes) -> None:
        self.folder = folder
        self._key = key
        self._key_file = folder / "key.json"
        if not self._key_file.is_file() or self._key_file.read_bytes() != key:
            shutil.rmtree(folder, ignore_errors=True)

    def once(self, name: str, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        """Return the tensors saved as `name`, computing and saving them first if there are none."""
        if not self._path(name).exists():
            self._save(name, compute())
        return safetensors.torch.load_file(self._path(name))

    @property
    def blocks_done(self) -> int:
        return len(self._block_files())

    def save_block(self, results: dict[str, Tensor], hidden: Tensor) -> None:
        """Save the next block's results and its output. Only the last block's output is kept."""
        index = self.blocks_done
        self._save(f"hidden-{index}", {"hidden": hidden.contiguous()})
        self._save(f"block-{index}", results)
        self._path(f"hidden-{index - 1}").unlink(missing_ok=True)

    def hidden(self) -> Tensor:
        """Read the last finished block's output."""
        path = self._path(f"hidden-{self.blocks_done - 1}")
        return safetensors.torch.load_file(path)["hidden"]

    def save_head(self, results: dict[str, Tensor]) -> None:
        self._save("head", results)

    def results(self) -> Checkpoint:
        """Return the results of all finished blocks, and of the head."""
        return Checkpoint([*self._block_files(), *self.folder.glob("head.safetensors")])

    def _save(self, name: str, tensors: dict[str, Tensor]) -> None:
        # The folder is made with its first file, so that a refused recipe leaves nothing behind.
        if not self._key_file.exists():
            self.folder.mkdir(exist_ok=True)
            write_whole(self._key_file, self._key)
        write_whole(self._path(name), safetensors.torch.save(tensors))

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"

    def _block_files(self) -> list[Path]:
        return sorted(self.folder.glob("block-*.safetensors"))
