"""Prompt lookup, or n-gram speculation: proposes that a text goes on as it did when it last ended like this."""

from collections.abc import Sequence

_INITIAL_ACCEPTANCE_RATES = {16: 0.9, 8: 0.75, 4: 0.55, 3: 0.35, 2: 0.22, 1: 0.1}
"""How often the next token repeats too, by the length of the n-gram that matched. The longest comes first."""
_LEARNING_RATE = 0.12


class PromptLookup:
    """Proposes draft tokens for one sequence, and learns their acceptance rate for each n-gram length.

    It scores its first draft token against every new token, whether or not a step verified it. So it backs off while
    drafts fail, and sees at no cost when they would work again.
    """

    def __init__(self, prompt: Sequence[int]) -> None:
        self._text = "".join(map(chr, prompt))
        """The sequence with one character for each token, since strings are searched in C."""
        self._acceptance_rates = dict(_INITIAL_ACCEPTANCE_RATES)
        self._match_length, self._continuation = self._longest_match()
        self.acceptances: list[float] = []
        """The probability, for each token of the last proposal, that it and those before it are accepted."""

    def propose(self, tokens: Sequence[int], max_tokens: int, min_acceptance: float) -> list[int]:
        """Return draft tokens to follow `tokens`, all accepted with a probability of at least `min_acceptance`."""
        for token in tokens[len(self._text) :]:
            self._learn(chr(token))
        self.acceptances = []
        if not self._match_length:
            return []
        repeated = tokens[self._continuation : self._continuation + max_tokens]
        draft_tokens: list[int] = []
        acceptance = 1.0
        for index in range(max_tokens):
            matched = self._match_length + index  # Each accepted token makes the match one longer.
            acceptance *= next(rate for length, rate in self._acceptance_rates.items() if length <= matched)
            if acceptance < min_acceptance:
                break
            draft_tokens.append(repeated[index % len(repeated)])  # A short loop in the text goes round again.
            self.acceptances.append(acceptance)
        return draft_tokens

    def _learn(self, token: str) -> None:
        """Append a token, and move the match's acceptance rate toward whether the match predicted it."""
        if self._match_length:
            was_predicted = self._text[self._continuation] == token
            rate = self._acceptance_rates[self._match_length]
            self._acceptance_rates[self._match_length] = rate + _LEARNING_RATE * (was_predicted - rate)
        self._text += token
        self._match_length, self._continuation = self._longest_match()

    def _longest_match(self) -> tuple[int, int]:
        """Return the length of the longest final n-gram that occurred before, and the position that followed it."""
        best = (0, 0)
        for length in reversed(self._acceptance_rates):
            start = self._text.rfind(self._text[-length:], 0, -1)
            if start < 0:
                break
            best = (length, start + length)
        return best
