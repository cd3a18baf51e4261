"""An object in a process of its own, so that a crash or a hang in a driver costs only its results."""

import logging
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from on_card.workloads import MeasurementError

_Result = TypeVar("_Result")

_held: dict[str, object] = {}
"""In the child process, the object that it was started for."""


def _start(make: Callable[[], object]) -> None:
    logging.basicConfig(format="warning: %(message)s")
    _held["object"] = make()


def _call(method: str, *arguments: object) -> object:
    return getattr(_held["object"], method)(*arguments)


def _explained(function: Callable[..., _Result], *arguments: object) -> _Result:
    """Call `function`, and turn any error into a `MeasurementError`."""
    try:
        return function(*arguments)
    except MeasurementError:
        raise
    except Exception as error:  # IREE and the driver have errors of many kinds, and not all can be pickled.
        raise MeasurementError(f"{type(error).__name__}: {str(error)[:600]}") from None


class Worker:
    """Holds the object that `make` returns in a child process.

    The object is made at the first call, and again after a failed one. If making it fails, every call does.
    """

    def __init__(self, make: Callable[[], object], timeout_s: float) -> None:
        self._make = make
        self._timeout_s = timeout_s
        self._pool: ProcessPoolExecutor | None = None
        self._pid = 0
        self._start_error: MeasurementError | None = None

    def call(self, method: str, *arguments: object) -> Any:
        """Call one of the object's methods, and return its result."""
        if self._start_error:
            raise self._start_error
        if self._pool is None:
            self._pool = ProcessPoolExecutor(max_workers=1, mp_context=multiprocessing.get_context("spawn"))
            self._pid = self._pool.submit(os.getpid).result()
            try:
                self._run(_start, self._make)
            except MeasurementError as error:
                self._start_error = error
                raise
        return self._run(_call, method, *arguments)

    def _run(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        try:
            return self._pool.submit(_explained, function, *arguments).result(self._timeout_s)
        except BrokenProcessPool as error:
            self.close()
            raise MeasurementError("its process crashed, or ran out of memory") from error
        except TimeoutError as error:
            self.close()
            raise MeasurementError(f"it took over {self._timeout_s:g} s. Raise --timeout") from error
        except MeasurementError:
            self.close()  # After a fault, CUDA refuses every further call.
            raise

    def close(self) -> None:
        if self._pool:
            for child in multiprocessing.active_children():
                if child.pid == self._pid:
                    child.kill()
            self._pool.shutdown()
            self._pool = None
