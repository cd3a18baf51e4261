"""Learns from transformers' processor how a model's pictures are cut and written as tokens, and checks the result."""

import math
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np
import transformers
from PIL import Image

from qcompile.errors import first_line
from qcompile.runtime.artifact.images import WHOLE, Fit, ImageInfo, Split
from qcompile.runtime.images.tiles import layout_of, tiles_of

HfProcessor: TypeAlias = Any

_KNOWN_INPUTS = {"input_ids", "attention_mask", "pixel_values", "pixel_attention_mask"}
_CHECKED_SIZES = ((301, 173), (90, 211))
_TOLERANCE = 1e-4


class CannotReadImages(Exception):
    """The model is compiled for text alone. The message says why."""


class Processing(NamedTuple):
    info: ImageInfo
    chat_template: str | None
    tile_shape: tuple[int, ...]
    """The shape in which the model takes the pixels of one tile."""


def read_processing(folder: Path, token: int) -> Processing:
    """Describe the processor in `folder`, for a model that takes a picture's rows in the place of `token`."""
    try:
        processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
        example = _process(processor, token, Image.new("RGB", (64, 64)))
    except Exception as error:  # It may need files or packages that are not there.
        raise CannotReadImages(f"transformers cannot run its processor ({first_line(error)})") from error
    if unknown := example.keys() - _KNOWN_INPUTS:
        raise CannotReadImages(f"its text model needs {min(unknown)} beside a picture's rows")
    *leading, channels, height, width = example["pixel_values"].shape
    info = _info(processor.image_processor, token, width)
    layouts = {
        layout_of(size, info): _process(processor, token, Image.new("RGB", size))["input_ids"][0].tolist()
        for size in _size_of_each_layout(info)
    }
    info = msgspec.structs.replace(info, layouts=layouts)
    _check(processor, info)
    template = processor.chat_template
    return Processing(
        info, template if isinstance(template, str) else None, (*[1] * len(leading), channels, height, width)
    )


def _process(processor: HfProcessor, token: int, image: Image.Image) -> dict[str, np.ndarray]:
    text = getattr(processor, "boi_token", None) or processor.tokenizer.convert_ids_to_tokens(token)
    return dict(processor(text=[text], images=[[image]], add_special_tokens=False, return_tensors="np"))


def _info(settings: HfProcessor, token: int, tile_size: int) -> ImageInfo:
    """Read an image processor's settings."""
    size = dict(settings.size)
    tiling: Fit | Split = Fit(size.get("shortest_edge"))
    if getattr(settings, "do_image_splitting", False) and size.get("longest_edge"):
        tiling = Split(size["longest_edge"])
    mean, deviation = (settings.image_mean, settings.image_std) if settings.do_normalize else (0, 1)
    deviations = np.broadcast_to(deviation, 3)
    return ImageInfo(
        tiling=tiling,
        tile_size=tile_size,
        resample=int(settings.resample),
        scale=((settings.rescale_factor if settings.do_rescale else 1) / deviations).tolist(),
        offset=(-np.asarray(mean) / deviations).tolist(),
        token=token,
        layouts={WHOLE: []},
    )


def _size_of_each_layout(info: ImageInfo) -> list[tuple[int, int]]:
    """Return a picture's size for each grid that it can get. Its longer side always has the most tiles."""
    most = 1 if isinstance(info.tiling, Fit) else math.ceil(info.tiling.longest_edge / info.tile_size)
    shorter_sides = [16 * count - 8 for count in range(1, most + 1)]
    return [size for side in shorter_sides for size in ((16 * most, side), (side, 16 * most))]


def _check(processor: HfProcessor, info: ImageInfo) -> None:
    """Refuse a processor that gives other pixels or tokens than the runtime would, for random pictures."""
    random = np.random.default_rng(0)
    for width, height in _CHECKED_SIZES:
        image = Image.fromarray(random.integers(256, size=(height, width, 3), dtype=np.uint8))
        expected = _process(processor, info.token, image)
        tiles = tiles_of(image, info).ravel()
        pixels = expected["pixel_values"].ravel()
        has_same_tokens = info.layouts[layout_of(image.size, info)] == expected["input_ids"][0].tolist()
        if not (has_same_tokens and len(tiles) == len(pixels) and np.allclose(tiles, pixels, atol=_TOLERANCE)):
            raise CannotReadImages(f"its {type(processor.image_processor).__name__} cuts pictures in a way of its own")
