"""Writes the weights file: each tensor is read, checked, quantized and packed a few rows at a time."""

import tempfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import iree.runtime as rt
import numpy as np
import torch
from numpy.typing import NDArray

from qcompile.compiler.quantization.rescaling import Rescaling
from qcompile.compiler.sources.checkpoint import Checkpoint
from qcompile.compiler.sources.parameters import Parameter
from qcompile.compiler.weights.layout import QuantizedWeight, pack_float, pack_quantized
from qcompile.compiler.weights.rounding import quantize, rows_per_chunk
from qcompile.errors import CompileError, ModelError
from qcompile.progress import progress_bar
from qcompile.runtime.artifact.formats import WeightFormat


@dataclass(frozen=True)
class QuantizationPlan:
    rescaling: Rescaling
    calibrated: Checkpoint = field(default_factory=lambda: Checkpoint([]))
    """Entries that are ready to be stored."""


def write_weights(path: Path, parameters: Collection[Parameter], plan: QuantizationPlan) -> None:
    bar = progress_bar("quantize", sum(each.bytes for each in parameters), "B")
    # IREE writes an archive from sources that all exist at once, so they wait in a file and not in memory.
    with bar, tempfile.TemporaryFile(dir=path.parent) as spool:
        index, handle = rt.ParameterIndex(), rt.FileHandle.wrap_fd(spool.fileno())
        for parameter in parameters:
            start = spool.tell()
            for chunk in _chunks(parameter, plan):
                bar.update(spool.write(np.ascontiguousarray(chunk).view(np.uint8).data))
            index.add_from_file_handle(parameter.name, handle, spool.tell() - start, offset=start)
        spool.flush()
        path.touch()  # IREE would create it with mode 0640, whatever the umask.
        try:
            index.create_archive_file(str(path))
        except (RuntimeError, ValueError, IndexError) as error:
            cause = str(error).partition("\n")[0]
            raise CompileError(f"cannot write {path.name} ({cause}). Check the free disk space") from error


def _check_range(name: str, stored: NDArray[Any], format: WeightFormat) -> NDArray[Any]:
    if not np.isfinite(stored).all():
        raise ModelError(f"{name} has values too large for {format.precision}. Use --precision bf16 or fp32")
    return stored


def packed_codes(name: str, weight: QuantizedWeight, format: WeightFormat) -> NDArray[np.int32]:
    _check_range(name, weight.scale, format)
    return pack_quantized(weight, format)


def _chunks(parameter: Parameter, plan: QuantizationPlan) -> Iterator[NDArray[Any]]:
    name, matrix = parameter.name, parameter.matrix
    if name in plan.calibrated.shapes:
        yield plan.calibrated.read_any(name).numpy()
    elif not matrix:
        yield plan.rescaling.apply(name, parameter.values()).flatten().view(torch.uint8).numpy()
    elif parameter.imported:
        yield pack_quantized(parameter.imported.read(), matrix.format)
    else:
        tensor, format, step = parameter.read(), matrix.format, rows_per_chunk(matrix.inputs)
        for own, first in product(tensor if matrix.experts else [tensor], range(0, matrix.outputs, step)):
            rows = plan.rescaling.apply(name, own[first : first + step].float().contiguous(), first)
            if format.is_quantized:
                yield packed_codes(name, quantize(rows, format), format)
            else:
                yield _check_range(name, pack_float(rows.numpy(), format), format)
