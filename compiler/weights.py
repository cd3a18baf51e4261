"""Writes the weights file: each tensor is read, checked, quantized and packed a few rows at a time."""

import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import iree.runtime as rt
import numpy as np
import torch
from numpy.typing import NDArray
from tqdm import tqdm

from qcompile.compiler.checkpoint import Checkpoint
from qcompile.compiler.layout import ROW_PADDING, PackedMatrix, pack_float, pack_quantized
from qcompile.compiler.quantize import quantize
from qcompile.compiler.skeleton import Parameter
from qcompile.errors import CompileError, ModelError

_WEIGHTS_PER_CHUNK = 2**19  # Small enough for the temporaries to stay in the CPU's cache.


def write_weights(path: Path, parameters: list[Parameter], checkpoint: Checkpoint) -> dict[str, int]:
    """Returns the bytes stored for each parameter."""
    sizes = {}
    total = sum(each.matrix.outputs * each.matrix.inputs for each in parameters if each.matrix)
    announcing = logging.getLogger("qcompile").isEnabledFor(logging.INFO)
    bar = tqdm(
        total=total,
        desc="quantize",
        unit=" weights",
        unit_scale=True,
        leave=False,
        disable=None if announcing else True,
    )
    # IREE writes an archive from sources that all exist at once, so they wait in a file and not in memory.
    with bar, tempfile.TemporaryFile(dir=path.parent) as spool:
        index, handle = rt.ParameterIndex(), rt.FileHandle.wrap_fd(spool.fileno())
        for parameter in parameters:
            start = spool.tell()
            tensor = checkpoint.read(parameter.source) if isinstance(parameter.source, str) else parameter.source
            if parameter.matrix:
                for chunk in _packed_chunks(parameter.name, tensor, parameter.matrix):
                    spool.write(chunk.view(np.uint8).data)
                bar.update(tensor.numel())
            else:
                spool.write(_finite(parameter.name, tensor).numpy().tobytes())
            sizes[parameter.name] = spool.tell() - start
            index.add_from_file_handle(parameter.name, handle, sizes[parameter.name], offset=start)
        spool.flush()
        try:
            index.create_archive_file(str(path))
        except (RuntimeError, ValueError, IndexError) as error:
            cause = str(error).partition("\n")[0]
            raise CompileError(f"cannot write {path.name} ({cause}). Check the free disk space") from error
    return sizes


def _finite(name: str, tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.float().contiguous()
    if not all(map(torch.isfinite, torch.aminmax(tensor))):
        raise ModelError(f"{name} contains NaN or infinity. The checkpoint is damaged: use another copy")
    return tensor


def _packed_chunks(name: str, tensor: torch.Tensor, matrix: PackedMatrix) -> Iterator[NDArray[Any]]:
    format = matrix.format
    for rows in torch.split(tensor, max(1, _WEIGHTS_PER_CHUNK // matrix.inputs // ROW_PADDING) * ROW_PADDING):
        rows = _finite(name, rows)
        if format.is_quantized:
            quantized = quantize(rows, format)
            packed, stored_floats = pack_quantized(quantized, format), quantized.scale
        else:
            packed = stored_floats = pack_float(rows.numpy(), format)
        if not np.isfinite(stored_floats).all():
            raise ModelError(f"{name} has values too large for {format.precision}. Use --precision bf16 or fp32")
        yield packed
