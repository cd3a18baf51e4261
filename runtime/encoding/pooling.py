"""Turns the rows of each text into one vector, as sentence-transformers' modules do."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from qcompile.runtime.artifact.encoding import Activation, Dense, EncoderInfo, Pooling

Floats = NDArray[np.float32]

_ACTIVATIONS: dict[Activation, Callable[[Floats], Floats]] = {
    "identity": lambda values: values,
    "tanh": np.tanh,
    "sigmoid": lambda values: np.exp(-np.logaddexp(0, -values)),
}


def _pooled(rows: Floats, mode: Pooling, first_position: int) -> Floats:
    vector: Floats
    match mode:
        case "cls":
            vector = rows[0]
        case "lasttoken":
            vector = rows[-1]
        case "max":
            vector = rows.max(0)
        case "mean":
            vector = rows.sum(0) / len(rows)
        case "mean_sqrt_len_tokens":
            vector = rows.sum(0) / len(rows) ** 0.5
        case "weightedmean":
            weights = np.arange(len(rows), dtype=np.float32) + (first_position + 1)
            vector = np.average(rows, axis=0, weights=weights)
    return vector


def pool(rows: Floats, modes: Sequence[Pooling], skipped: int) -> Floats:
    """Pool one text's rows, but for the `skipped` ones of its prompt. The last row always counts."""
    skipped = min(skipped, len(rows) - 1)
    return np.concatenate([_pooled(rows[skipped:], mode, skipped) for mode in modes])


def normalized(vectors: Floats) -> Floats:
    unit_vectors: Floats = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
    return unit_vectors


def after_pooling(vectors: Floats, info: EncoderInfo, projections: Mapping[str, Floats]) -> Floats:
    """Apply the model's last layers to `[texts, width]`."""
    for index, layer in enumerate(info.layers):
        if isinstance(layer, Dense):
            products = vectors @ projections[f"{index}.weight"].T + projections[f"{index}.bias"]
            vectors = _ACTIVATIONS[layer.activation](products)
        else:
            vectors = normalized(vectors)
    return _ACTIVATIONS[info.activation](vectors)
