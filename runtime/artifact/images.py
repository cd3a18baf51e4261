"""What an artifact says about the pictures that its model reads. docs/images.md describes it."""

import msgspec

TOWER = "vision"
"""The folder of a module's artifact that turns one tile's pixels into rows for the step's `image_rows`."""
IMAGE_INFO = "images.json"
WHOLE = "whole"
"""The name of the layout of a picture that is not cut."""


class Fit(msgspec.Struct, frozen=True, tag="fit"):
    """Scales a picture to one tile. With a `shortest_edge` it keeps its shape, and the middle is cut out."""

    shortest_edge: int | None = None


class Split(msgspec.Struct, frozen=True, tag="split"):
    """Scales a picture's longer side to `longest_edge`, cuts it into tiles, and adds a tile of all of it."""

    longest_edge: int


class ImageInfo(msgspec.Struct, frozen=True):
    """The content of `IMAGE_INFO`."""

    tiling: Fit | Split
    tile_size: int
    resample: int
    """Pillow's number for the filter."""
    scale: list[float]
    offset: list[float]
    """Each channel's value is its byte times the `scale`, plus this."""
    placeholder: str
    """The text that the chat template writes for a picture."""
    layouts: dict[str, str]
    """The text that takes its place, for a grid such as "3x4" (rows and columns), or for `WHOLE`."""
    token: int
    """The token in that text that stands for one row."""
    attends_both_ways: bool = False
    """Whether a row of a picture also sees that picture's later rows."""
