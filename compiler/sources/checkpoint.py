"""Reads a checkpoint's tensors one at a time, from safetensors or from PyTorch's `.bin` files."""

import hashlib
import pickle
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from qcompile.errors import ModelError

_FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_fpw_module|_checkpoint_wrapped_module|_forward_module)\."
)
"""What torch.compile, FSDP, activation checkpointing and Lightning Fabric put into a name, at any depth."""
_OUTER_WRAPPERS = re.compile(r"^((module|pretrained_model)\.)+")
"""What DDP, DeepSpeed and TRL's value heads put in front of a name."""
_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "module")
"""The keys under which a training script keeps the weights beside its optimizer's state."""


class _Location(NamedTuple):
    shard: Path
    key: str
    """The tensor's name in that file, wrappers included."""


class Checkpoint:
    """The tensors of some shards, or of a model in memory, by their names without training wrappers.

    A file is mapped only while one of its tensors is alive, so memory follows the largest tensor.
    """

    def __init__(self, shards: list[Path], held: Mapping[str, Tensor] | None = None) -> None:
        self.held = {_unwrapped(name): tensor for name, tensor in (held or {}).items()}
        """The tensors of a model in memory, which have the model's own names and shapes."""
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self.held.items()}
        self._locations: dict[str, _Location] = {}
        self._legacy_shard: dict[Path, dict[str, Tensor]] = {}
        """The last shard read that is in the format from before PyTorch 1.6, which can only be read whole."""
        for shard in shards:
            for key, shape in self._shapes_in(shard).items():
                name = _unwrapped(key)
                self.shapes[name] = tuple(shape)
                self._locations[name] = _Location(shard, key)

    def read_any(self, name: str) -> Tensor:
        """Read a tensor of any dtype."""
        if name in self.held:
            return self.held[name].cpu()
        shard, key = self._locations[name]
        with _reading(shard):
            if shard.suffix != ".safetensors":
                return self._load_bin(shard)[key].detach()
            with safe_open(shard, "pt") as file:
                tensor: Tensor = file.get_tensor(key)
        return tensor

    def read(self, name: str) -> Tensor:
        """Read a tensor that must hold floats."""
        tensor = self.read_any(name)
        if tensor.dtype not in _FLOAT_DTYPES:
            raise ModelError(f"{name} is stored as {tensor.dtype}. Use a checkpoint in fp32, fp16 or bf16")
        return tensor

    def check_shape(self, name: str, expected: tuple[int, ...]) -> None:
        """Refuse a tensor whose shape is not the one that the config implies."""
        if self.shapes[name] != expected:
            raise ModelError(
                f"{name} has shape {list(self.shapes[name])}, but config.json implies {list(expected)}. "
                "Use the config that belongs to these weights"
            )

    def _shapes_in(self, shard: Path) -> dict[str, Sequence[int]]:
        with _reading(shard):
            if shard.suffix != ".safetensors":
                return {key: tensor.shape for key, tensor in self._load_bin(shard).items()}
            with safe_open(shard, "pt") as file:
                return {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118

    def _load_bin(self, shard: Path) -> dict[str, Tensor]:
        if shard in self._legacy_shard:
            return self._legacy_shard[shard]
        is_mappable = zipfile.is_zipfile(shard)
        # weights_only reads tensors and plain containers, and refuses any pickle that would run code.
        content = torch.load(shard, map_location="cpu", weights_only=True, mmap=is_mappable)
        if not isinstance(content, dict):
            raise ValueError("it holds no dictionary of tensors")
        for key in _STATE_DICT_KEYS:
            if isinstance(content.get(key), dict):
                content = content[key]
                break
        tensors = {name: value for name, value in content.items() if isinstance(value, Tensor)}
        if not is_mappable:
            self._legacy_shard = {shard: tensors}
        return tensors


def digest_of(text: str, tensors: Iterable[Tensor]) -> str:
    """Return the SHA-256 of `text` followed by the tensors' bytes."""
    digest = hashlib.sha256(text.encode())
    for tensor in tensors:
        tensor_bytes = tensor.flatten().contiguous().view(torch.uint8)
        digest.update(tensor_bytes.numpy().data)
    return digest.hexdigest()


def finite(name: str, tensor: Tensor) -> Tensor:
    """Return `tensor`, or refuse it if it contains NaN or infinity."""
    if tensor.numel() and tensor.is_floating_point():
        least, greatest = torch.aminmax(tensor)
        if not (least.isfinite() and greatest.isfinite()):
            raise ModelError(f"{name} contains NaN or infinity. The checkpoint is damaged: use another copy")
    return tensor


def _unwrapped(name: str) -> str:
    return _OUTER_WRAPPERS.sub("", _WRAPPERS.sub("", name))


@contextmanager
def _reading(shard: Path) -> Iterator[None]:
    """Turn what the libraries raise on a bad file into a `ModelError`."""
    try:
        yield
    except pickle.UnpicklingError as error:
        raise ModelError(
            f"{shard} is damaged, or holds pickled objects besides tensors, which qcompile does not run. "
            "Use a safetensors copy of the model"
        ) from error
    except (SafetensorError, OSError, RuntimeError, ValueError, EOFError, LookupError) as error:
        cause = str(error).partition("\n")[0][:120]
        raise ModelError(f"{shard} is truncated or damaged ({cause}). Download or copy it again") from error
