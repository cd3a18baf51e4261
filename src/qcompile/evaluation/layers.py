"""Ranks an artifact's matrices by the error that they add."""

import logging
from pathlib import Path
from typing import Any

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


class StoredMatrices:
    """Reads an artifact's matrices back as floats, in the source model's own scale."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        if damage := find_damage(manifest, folder, [RESCALING]):
            raise ArtifactError(f"{folder} is damaged: {damage}. Run `{manifest.compile_command(folder)}`")
        self.layers = {layer.name: layer for layer in manifest.model.layers}
        self._rescaling = Rescaling(
            safetensors.torch.load_file(folder / RESCALING) if RESCALING in manifest.files else {}
        )
        self._path, index = folder / manifest.builds[0].weights, rt.ParameterIndex()
        index.load(str(self._path))
        self._places = {name: (entry.file_storage[1], entry.length) for name, entry in index.items()}

    def __getitem__(self, name: str) -> torch.Tensor:
        layer, (offset, length) = self.layers[name], self._places[name]
        packed = np.fromfile(self._path, np.uint8, length, offset=offset)
        matrix = PackedMatrix(layer.format, layer.outputs, layer.inputs)
        values = torch.from_numpy(weight_codec(layer.format).to_numpy(packed, matrix))
        return self._rescaling.apply(name, values, power=-1)


def rank_layers(
    folder: Path, manifest: Manifest, reference: Reference, windows: NDArray[np.int64]
) -> list[dict[str, Any]]:
    stored, originals = StoredMatrices(folder, manifest), reference.parameters
    if experts := [name for name, layer in stored.layers.items() if layer.experts]:
        logging.getLogger("qcompile").warning("--layers leaves out the %d stacks of experts", len(experts))
    sources = {name: originals.get(name) for name in stored.layers if name not in experts}
    for name, source in sources.items():
        layer = stored.layers[name]
        if not source or source.shape[:: -1 if layer.is_transposed else 1] != (layer.outputs, layer.inputs):
            raise InputError(f"the reference model has no {name} of this shape. Drop --layers or --reference")

    def error_of(name: str) -> torch.Tensor:
        original = originals[name].values()
        return stored[name] - (original.T if stored.layers[name].is_transposed else original)

    errors = added_divergence(reference.model, torch.from_numpy(windows), sources, error_of)
    total = sum(errors.values()) or 1.0
    return [
        {
            "name": name,
            "precision": stored.layers[name].format.precision,
            "bytes": stored.layers[name].bytes,
            "kl_divergence": errors[name],
            "share": errors[name] / total,
        }
        for name in sorted(errors, key=lambda name: -errors[name])
    ]
