"""Matches the tensors of transformers' model with those of a checkpoint."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from qcompile.compiler.checkpoint import Checkpoint, finite
from qcompile.compiler.imports.matrix import ImportedMatrix, import_matrix
from qcompile.compiler.imports.schemes import Scheme
from qcompile.compiler.layout import PackedMatrix
from qcompile.errors import ModelError


@dataclass(frozen=True)
class Parameter:
    """One entry of the weights file. It has the name that transformers gives the tensor."""

    name: str
    shape: tuple[int, ...]
    source: Callable[[], Tensor]
    matrix: PackedMatrix | None = None
    """None for a small tensor, which is stored as it is, in f32."""
    imported: ImportedMatrix | None = None

    @classmethod
    def of(cls, name: str, tensor: Tensor) -> "Parameter":
        return cls(name, tuple(tensor.shape), lambda: tensor)

    @property
    def bytes(self) -> int:
        return self.matrix.bytes if self.matrix else 4 * math.prod(self.shape)

    def read(self) -> Tensor:
        """In the checkpoint's own float type."""
        return finite(self.name, self.source())

    def values(self) -> Tensor:
        return self.read().float()


def meta_model(config: Any, attention: str) -> Any:
    """transformers' model, without weights."""
    try:
        with torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, attn_implementation=attention, trust_remote_code=False
            ).eval()
    except Exception as error:  # A bad value in the config surfaces as whatever Python makes of it.
        raise ModelError(f"transformers cannot build this model ({error!r}). Check its config.json") from error


def find_parameters(model: Any, checkpoint: Checkpoint, scheme: Scheme | None) -> dict[str, Parameter]:
    """By the name of the model's tensor. Tied tensors share one.

    A tied tensor may be saved under either name. If it is saved under both with different values, the two
    are not tied after all, as in transformers.
    """
    tensors = dict(model.named_parameters(remove_duplicate=False))

    def saved_as(name: str) -> str | None:
        names = (name, name.removeprefix(f"{model.base_model_prefix}."))
        return next((each for each in names if each in checkpoint.shapes), None)

    parameters: dict[str, Parameter] = {}
    aliases: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        if scheme and tensor.ndim == 2 and (imported := import_matrix(checkpoint, scheme, name, *tensor.shape)):
            parameters[name] = Parameter(name, tuple(tensor.shape), imported.dequantize, imported.matrix, imported)
        else:
            aliases.setdefault(id(tensor), []).append(name)
    imported_layers = tuple(name.removesuffix("weight") for name in parameters)
    if scheme and not parameters:
        raise ModelError(
            f"config.json says that this checkpoint is quantized ({scheme.method}), but it has no such tensors. "
            "Use the config that belongs to these weights"
        )

    for names in aliases.values():
        shape = tuple(tensors[names[0]].shape)
        saved = {name: source for name in names if (source := saved_as(name))}
        if not saved:
            hint = ', or set "tie_word_embeddings" to true if it is tied' if "head" in names[0] else ""
            raise ModelError(f"the checkpoint has no tensor {names[0]}. Use a complete checkpoint{hint}")
        for source in saved.values():
            checkpoint.check_shape(source, shape)
        first = next(iter(saved.values()))
        for name in names:
            tied = name not in saved or checkpoint.equal(first, saved[name])
            own_name, source = (names[0], first) if tied else (name, saved[name])
            parameters[name] = Parameter(own_name, shape, partial(checkpoint.read, source))

    used = {saved_as(name) for name in tensors}
    matrices = (name for name, shape in checkpoint.shapes.items() if len(shape) == 2)
    if unused := [name for name in matrices if name not in used and not name.startswith(imported_layers)]:
        message = "config.json has no use for %d matrices of the checkpoint, such as %s: they are left out"
        logging.getLogger("qcompile").warning(message, len(unused), unused[0])
    return {name: parameters[name] for name in tensors}
