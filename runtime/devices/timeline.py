"""Runs command buffers on a device, one after another."""

import contextlib

from qcompile.runtime.devices.bindings import CommandBuffer, HalDevice


class Timeline:
    """A device's queue, kept in order by a timeline semaphore."""

    def __init__(self, device: HalDevice) -> None:
        self.device = device
        self._semaphore = device.create_semaphore(0)
        self._time = 0
        """The value that the last submission signals when it ends."""

    def submit(self, commands: CommandBuffer) -> int:
        """Queue a finished command buffer behind the earlier ones, and return the time to `wait` for."""
        after = [(self._semaphore, self._time)]
        signal = [(self._semaphore, self._time + 1)]
        self._time += 1  # First, since Ctrl-C may strike as the call returns, and a time must be signalled only once.
        try:
            self.device.queue_execute(commands, after, signal)
        except Exception:
            self._time -= 1
            raise
        return self._time

    def wait(self, time: int | None = None) -> None:
        """Wait for one submission, or for all."""
        self._semaphore.wait(self._time if time is None else time)

    def finish(self) -> None:
        """Wait for every submission: no kernel may be running while its program is freed, or while Python exits."""
        with contextlib.suppress(RuntimeError, ValueError):  # Whoever waited for a failed one has been told.
            self.wait()
