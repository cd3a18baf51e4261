"""Reads a picture that a caller gives, within limits."""

import hashlib
import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from qcompile.errors import InputError, first_line

MOST_PIXELS = 2**26
MOST_BYTES = 2**28
_MOST_ASPECT = 200
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_TURNED = (5, 6, 7, 8)
"""The values of EXIF's orientation at which a picture lies on its side."""


@dataclass(frozen=True)
class Picture:
    """The content of an image file. Its pixels are decoded only when they are needed."""

    content: bytes

    @classmethod
    def of(cls, source: object) -> "Picture":
        """Take a file's path, its bytes, or an image of Pillow's."""
        if isinstance(source, Picture):
            return source
        if isinstance(source, Image.Image):
            _check_size(*source.size)
            file = io.BytesIO()
            ImageOps.exif_transpose(source).convert("RGBA").save(file, "PNG", compress_level=0)
            source = file.getvalue()
        elif isinstance(source, str | os.PathLike):
            source = _read(Path(source).expanduser())
        if not isinstance(source, bytes):
            raise InputError(
                f"an image is a file's path, its bytes or an image of Pillow's, not {type(source).__name__}"
            )
        picture = cls(source)
        _check_size(*picture.size)
        return picture

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    @cached_property
    def size(self) -> tuple[int, int]:
        """Its width and its height, once it is upright."""
        with self._opened() as image:
            width, height = image.size
            return (height, width) if image.getexif().get(ExifTags.Base.Orientation) in _TURNED else (width, height)

    def decode(self) -> Image.Image:
        """Return it upright and in RGB, on white where it is transparent."""
        with self._opened() as image:
            upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith("I;16"):  # Converting would clip such values, and not scale them.
                upright = upright.convert("I").point(lambda value: value / 257)
            return Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA")).convert(
                "RGB"
            )

    @contextmanager
    def _opened(self) -> Iterator[Image.Image]:
        try:
            with warnings.catch_warnings(action="ignore"):
                image = Image.open(io.BytesIO(self.content), formats=_FORMATS)
            _check_size(*image.size)
            yield image
        except InputError:
            raise
        except UnidentifiedImageError as error:
            raise InputError(f"the image is none of {', '.join(_FORMATS)}. Convert it") from error
        except Image.DecompressionBombError as error:
            raise InputError(f"the image has more than the limit of {MOST_PIXELS:,} pixels. Scale it down") from error
        except Exception as error:  # Pillow's decoders raise errors of several kinds.
            raise InputError(f"the image is damaged ({first_line(error)}). Save or copy it again") from error


def _check_size(width: int, height: int) -> None:
    if width * height > MOST_PIXELS:
        raise InputError(f"the image has {width} x {height} pixels, and the limit is {MOST_PIXELS:,}. Scale it down")
    if not 0 < max(width, height) <= _MOST_ASPECT * min(width, height):
        raise InputError(
            f"the image is {width} x {height}, and one side may be {_MOST_ASPECT} times the other. Crop it"
        )


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read the image {str(path)[:200]}: {cause}. Give a local file") from error
    if len(content) > MOST_BYTES:
        raise InputError(f"{path} is larger than the limit of {MOST_BYTES >> 20} MiB. Scale it down")
    return content
