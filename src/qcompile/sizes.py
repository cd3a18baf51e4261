"""Reads a number of bytes as users write it."""

import re
from contextlib import suppress

from qcompile.errors import InputError

_SMALLEST = 10**4
_LARGEST = 10**13


def parse_size(size: int | str, option: str) -> int:
    """Return the bytes of a size such as 900MB or 1.5GiB."""
    from pydantic import ByteSize, TypeAdapter, ValidationError  # Slow to import, and most commands never get here.

    # pydantic would ignore all after the first number and unit, and read "1GB 500MB" as 1GB.
    is_plain = re.fullmatch(r"\s*[\d.]+\s*[a-zA-Z]*\s*", str(size))
    with suppress(ValidationError, OverflowError):
        count = int(TypeAdapter(ByteSize).validate_python(size))
        if is_plain and _SMALLEST <= count <= _LARGEST:
            return count
    raise InputError(f"{option} takes a size from 10kB to 10TB with its unit, such as 900MB or 1.5GiB, not {size!r}")
