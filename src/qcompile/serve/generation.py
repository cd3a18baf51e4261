"""The routes of a language model."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from fastapi import Response
from fastapi.responses import StreamingResponse
from llguidance import LLTokenizer
from starlette.requests import ClientDisconnect

from qcompile.errors import InputError, QcompileError
from qcompile.files import JsonObject
from qcompile.runtime.model import Model
from qcompile.runtime.pump import Pump
from qcompile.serve import protocol
from qcompile.serve.choices import AnswerChoice
from qcompile.serve.exchange import Exchange
from qcompile.serve.metrics import Metrics
from qcompile.serve.planner import Planner
from qcompile.serve.protocol import AnyRequest, ChatRequest, CompletionRequest
from qcompile.serve.replies import ChatReply, CompletionReply, Reply, usage
from qcompile.serve.responses.reply import ResponseReply
from qcompile.serve.responses.request import as_chat
from qcompile.serve.service import Service
from qcompile.serve.wire import Call

_SMALL_BODY = 2**15
_FEW_CHOICES = 8


class GenerationService(Service):
    """Answers for a `Model`, with `defaults` for the settings that a request leaves out."""

    def __init__(
        self, model: Model, name: str, max_queue: int, metrics: Metrics, defaults: Mapping[str, object]
    ) -> None:
        super().__init__(name, max_queue)
        loop = model.serving_loop()
        if loop.jobs.encoder.tokenizer is None:
            raise InputError(f"{name} has no tokenizer, so it cannot answer in text. Add one, and compile again")
        self.prompt_encoder = loop.jobs.encoder
        self.context = model.context
        self._maker = loop.jobs
        self._pump = Pump(loop)
        self._planner = Planner(loop.jobs, defaults)
        self._large_planning = ThreadPoolExecutor(1)
        """Tokenizing and compiling a grammar take time and memory: not in the event loop, and one at a time."""
        self._small_planning = ThreadPoolExecutor(2)
        """Small requests do not wait behind large ones."""
        self._exchanges: set[asyncio.Task[None]] = set()
        self._metrics = metrics
        metrics.watch(loop)

    async def chat(self, call: Call) -> Response:
        request = protocol.parse(call.fields, ChatRequest)
        return await self._answer(call, request, self._planner.chat, partial(ChatReply, self.name, request))

    async def completions(self, call: Call) -> Response:
        request = protocol.parse(call.fields, CompletionRequest)
        make_reply = partial(CompletionReply, self.name, request)
        return await self._answer(call, request, self._planner.completions, make_reply)

    async def responses(self, call: Call) -> Response:
        request = protocol.parse(as_chat(call.fields), ChatRequest)
        return await self._answer(call, request, self._planner.chat, lambda _: ResponseReply(self.name, call.fields))

    def _tokens(self, fields: JsonObject) -> list[int]:
        if "messages" in fields:
            return self._planner.chat_tokens(protocol.parse(fields, ChatRequest))
        return super()._tokens(fields)

    async def _answer(
        self,
        call: Call,
        request: AnyRequest,
        plan: Callable[[AnyRequest], list[AnswerChoice]],
        make_reply: Callable[[LLTokenizer | None], Reply],
    ) -> Response:
        has_logprobs = request.settings["logprobs"] is not None

        def prepare() -> tuple[list[AnswerChoice], Reply]:
            return plan(request), make_reply(self._maker.token_table if has_logprobs else None)

        is_small = call.size <= _SMALL_BODY and request.choices <= _FEW_CHOICES and not request.has_images
        planning = self._small_planning if is_small else self._large_planning
        self._enter(request.choices)
        try:
            choices, reply = await asyncio.get_running_loop().run_in_executor(planning, prepare)
        except BaseException:
            self._queued -= request.choices
            raise
        exchange = Exchange(call.client, self._pump, choices, lambda: self._leave(choices))
        self._exchanges.add(exchange.task)  # The event loop holds tasks only weakly.
        exchange.task.add_done_callback(self._exchanges.remove)

        def count_tokens() -> JsonObject:
            counts = usage(choices, request.n)
            call.log(prompt_tokens=counts["prompt_tokens"], new_tokens=counts["completion_tokens"])
            return counts

        if request.stream:
            events = _events(exchange, reply, count_tokens)
            return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        async for index, piece in exchange.pieces():
            reply.keep(index, piece)
        parts = reply.whole(count_tokens())
        if len(choices) > 1 and has_logprobs:  # It may be hundreds of megabytes.
            return StreamingResponse(_in_turns(parts), media_type="application/json")
        return Response(b"".join(parts), media_type="application/json")

    def _leave(self, choices: Sequence[AnswerChoice]) -> None:
        """Give back the places of a request that has ended, and count its answers."""
        self._queued -= len(choices)
        for choice in choices:
            for result in choice.results:
                self._metrics.record(result)


async def _in_turns(parts: Iterable[bytes]) -> AsyncIterator[bytes]:
    """Yield the parts, and let the event loop serve others after each."""
    for part in parts:
        yield part
        await asyncio.sleep(0)


async def _events(exchange: Exchange, reply: Reply, count_tokens: Callable[[], JsonObject]) -> AsyncIterator[bytes]:
    """Yield a stream's server-sent events."""
    try:
        async for index, piece in exchange.pieces():
            yield reply.events(index, piece)
        yield reply.last_events(count_tokens())
    except QcompileError as error:
        yield reply.error_events(error)
    except ClientDisconnect:
        return
