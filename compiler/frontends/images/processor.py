"""Learns from transformers' processor how a model's pictures are cut and written as tokens, and checks the result."""

import math
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np
import transformers
from PIL import Image

from qcompile.errors import first_line
from qcompile.runtime.artifact.images import Fit, ImageInfo, Split
from qcompile.runtime.images.tiles import layout_of, tiles_of

HfProcessor: TypeAlias = Any

_KNOWN_INPUTS = {"input_ids", "attention_mask", "pixel_values", "pixel_attention_mask"}
_CHECKED_SIZES = ((301, 173), (90, 211))
_AROUND = "Look:\n{}What is it?"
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
        placeholder = getattr(processor, "boi_token", None) or processor.tokenizer.convert_ids_to_tokens(token)
        example = _process(processor, placeholder, Image.new("RGB", (64, 64)))
    except Exception as error:  # It may need files or packages that are not there.
        raise CannotReadImages(f"transformers cannot run its processor ({first_line(error)})") from error
    # A processor marks a picture's rows for a model that lets them see each other.
    attends_both_ways = np.array_equal(example.get("token_type_ids", ()), example["input_ids"] == token)
    if unknown := example.keys() - _KNOWN_INPUTS - ({"token_type_ids"} if attends_both_ways else set()):
        raise CannotReadImages(f"its text model needs {min(unknown)} beside a picture's rows")

    *leading, channels, height, width = example["pixel_values"].shape
    info = _info(processor.image_processor, placeholder, token, width)
    layouts = {layout_of(size, info): _text_for(processor, placeholder, size) for size in _size_of_each_layout(info)}
    info = msgspec.structs.replace(info, layouts=layouts, attends_both_ways=attends_both_ways)
    _check(processor, info)
    template = processor.chat_template if isinstance(processor.chat_template, str) else None
    return Processing(info, template, tile_shape=(*[1] * len(leading), channels, height, width))


def _process(processor: HfProcessor, text: str, image: Image.Image) -> dict[str, np.ndarray]:
    return dict(processor(text=[text], images=[[image]], add_special_tokens=False, return_tensors="np"))


def _text_for(processor: HfProcessor, placeholder: str, size: tuple[int, int]) -> str:
    """Return what the processor writes for a picture of that size. Two letters keep its ends from being trimmed."""
    (tokens,) = _process(processor, f"a{placeholder}a", Image.new("RGB", size))["input_ids"].tolist()
    text: str = processor.tokenizer.backend_tokenizer.decode(tokens, skip_special_tokens=False)
    return text.strip().removeprefix("a").removesuffix("a")


def _info(settings: HfProcessor, placeholder: str, token: int, tile_size: int) -> ImageInfo:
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
        placeholder=placeholder,
        layouts={},
        token=token,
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
        expected = _process(processor, _AROUND.format(info.placeholder), image)
        tiles = tiles_of(image, info).ravel()
        pixels = expected["pixel_values"].ravel()
        text = _AROUND.format(info.layouts[layout_of(image.size, info)])
        has_same_tokens = (
            processor.tokenizer.encode(text, add_special_tokens=False) == expected["input_ids"][0].tolist()
        )
        if not (has_same_tokens and len(tiles) == len(pixels) and np.allclose(tiles, pixels, atol=_TOLERANCE)):
            raise CannotReadImages(f"its {type(processor.image_processor).__name__} cuts pictures in a way of its own")
