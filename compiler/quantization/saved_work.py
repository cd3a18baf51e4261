"""What a calibration has finished, kept beside the artifact until the compile succeeds."""

import shutil
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
from torch import Tensor

from qcompile.compiler.sources.checkpoint import Checkpoint
from qcompile.files import write_whole


class SavedWork:
    """Each file appears whole or not at all. Work that was done for another `key` is discarded."""

    def __init__(self, folder: Path, key: bytes) -> None:
        self.folder, self._key, self._key_file = folder, key, folder / "key.json"
        if not self._key_file.is_file() or self._key_file.read_bytes() != key:
            shutil.rmtree(folder, ignore_errors=True)

    def _save(self, name: str, tensors: dict[str, Tensor]) -> None:
        if not self._key_file.exists():  # Only now, so that a refused recipe leaves nothing behind.
            self.folder.mkdir(exist_ok=True)
            write_whole(self._key_file, self._key)
        write_whole(self._path(name), safetensors.torch.save(tensors))

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"

    def once(self, name: str, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        if not self._path(name).exists():
            self._save(name, compute())
        return safetensors.torch.load_file(self._path(name))

    def _blocks(self) -> list[Path]:
        return sorted(self.folder.glob("block-*.safetensors"))

    @property
    def blocks_done(self) -> int:
        return len(self._blocks())

    def save_block(self, results: dict[str, Tensor], hidden: Tensor) -> None:
        index = self.blocks_done
        self._save(f"hidden-{index}", {"hidden": hidden.contiguous()})
        self._save(f"block-{index}", results)
        self._path(f"hidden-{index - 1}").unlink(missing_ok=True)

    def hidden(self) -> Tensor:
        """The last finished block's output."""
        return safetensors.torch.load_file(self._path(f"hidden-{self.blocks_done - 1}"))["hidden"]

    def results(self) -> Checkpoint:
        return Checkpoint(self._blocks())
