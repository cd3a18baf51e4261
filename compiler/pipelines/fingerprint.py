"""Tells whether a weight has changed, quickly enough to be asked on every call."""

import hashlib

import torch
from torch import Tensor

_ROW_BYTES = 4096
_ROWS_IN_CACHE = 1024


def content_fingerprint(tensor: Tensor) -> bytes:
    """Return a checksum of all the tensor's bytes, which takes about as long as reading them from memory.

    The bytes are laid out as a matrix of 64-bit integers, of which only the sums of the rows and the columns are
    hashed. A changed value changes both, and a moved one at least one.
    """
    content = tensor.detach().contiguous().reshape(-1).view(torch.uint8)
    if content.storage_offset() % 8:
        content = content.clone()
    whole_rows = len(content) // _ROW_BYTES * _ROW_BYTES
    digest = hashlib.sha256(content[whole_rows:].cpu().numpy().data)
    words = content[:whole_rows].view(torch.int64).view(-1, _ROW_BYTES // 8)
    for rows in torch.split(words, _ROWS_IN_CACHE):
        for axis in (0, 1):
            digest.update(rows.sum(axis).cpu().numpy().data)
    return digest.digest()


def identity_fingerprint(tensor: Tensor) -> tuple[int, int, int]:
    """Return what identifies the tensor and its version, at no cost.

    This misses the writes that torch does not count: through `.data`, or in inference mode.
    """
    version = 0 if tensor.is_inference() else tensor._version
    return id(tensor), tensor.data_ptr(), version
