"""Reads a checkpoint's tensors one at a time, from safetensors or from PyTorch's `.bin` files."""

import hashlib
import pickle
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from qcompile.errors import ModelError

_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_fpw_module|_checkpoint_wrapped_module|_forward_module)\."
)
"""What torch.compile, FSDP, activation checkpointing and Lightning Fabric put into a name, at any depth."""
_OUTER_WRAPPERS = re.compile(r"^((module|pretrained_model)\.)+")
"""Those of DDP or DeepSpeed, and of TRL's value heads."""
_STATE_KEYS = ("state_dict", "model_state_dict", "model", "module")
"""Where a training script keeps the weights beside its optimizer's state."""


def _unwrapped(name: str) -> str:
    return _OUTER_WRAPPERS.sub("", _WRAPPERS.sub("", name))


class Checkpoint:
    """A file is mapped only while one of its tensors is alive, so memory follows the largest tensor."""

    def __init__(self, shards: list[Path], held: Mapping[str, torch.Tensor] | None = None) -> None:
        self.held = {_unwrapped(name): tensor for name, tensor in (held or {}).items()}
        """The tensors of a model in memory, which have the model's own names and shapes."""
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self.held.items()}
        self._places: dict[str, tuple[Path, str]] = {}
        """Each tensor's file, and the name that it has there."""
        self._unmapped: dict[Path, dict[str, torch.Tensor]] = {}
        for shard in shards:
            with _reading(shard):
                if shard.suffix == ".safetensors":
                    with safe_open(shard, "pt") as file:
                        shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
                else:
                    shapes = {name: tensor.shape for name, tensor in self._load_bin(shard).items()}
            for key, shape in shapes.items():
                self.shapes[_unwrapped(key)] = tuple(shape)
                self._places[_unwrapped(key)] = shard, key

    def read_any(self, name: str) -> torch.Tensor:
        if name in self.held:
            return self.held[name].cpu()
        shard, key = self._places[name]
        with _reading(shard):
            if shard.suffix == ".safetensors":
                with safe_open(shard, "pt") as file:
                    tensor: torch.Tensor = file.get_tensor(key)
            else:
                tensor = self._load_bin(shard)[key].detach()
        return tensor

    def read(self, name: str) -> torch.Tensor:
        """A tensor that must hold floats."""
        tensor = self.read_any(name)
        if tensor.dtype not in _FLOATS:
            raise ModelError(f"{name} is stored as {tensor.dtype}. Use a checkpoint in fp32, fp16 or bf16")
        return tensor

    def check_shape(self, name: str, expected: tuple[int, ...]) -> None:
        if self.shapes[name] != expected:
            raise ModelError(
                f"{name} has shape {list(self.shapes[name])}, but config.json implies {list(expected)}. "
                "Use the config that belongs to these weights"
            )

    def _load_bin(self, shard: Path) -> dict[str, torch.Tensor]:
        if shard in self._unmapped:
            return self._unmapped[shard]
        mappable = zipfile.is_zipfile(shard)
        # weights_only reads tensors and plain containers, and refuses any pickle that would run code.
        content = torch.load(shard, map_location="cpu", weights_only=True, mmap=mappable)
        if not isinstance(content, dict):
            raise ValueError("it holds no dictionary of tensors")
        content = next((content[key] for key in _STATE_KEYS if isinstance(content.get(key), dict)), content)
        tensors = {name: value for name, value in content.items() if isinstance(value, torch.Tensor)}
        if not mappable:  # The format from before PyTorch 1.6 can only be read whole: keep one such shard.
            self._unmapped = {shard: tensors}
        return tensors


def digest_of(text: str, tensors: Iterable[torch.Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for tensor in tensors:
        digest.update(tensor.flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def finite(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.numel() and tensor.is_floating_point() and not all(map(torch.isfinite, torch.aminmax(tensor))):
        raise ModelError(f"{name} contains NaN or infinity. The checkpoint is damaged: use another copy")
    return tensor


@contextmanager
def _reading(shard: Path) -> Iterator[None]:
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
