"""Splits what a model writes, as it comes, into its reasoning and its text. It ends at a stop string or a tool call."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tokenizers import Tokenizer

from qcompile.runtime.text.detokenizer import StopFilter
from qcompile.runtime.text.marks import marks_for
from qcompile.runtime.text.thinking import Thinking


class Piece(NamedTuple):
    """A piece of an answer."""

    text: str
    is_reasoning: bool = False


class AnswerReader:
    """Reads text in which special tokens are `marks`. Each of its stages is a method, which returns what is left over.

    A *trigger* is a text by which the answer turns to a tool call. If the answer `has_format`, it can only start so.
    """

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        stops: Sequence[str] = (),
        triggers: Sequence[str] = (),
        thinking: Thinking | None = None,
        *,
        is_thinking: bool = False,
        has_format: bool = False,
    ) -> None:
        tags = (thinking.opening, thinking.closing, thinking.header) if thinking else ("", "", "")
        self.marks = marks_for((*stops, *triggers, *filter(None, tags)), tokenizer)
        self._opening, self._closing, self._header = map(self.marks.marked, tags)
        # The unmarked stop strings stay, since a model may also spell a special token's text out.
        self._stops = list(dict.fromkeys([*stops, *map(self.marks.marked, stops)]))
        self._triggers = [self.marks.marked(trigger).strip() for trigger in triggers]
        self._has_format = has_format

        self.has_stopped = False
        self.is_call = False
        """Whether it stopped at a trigger."""
        self._pieces: list[Piece] = []
        self._written: list[str] = []
        """All that the model has written for good, with its tags."""
        self._held = ""
        self._has_reasoned = is_thinking
        self._has_reasoning = False
        self._filter = StopFilter([])
        self._stage: Callable[[str, bool], str] = self._start
        if is_thinking:
            self._enter(self._reasoning, [self._closing])
        elif not thinking and not (triggers and has_format):
            self._enter_text()

    @property
    def written(self) -> str:
        """What came before the trigger, as it goes into a prompt."""
        return self.marks.spelt_out("".join(self._written))

    def would_stop(self, more: str) -> bool:
        """Whether adding `more` would complete a stop string or a trigger."""
        return self._stage == self._text and not self._header and self._filter.would_stop(more)

    def add(self, text: str, *, is_last: bool = False) -> list[Piece]:
        """Take a piece of text, and return what is safe to show. After the last piece nothing is held back."""
        self._pieces = []
        while not self.has_stopped:
            stage = self._stage
            text = stage(text, is_last)
            if self._stage == stage:
                break
        return self._pieces

    def _enter(self, stage: Callable[[str, bool], str], ends: Sequence[str]) -> None:
        self._stage = stage
        self._filter = StopFilter(ends)
        self._held = ""

    def _enter_text(self) -> None:
        next_header = [self._closing] if self._header else []
        self._enter(self._text, [*self._stops, *next_header, *([] if self._has_format else self._triggers)])

    def _show(self, text: str, *, is_reasoning: bool = False) -> None:
        if visible := self.marks.visible(text):
            self._pieces.append(Piece(visible, is_reasoning))

    def _start(self, text: str, is_last: bool) -> str:
        """Hold the first text back until it shows whether reasoning or a call starts here."""
        held = self._held = self._held + text
        start = held.lstrip()
        openings = [self._opening] if self._opening and (self._header or not self._has_reasoned) else []
        if openings and start.startswith(self._opening):
            self._written.append(held[: len(held) - len(start)] + self._opening)
            self._has_reasoned = True
            self._enter(self._reasoning, [self._closing])
            return start.removeprefix(self._opening)
        if start.startswith(tuple(self._triggers)):
            self._written.append("" if self._header else held.removesuffix(start))
            self.has_stopped = self.is_call = True
        elif is_last or (start and not any(each.startswith(start) for each in (*openings, *self._triggers))):
            return self._leave_start(held)
        return ""

    def _leave_start(self, held: str) -> str:
        if self._header and held.lstrip().startswith(self._header[0]):
            self._enter(self._in_header, [self._header[-1], *self._triggers])
            return held
        text = held.lstrip("\n" if self._has_format else None) if self._has_reasoned else held
        self._written.append(held.removesuffix(text))
        self._enter_text()
        return text

    def _reasoning(self, text: str, is_last: bool) -> str:
        """Show the reasoning, without the white space at its ends."""
        passed = self._filter.add(text, is_last=is_last)
        self._written.append(passed)
        pending = self._held + passed if self._has_reasoning else passed.lstrip()
        shown = pending.rstrip()
        self._held = pending[len(shown) :]
        self._has_reasoning |= bool(shown)
        self._show(shown, is_reasoning=True)
        return self._start_again() if self._filter.stopped else ""

    def _start_again(self) -> str:
        rest = self._filter.rest
        self._written.append(self._closing)
        self._enter(self._start, [])
        return rest

    def _in_header(self, text: str, is_last: bool) -> str:
        """Skip a header, unless it names a tool."""
        self._held += self._filter.add(text, is_last=is_last)
        ending = self._filter.stopped
        rest = self._filter.rest
        if ending in self._triggers:
            self.has_stopped = self.is_call = True
        elif ending:
            self._written.append(self._held + ending)
            self._enter_text()
        return rest

    def _text(self, text: str, is_last: bool) -> str:
        passed = self._filter.add(text, is_last=is_last)
        self._written.append(passed)
        self._show(passed)
        ending = self._filter.stopped
        if ending and ending == self._closing and ending not in self._stops:
            return self._start_again()
        self.has_stopped = ending is not None
        self.is_call = ending in self._triggers and ending not in self._stops
        return ""
