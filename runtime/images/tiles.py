"""Cuts a picture into the tiles that a vision tower reads. A compile checks this against transformers' processor."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from qcompile.runtime.artifact.images import WHOLE, Fit, ImageInfo

Size = tuple[int, int]
"""A width and a height."""


def _with_longer_side(size: Size, length: int) -> Size:
    width, height = size
    if width >= height:
        return length, int(length / (width / height))
    return int(length * (width / height)), length


def _scaled_and_grid(size: Size, longest_edge: int, tile_size: int) -> tuple[Size, Size]:
    """Return the size that a picture is first scaled to, and the columns and rows of tiles that it is then fit to."""
    width, height = (
        max(1, side if side == longest_edge else side + side % 2) for side in _with_longer_side(size, longest_edge)
    )
    stretched = _with_longer_side((width, height), math.ceil(longest_edge / tile_size) * tile_size)
    columns, rows = (math.ceil(side / tile_size) for side in stretched)
    return (width, height), (columns, rows)


def layout_of(size: Size, info: ImageInfo) -> str:
    """Return the key in `info.layouts` for a picture of that size."""
    if isinstance(info.tiling, Fit):
        return WHOLE
    _, (columns, rows) = _scaled_and_grid(size, info.tiling.longest_edge, info.tile_size)
    return f"{rows}x{columns}"


def _tiles(image: Image.Image, info: ImageInfo) -> Iterator[Image.Image]:
    side = info.tile_size
    if not isinstance(info.tiling, Fit):
        scaled, (columns, rows) = _scaled_and_grid(image.size, info.tiling.longest_edge, side)
        image = image.resize(scaled, info.resample).resize((columns * side, rows * side), info.resample)
        for row, column in np.ndindex(rows, columns) if rows * columns > 1 else ():
            yield image.crop((column * side, row * side, (column + 1) * side, (row + 1) * side))
    elif edge := info.tiling.shortest_edge:
        width, height = (int(edge * each / min(image.size)) for each in image.size)
        left = (width - side) // 2
        top = (height - side) // 2
        image = image.resize((width, height), info.resample).crop((left, top, left + side, top + side))
    yield image.resize((side, side), info.resample)


def tiles_of(image: Image.Image, info: ImageInfo) -> NDArray[np.float32]:
    """Return an RGB picture's tiles as `[tiles, channels, height, width]`."""
    pixels = np.stack([np.asarray(tile) for tile in _tiles(image, info)])
    values = pixels * np.array(info.scale, np.float32) + np.array(info.offset, np.float32)
    return np.ascontiguousarray(values.transpose(0, 3, 1, 2), np.float32)
