"""One request's choices while they run. They never wait for the client, so a slow reader holds no pages."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence

from fastapi import Request
from starlette.requests import ClientDisconnect

from qcompile.runtime.pump import Pump
from qcompile.serve.choices import AnswerChoice, Piece


class Exchange:
    """Runs choices as one request of the scheduler's, until they end, one fails, or the client leaves."""

    def __init__(
        self, client: Request, pump: Pump, choices: Sequence[AnswerChoice], on_end: Callable[[], None]
    ) -> None:
        self._pieces = asyncio.Queue[tuple[int, Piece] | None]()
        self._error: BaseException | None = None
        request = object()
        for choice in choices:
            choice.job.request = request
        self.task = asyncio.create_task(self._run(client, pump, choices, on_end))

    async def pieces(self) -> AsyncIterator[tuple[int, Piece]]:
        """Yield each piece as it comes, after the index of its choice."""
        while item := await self._pieces.get():
            yield item
            if not self._pieces.empty():  # Then `get` does not wait, and a long backlog would hold up the event loop.
                await asyncio.sleep(0)
        if self._error:
            raise self._error

    async def _run(
        self, client: Request, pump: Pump, choices: Sequence[AnswerChoice], on_end: Callable[[], None]
    ) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                watch = group.create_task(_raise_on_disconnect(client))
                tasks = [group.create_task(self._choice(pump, index, choice)) for index, choice in enumerate(choices)]
                await asyncio.wait(tasks)
                watch.cancel()
        except ExceptionGroup as errors:
            self._error = errors.exceptions[0]
        finally:
            on_end()
            self._pieces.put_nowait(None)

    async def _choice(self, pump: Pump, index: int, choice: AnswerChoice) -> None:
        await choice.run(pump, lambda piece: self._pieces.put_nowait((index, piece)))


async def _raise_on_disconnect(client: Request) -> None:
    while (await client.receive())["type"] != "http.disconnect":
        pass
    raise ClientDisconnect
