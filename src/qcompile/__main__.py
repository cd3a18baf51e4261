"""The `qcompile` program."""

import atexit
import contextlib
import os
import sys

from qcompile.cli import main


def run() -> None:
    """Run a command. After a success, skip Python's teardown of torch's modules, which takes two seconds."""
    atexit.register(_exit_at_once)  # Handlers run in reverse order, so those of the command's libraries come first.
    has_succeeded = False
    try:
        main()
    except SystemExit as end:
        has_succeeded = not end.code
        raise
    finally:
        if not (has_succeeded and "torch" in sys.modules):
            atexit.unregister(_exit_at_once)


def _exit_at_once() -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):  # Python's own exit then deals with the stream.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


if __name__ == "__main__":
    run()
