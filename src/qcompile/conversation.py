"""A chat's turns, cut to fit the context."""

from collections.abc import Mapping
from typing import Any

from qcompile.runtime.engine.job_maker import JobMaker
from qcompile.runtime.engine.jobs import Generation


class Conversation:
    def __init__(self, maker: JobMaker, settings: Mapping[str, Any]) -> None:
        self._maker, self._settings = maker, maker.settings({"max_new_tokens": maker.context}, settings)
        self.messages: list[dict[str, str]] = []
        """Questions and answers in turn. The system prompt is a setting, so it is never dropped."""

    def ask(self, question: str) -> tuple[Generation, int]:
        """The job that answers it, and how many turns were dropped for it. A question that cannot fit drops none.

        Dropping a turn means prefilling all the others again, so it makes room for several more.
        """
        context, settings = self._maker.context, self._settings
        limit = context - max(1, min(settings.max_new_tokens, context // 4))
        for start in range(0, len(self.messages) + 1, 2):
            messages = [*self.messages[start:], {"role": "user", "content": question}]
            prompt = self._maker.encoder.encode(messages, raw=False, system=settings.system)
            if len(prompt.tokens) <= limit:
                break
            limit = context // 2
        job = self._maker.continuation(prompt, settings, None)
        self.messages = messages
        return job, start // 2

    def record(self, answer: str) -> None:
        self.messages.append({"role": "assistant", "content": answer})
