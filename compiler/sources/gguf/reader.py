"""A GGUF model's metadata and tensors, from one file or from the parts of a split one."""

import math
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as GgmlType
from torch import Tensor
from transformers.integrations.gguf import read_gguf_metadata

from qcompile.compiler.sources.gguf.blocks import Bytes
from qcompile.errors import ModelError, first_line
from qcompile.files import JsonObject, JsonValue

_FLOAT_DTYPES = {GgmlType.F32: torch.float32, GgmlType.F16: torch.float16, GgmlType.BF16: torch.bfloat16}
_TEXT_ARRAYS = ("tokenizer.ggml.tokens", "tokenizer.ggml.merges")
_WEIGHTS_AT_ONCE = 2**22
_REQUIRED = object()


@dataclass(frozen=True)
class GgufTensor:
    """Where a tensor lies. Its bytes are mapped only while they are read, so memory follows the largest tensor."""

    name: str
    type: GgmlType
    shape: tuple[int, ...]
    """In torch's order, with the inputs last."""
    path: Path
    offset: int

    @property
    def is_quantized(self) -> bool:
        return self.type not in _FLOAT_DTYPES

    def bytes(self) -> Bytes:
        """Map the tensor, with each row as its bytes."""
        shape = gguf.quant_shape_to_byte_shape(self.shape, self.type)
        return np.asarray(np.memmap(self.path, np.uint8, "c", self.offset, shape))

    def values(self) -> Tensor:
        """Read floats in their own type, or decode blocks to fp32."""
        if not self.is_quantized:
            return torch.from_numpy(self.bytes()).view(_FLOAT_DTYPES[self.type])
        rows = self.bytes().reshape(math.prod(self.shape[:-1]), -1)
        values = np.empty((len(rows), self.shape[-1]), np.float32)
        step = max(1, _WEIGHTS_AT_ONCE // self.shape[-1])
        for first in range(0, len(rows), step):
            values[first : first + step] = gguf.dequantize(rows[first : first + step], self.type)
        return torch.from_numpy(values).view(self.shape)

    def check_type(self) -> None:
        """Refuse a type that the gguf package cannot decode."""
        try:
            gguf.dequantize(self.bytes().reshape(math.prod(self.shape[:-1]), -1)[:1], self.type)
        except NotImplementedError as error:
            message = f"{self.path} has {self.name} as {self.type.name}, which gguf cannot decode. Use another file"
            raise ModelError(message) from error


class _TensorReader(gguf.GGUFReader):
    """gguf's reader, stepping over arrays. It would make several NumPy arrays for each word of a vocabulary."""

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[np.ndarray], list[int], list[gguf.GGUFValueType]]:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        item_type, count = struct.unpack_from("<IQ", self.data.data, orig_offs)
        end = orig_offs + struct.calcsize("<IQ")
        if item_type == gguf.GGUFValueType.STRING:
            content = self.data.data
            for _ in range(count):
                end += 8 + struct.unpack_from("<Q", content, end)[0]
        else:
            end += count * np.dtype(self.gguf_scalar_to_np[item_type]).itemsize
        return end - orig_offs, [self.data[orig_offs:end]], [], [gguf.GGUFValueType.ARRAY]


class GgufFile:
    """A whole model. Only its first part has the metadata."""

    def __init__(self, parts: Sequence[Path]) -> None:
        self.path = parts[0]
        self.tensors: dict[str, GgufTensor] = {}
        for part in parts:
            with _reading(part):
                for tensor in _TensorReader(part).tensors:
                    shape = tuple(reversed(tensor.shape.tolist()))
                    self.tensors[tensor.name] = GgufTensor(
                        tensor.name, tensor.tensor_type, shape, part, tensor.data_offset
                    )
        stated_parts = self.metadata.get("split.count") or 1
        if stated_parts != len(parts):
            raise ModelError(
                f"{self.path} is one of {stated_parts} parts. "
                f"Give them back their names, such as model-00001-of-{stated_parts:05}.gguf"
            )

    @cached_property
    def metadata(self) -> JsonObject:
        with _reading(self.path):
            metadata: JsonObject = read_gguf_metadata(str(self.path), _TEXT_ARRAYS)[0]
        return metadata

    @property
    def architecture(self) -> str:
        return str(self.metadata["general.architecture"])

    def setting(self, key: str, default: object = _REQUIRED) -> JsonValue:
        """Return one of the architecture's settings, such as "block_count"."""
        value = self.metadata.get(f"{self.architecture}.{key}", default)
        if value is _REQUIRED:
            raise ModelError(f"{self.path} lacks the setting {self.architecture}.{key}. Convert the model again")
        return value


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turn what the libraries raise on a bad file into a `ModelError`."""
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise ModelError(f"{path} is no GGUF file: it does not start with GGUF. Download or copy it again")
    try:
        yield
    except (ValueError, LookupError, OverflowError, MemoryError, struct.error) as error:
        if "GGMLQuantizationType" in str(error):
            message = f"{path} has a tensor of a type that llama.cpp does not ({error}). Use another quantization"
            raise ModelError(message) from error
        cause = first_line(error)[:120]
        raise ModelError(f"{path} is truncated or damaged ({cause}). Download or copy it again") from error
