"""Writes the weights file: each tensor is read, checked, quantized and packed a few rows at a time."""

import tempfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import iree.runtime as rt
import numpy as np
import torch
from numpy.typing import NDArray

from qcompile.compiler.quantization.rescaling import Rescaling
from qcompile.compiler.sources.checkpoint import Checkpoint
from qcompile.compiler.sources.parameters import Parameter
from qcompile.compiler.weights.codecs import FloatCodec, quantized_codec
from qcompile.compiler.weights.layout import PackedMatrix, QuantizedWeight
from qcompile.compiler.weights.rounding import quantize, rows_per_chunk
from qcompile.errors import CompileError, ModelError
from qcompile.progress import progress_bar
from qcompile.runtime.artifact.formats import WeightFormat


@dataclass(frozen=True)
class QuantizationPlan:
    """What is done to the tensors on their way into the weights file, besides rounding to the nearest."""

    find_rescaling: Callable[[], Rescaling] = Rescaling
    """Gives the `rescaling`. It may read every weight, so it is called late, once IREE is at work on the code."""
    calibrated: Checkpoint = field(default_factory=lambda: Checkpoint([]))
    """The entries that calibration has already quantized and packed."""

    @cached_property
    def rescaling(self) -> Rescaling:
        return self.find_rescaling()


def write_weights(path: Path, parameters: Collection[Parameter], plan: QuantizationPlan) -> None:
    """Write an IREE parameter archive with an entry for each parameter."""
    total_bytes = sum(parameter.bytes for parameter in parameters)
    bar = progress_bar("quantize", total_bytes, "B")
    # IREE writes an archive from sources that all exist at once, so they wait in a file and not in memory.
    with bar, tempfile.TemporaryFile(dir=path.parent) as spool:
        index = rt.ParameterIndex()
        handle = rt.FileHandle.wrap_fd(spool.fileno())
        for parameter in parameters:
            start = spool.tell()
            for chunk in _chunks(parameter, plan):
                written = spool.write(np.ascontiguousarray(chunk).view(np.uint8).data)
                bar.update(written)
            index.add_from_file_handle(parameter.name, handle, spool.tell() - start, offset=start)
        spool.flush()
        path.touch()  # IREE would create it with mode 0640, whatever the umask.
        try:
            index.create_archive_file(str(path))
        except (RuntimeError, ValueError, IndexError) as error:
            cause = str(error).partition("\n")[0]
            raise CompileError(f"cannot write {path.name} ({cause}). Check the free disk space") from error


def packed_codes(name: str, weight: QuantizedWeight, format: WeightFormat) -> NDArray[np.int32]:
    """Pack quantized rows of the matrix `name`, and refuse them if a scale has overflowed."""
    _check_range(name, weight.scale, format)
    return quantized_codec(format).pack(weight)


def _check_range(name: str, stored: np.ndarray, format: WeightFormat) -> None:
    if not np.isfinite(stored).all():
        raise ModelError(f"{name} has values too large for {format.precision}. Use --precision bf16 or fp32")


def _chunks(parameter: Parameter, plan: QuantizationPlan) -> Iterator[np.ndarray]:
    """Yield the content of the parameter's entry, in one or more pieces."""
    if parameter.name in plan.calibrated.shapes:
        yield plan.calibrated.read_any(parameter.name).numpy()
    elif not parameter.matrix:
        values = plan.rescaling.apply(parameter.name, parameter.values())
        yield values.flatten().view(torch.uint8).numpy()
    elif parameter.imported:
        yield from map(quantized_codec(parameter.matrix.format).pack, parameter.imported.chunks())
    else:
        yield from _rounded_chunks(parameter, parameter.matrix, plan.rescaling)


def _rounded_chunks(parameter: Parameter, matrix: PackedMatrix, rescaling: Rescaling) -> Iterator[np.ndarray]:
    """Rescale, round and pack a matrix, or each expert's in turn, a few rows at a time."""
    tensor = parameter.read()
    weights = tensor.unbind() if matrix.experts else (tensor,)
    chunk_rows = rows_per_chunk(matrix.inputs)
    for weight in weights:
        for first_row in range(0, matrix.outputs, chunk_rows):
            rows = weight[first_row : first_row + chunk_rows].float().contiguous()
            rows = rescaling.apply(parameter.name, rows, first_row)
            yield _packed_rows(parameter.name, rows, matrix.format)


def _packed_rows(name: str, rows: torch.Tensor, format: WeightFormat) -> np.ndarray:
    if format.is_quantized:
        return packed_codes(name, quantize(rows, format), format)
    packed = FloatCodec(format).pack(rows.numpy())
    _check_range(name, packed, format)
    return packed
