"""Progress bars on stderr, shown when the `qcompile` logger announces stages."""

import logging
import sys
from typing import Any

from tqdm import tqdm

_LOGGED_INTERVAL_S = 30


def progress_bar(label: str, total: int, unit: str, done: int = 0) -> "tqdm[Any]":
    """In a log file, a bar appears only if its work is long, and seldom."""
    wait = 0 if sys.stderr.isatty() else _LOGGED_INTERVAL_S
    return tqdm(
        desc=label,
        total=total,
        initial=done,
        unit=unit,
        unit_scale=total > 10_000,
        leave=False,
        delay=wait,
        mininterval=wait or 0.1,
        maxinterval=_LOGGED_INTERVAL_S,
        disable=not logging.getLogger("qcompile").isEnabledFor(logging.INFO),
    )
