"""Prompt lookup: guesses that a text goes on as it did the last time that it ended like this."""

from collections.abc import Sequence

_FIRST_CHANCES = {16: 0.9, 8: 0.75, 4: 0.55, 3: 0.35, 2: 0.22, 1: 0.1}
"""That the next token repeats too, by the length of the match."""
_LEARNING_RATE = 0.12


class Lookup:
    """It scores its best guess against every new token, whether or not a step tried it.

    So it backs off while guesses fail, and sees at no cost when they would work again.
    """

    def __init__(self, prompt: Sequence[int]) -> None:
        self._text = "".join(map(chr, prompt))
        """A character for each token, since strings are searched in C."""
        self._chances = dict(_FIRST_CHANCES)
        self._length, self._source = self._match()
        self.guess_chances: list[float] = []
        """For each of the last guesses, the chance that it and those before it are right."""

    def guess(self, tokens: Sequence[int], most: int, least_chance: float) -> list[int]:
        """The guesses are all right with at least the given chance."""
        for token in tokens[len(self._text) :]:
            self._learn(chr(token))
        guesses: list[int] = []
        self.guess_chances = []
        chance, repeated = 1.0, tokens[self._source : self._source + most]
        for at in range(most if self._length else 0):
            chance *= next(each for length, each in self._chances.items() if length <= self._length + at)
            if chance < least_chance:
                break
            guesses.append(repeated[at % len(repeated)])
            self.guess_chances.append(chance)
        return guesses

    def _learn(self, token: str) -> None:
        if self._length:
            is_right = self._text[self._source] == token
            self._chances[self._length] += _LEARNING_RATE * (is_right - self._chances[self._length])
        self._text += token
        self._length, self._source = self._match()

    def _match(self) -> tuple[int, int]:
        """The length of the longest ending that came before, and where the text went on then."""
        best = 0, 0
        for length in reversed(self._chances):
            if (start := self._text.rfind(self._text[-length:], 0, -1)) < 0:
                break
            best = length, start + length
        return best
