"""The models that a server offers. Each is loaded when it is first asked for, and unloaded to make room for another."""

import asyncio
import gc
import logging
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from qcompile.errors import InputError
from qcompile.report import megabytes
from qcompile.runtime.artifact.recipe import Task
from qcompile.runtime.encoder_instance import EncoderInstance
from qcompile.runtime.model import Model
from qcompile.serve.service import Service
from qcompile.serve.wire import RequestError

_POLL_SECONDS = 0.02
_log = logging.getLogger("qcompile")


@dataclass(frozen=True, kw_only=True)
class Offer:
    """A model that need not be loaded yet."""

    name: str
    load: Callable[[], Model | EncoderInstance]
    context: int
    task: Task = "generate"
    reads_images: bool = False
    memory: int = 0
    """The bytes of its weights and its caches."""


class Models:
    """Keeps the most recently used of the `offers` loaded, within `budget` bytes. A single one is loaded at once."""

    def __init__(
        self, offers: Sequence[Offer], start: Callable[[Offer], Service], budget: float, max_waiting: int
    ) -> None:
        self.offers = {offer.name: offer for offer in offers}
        if len(self.offers) < len(offers):
            raise InputError("two of the models have the same name. Give one as NAME=ARTIFACT")
        for offer in offers:
            if offer.memory > budget:
                cause = f"{offer.name} needs {megabytes(offer.memory)}, and --memory allows {megabytes(budget)}"
                raise InputError(f"{cause}. Raise that, or lower --context or --cache-tokens")
        self._start = start
        self._budget = budget
        self._max_waiting = max_waiting
        self._waiting = 0
        self._loading = asyncio.Lock()
        self._loaded = {offer.name: start(offer) for offer in offers if len(offers) == 1}
        """By name, with the least recently used first."""

    def is_loaded(self, name: str) -> bool:
        return name in self._loaded

    def named(self, name: object) -> Offer:
        """Return the model of that name, or refuse the name."""
        if not isinstance(name, str) or name not in self.offers:
            message = f"this server has no model {str(name)[:80]!r}. Choose from {', '.join(self.offers)}"
            raise RequestError(message, 404, "model_not_found", "model")
        return self.offers[name]

    def choose(self, name: object, tasks: Collection[Task]) -> Offer:
        """Return the model that a request means. A server's only model has any name, and none means the first."""
        if name is not None and len(self.offers) > 1:
            return self.named(name)
        return min(self.offers.values(), key=lambda offer: offer.task not in tasks)

    @asynccontextmanager
    async def using(self, offer: Offer) -> AsyncIterator[Service]:
        """Load a model unless it is loaded, and keep it so during the block."""
        service = self._loaded.pop(offer.name, None) or await self._load(offer)
        self._loaded[offer.name] = service
        service.handlers += 1
        try:
            yield service
        finally:
            service.handlers -= 1

    async def _load(self, offer: Offer) -> Service:
        if self._waiting >= self._max_waiting:
            message = f"{self._waiting} requests are waiting for a model to load. Try again later"
            raise RequestError(message, 429, "rate_limit_exceeded")
        self._waiting += 1
        try:
            async with self._loading:
                if offer.name in self._loaded:
                    return self._loaded[offer.name]
                while sum(self.offers[name].memory for name in self._loaded) + offer.memory > self._budget:
                    await self._unload_one()
                _log.info("loading %s", offer.name)
                return await asyncio.to_thread(self._start, offer)
        finally:
            self._waiting -= 1

    async def _unload_one(self) -> None:
        """Drop the model that has been idle longest. If all are busy, one takes no more requests until it is idle."""
        name = min(self._loaded, key=lambda name: not self._loaded[name].is_idle)
        service = self._loaded.pop(name)
        while not service.is_idle:
            await asyncio.sleep(_POLL_SECONDS)
        _log.info("unloading %s", name)
        del service
        gc.collect()
