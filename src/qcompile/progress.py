"""Progress bars on stderr, shown when the `qcompile` logger announces stages."""

import logging
import sys
from typing import NoReturn

from tqdm import tqdm

_LOGGED_INTERVAL_S = 30


def progress_bar(label: str, total: int, unit: str, done: int = 0) -> "tqdm[NoReturn]":
    """Return a bar that the caller updates by hand, with `done` of `total` units already complete.

    If stderr is no terminal, the bar appears only for long work, and is redrawn seldom.
    """
    wait_s = 0 if sys.stderr.isatty() else _LOGGED_INTERVAL_S
    return tqdm(
        desc=label,
        total=total,
        initial=done,
        unit=unit,
        unit_scale=total > 10_000,
        leave=False,
        delay=wait_s,
        mininterval=wait_s or 0.1,
        maxinterval=_LOGGED_INTERVAL_S,
        disable=not logging.getLogger("qcompile").isEnabledFor(logging.INFO),
    )
