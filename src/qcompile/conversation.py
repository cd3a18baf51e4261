"""A chat's turns, cut to fit the context."""

from collections.abc import Mapping, Sequence
from typing import Any

from qcompile.runtime.model import Model, Stream
from qcompile.runtime.text.parts import with_pictures

_MESSAGES_IN_A_TURN = 2
_PROMPT_SETTINGS = ("system", "chat_template_kwargs", "reasoning_effort")


class Conversation:
    """The questions and answers so far. The system prompt is one of the `settings`, so it is never dropped."""

    def __init__(self, model: Model, settings: Mapping[str, Any]) -> None:
        self._model = model
        self._settings = dict(settings)
        if settings.get("max_new_tokens") is None:
            self._settings["max_new_tokens"] = model.context
        self.messages: list[dict[str, Any]] = []
        model.tokenize([{"role": "user", "content": "?"}])  # A model without a chat template is refused now.

    def ask(self, question: str, pictures: Sequence[object] = ()) -> tuple[Stream, int]:
        """Return the answer's stream, and how many turns were dropped for it. A question that cannot fit drops none.

        Dropping a turn means prefilling all the others again, so it makes room for several more.
        """
        context = self._model.context
        room_for_answer = max(1, min(self._settings["max_new_tokens"], context // 4))
        longest_prompt = context - room_for_answer
        prompt_settings = {name: value for name, value in self._settings.items() if name in _PROMPT_SETTINGS}
        for first_kept in range(0, len(self.messages) + 1, _MESSAGES_IN_A_TURN):
            messages = [*self.messages[first_kept:], {"role": "user", "content": with_pictures(question, pictures)}]
            tokens = self._model.tokenize(messages, **prompt_settings)
            if len(tokens) <= longest_prompt:
                break
            longest_prompt = context // 2
        stream = self._model.stream(messages, **self._settings)
        self.messages = messages
        return stream, first_kept // _MESSAGES_IN_A_TURN

    def record(self, answer: str, reasoning: str | None = None) -> None:
        """Add the answer to the last question. The chat template decides whether later prompts keep its reasoning."""
        thought = {"reasoning_content": reasoning} if reasoning else {}
        self.messages.append({"role": "assistant", "content": answer, **thought})
