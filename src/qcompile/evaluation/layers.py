"""Ranks an artifact's matrices by the error that they add."""

import logging
from pathlib import Path
from typing import TypedDict

import iree.runtime as rt
import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray

from qcompile.compiler.quantization.rescaling import Rescaling
from qcompile.compiler.quantization.sensitivity import added_divergence
from qcompile.compiler.weights.codecs import weight_codec
from qcompile.compiler.weights.layout import PackedMatrix
from qcompile.errors import ArtifactError, InputError
from qcompile.evaluation.reference import Reference
from qcompile.runtime.artifact.integrity import find_damage
from qcompile.runtime.artifact.manifest import RESCALING, Manifest


class LayerError(TypedDict):
    """One matrix in the ranking, as the JSON report gives it."""

    name: str
    precision: str
    bytes: int
    kl_divergence: float
    share: float
    """This matrix's fraction of the sum of all the matrices' divergences."""


class StoredMatrices:
    """Reads an artifact's matrices back as floats, in the source model's own scale.

    Only the scales within a calibrated expert are not undone.
    """

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        if damage := find_damage(manifest, folder, [RESCALING]):
            raise ArtifactError(f"{folder} is damaged: {damage}. Run `{manifest.compile_command(folder)}`")
        self.layers = {layer.name: layer for layer in manifest.model.layers}
        factors = safetensors.torch.load_file(folder / RESCALING) if RESCALING in manifest.files else {}
        self._rescaling = Rescaling(factors)
        self._path = folder / manifest.builds[0].weights
        index = rt.ParameterIndex()
        index.load(str(self._path))
        self._places = {name: (entry.file_storage[1], entry.length) for name, entry in index.items()}
        """Each entry's offset in the file, and its length."""

    def __getitem__(self, name: str) -> torch.Tensor:
        layer = self.layers[name]
        offset, length = self._places[name]
        packed = np.fromfile(self._path, np.uint8, length, offset=offset)
        matrix = PackedMatrix(layer.format, outputs=layer.outputs, inputs=layer.inputs)
        matrices = [weight_codec(layer.format).to_numpy(part, matrix) for part in np.split(packed, layer.experts or 1)]
        values = np.stack(matrices) if layer.experts else matrices[0]
        return self._rescaling.undo(name, torch.from_numpy(values))


def rank_layers(folder: Path, manifest: Manifest, reference: Reference, windows: NDArray[np.int64]) -> list[LayerError]:
    """Estimate the KL divergence that each matrix would cause alone on these tokens, and list the largest first."""
    stored = StoredMatrices(folder, manifest)
    originals = reference.parameters
    layers = {name: layer for name, layer in stored.layers.items() if not layer.experts}
    if stacks := len(stored.layers) - len(layers):
        logging.getLogger("qcompile").warning("--layers leaves out the %d stacks of experts", stacks)
    for name, layer in layers.items():
        shape = (layer.inputs, layer.outputs) if layer.is_transposed else (layer.outputs, layer.inputs)
        if name not in originals or originals[name].shape != shape:
            raise InputError(f"the reference model has no {name} of this shape. Drop --layers or --reference")

    def error_of(name: str, operand: torch.Tensor) -> torch.Tensor:
        original = originals[name].values()
        if layers[name].is_transposed:
            original = original.T
        return stored[name] - original

    errors = dict.fromkeys(layers, 0.0) | added_divergence(reference.model, torch.from_numpy(windows), layers, error_of)
    total = sum(errors.values()) or 1.0
    return [
        LayerError(
            name=name,
            precision=layers[name].format.precision,
            bytes=layers[name].bytes,
            kl_divergence=errors[name],
            share=errors[name] / total,
        )
        for name in sorted(errors, key=lambda name: -errors[name])
    ]
