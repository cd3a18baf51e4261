"""A model, a device and a constraint that the engine can run on, with nothing compiled."""

import zlib
from collections import deque

import numpy as np

from qcompile.runtime.engine.rolling_state import RollingState

CONTEXT = 256
VOCABULARY = 4


def following(tokens, surprise=5):
    """Return the token after `tokens`. It mostly follows a cycle, so draft tokens are both right and wrong."""
    digest = zlib.crc32(bytes(tokens))
    return (digest // surprise if digest % surprise == 0 else tokens[-1] + 1) % VOCABULARY


class PagedModel:
    """A model whose answer depends on all that its pages hold. `steps` lists the number of tokens in each step."""

    def __init__(self, pages, surprise=5):
        self.cache = np.zeros((pages, 64), np.uint8)
        self.surprise = surprise
        self.steps = []

    def copy_page(self, source, target):
        assert source != target
        self.cache[target] = self.cache[source]

    def __call__(self, tokens, positions, sequences, table, logit_rows, *_):
        self.steps.append(len(tokens))
        self.cache[table[sequences, np.floor_divide(positions, 64)], np.mod(positions, 64)] = tokens
        texts = (self.cache[table[sequences[row]]].ravel()[: positions[row] + 1].tolist() for row in logit_rows)
        return 9 * np.eye(VOCABULARY, dtype=np.float32)[[following(text, self.surprise) for text in texts]]


class RollingModel(PagedModel):
    """Also keeps each sequence's tokens in a slot and in a window of pages, and checks them against its pages."""

    def __init__(self, pages, slots=0, window_pages=0, window=0, surprise=5):
        super().__init__(pages, surprise)
        self.slots = [None] * slots
        self.window_cache = np.full((window_pages, 64), 255, np.uint8)
        self.window = window
        self.rolling = RollingState(slots, window_pages, window, self.copy_window_page)

    def copy_window_page(self, source, target):
        self.window_cache[target] = self.window_cache[source]

    def __call__(self, tokens, positions, sequences, table, logit_rows, window_table, slots, *_):
        logits = super().__call__(tokens, positions, sequences, table, logit_rows)
        texts = [self.cache[table[each]].ravel()[: at + 1] for each, at in zip(sequences, positions, strict=True)]
        if self.window:
            self.window_cache[window_table[sequences, np.floor_divide(positions, 64)], np.mod(positions, 64)] = tokens
            for text, sequence in zip(texts, sequences, strict=True):
                seen = self.window_cache[window_table[sequence]].ravel()[: len(text)]
                assert (seen[-self.window :] == text[-self.window :]).all()
        if self.slots:
            self._scan(tokens, texts, slots.tolist())
        return logits

    def _scan(self, tokens, texts, table):
        targets = [target for *_, target in table if target >= 0]
        assert len(set(targets)) == len(targets)
        for row, (first, end, source, _) in enumerate(table):
            assert source not in targets or table[row] == [row, row + 1, source, source]
            before = self.slots[source] if source >= 0 else []
            assert first <= row < end and [*before, *tokens[first : row + 1]] == texts[row].tolist()
        for text, (*_, target) in zip(texts, table, strict=True):
            if target >= 0:
                self.slots[target] = text.tolist()

    def assert_nothing_is_lost(self):
        for pool in (self.rolling.slots, self.rolling.window_pages):
            taken = [self.rolling.snapshots.take_from(pool) for _ in range(pool.capacity)]
            assert sorted(taken) == list(range(pool.capacity))


ROLLING = [
    {},
    {"slots": 3},
    {"slots": 12},
    {"window_pages": 4, "window": 20},
    {"window_pages": 7, "window": 70, "slots": 6},
]
"""The kinds of rolling state that a `RollingModel` is tested with."""


def continued(prompt, length):
    """Return `prompt` and the model's greedy answer to it, `length` tokens in all."""
    tokens = list(prompt)
    while len(tokens) < length:
        tokens.append(following(tokens))
    return tokens


TEXTS = [continued([first], CONTEXT) for first in range(2)]


class LazyDevice:
    """A device whose work runs in order, and as late as possible."""

    def __init__(self, pages, **rolling):
        self.model = RollingModel(pages, **rolling)
        self.work = deque()
        copy_now = self.model.copy_window_page
        self.rolling = self.model.rolling
        self.rolling._copy_window_page = lambda *pages: self.work.append(lambda: copy_now(*pages))
        self.chosen = np.zeros(0, np.int32)
        self.steps = 0
        self.steps_queued_ahead = 0
        self.fault = None
        """Raised by the next call that waits or submits."""

    def copy_page(self, source, target):
        self.work.append(lambda: self.model.copy_page(source, target))

    def submit(self, batch, choices, fetched_rows):
        results = []
        self.steps += 1
        self.steps_queued_ahead += min(batch.tokens) < 0
        number = self.steps

        def run():
            tokens = [token if token >= 0 else max(0, self.chosen[-1 - token]) for token in batch.tokens]
            logits = self.model(tokens, *batch[1:])
            self.chosen = np.int32([self.pick(*each) for each in zip(logits, choices, strict=False)])
            results.extend([self.chosen, logits[len(choices) :][:fetched_rows]])

        def wait():
            assert number >= self.steps - 1
            self._raise_fault("wait")
            while not results:
                self.work.popleft()()
            return results

        self.work.append(run)
        self._raise_fault("submit")
        return wait

    def _raise_fault(self, place):
        if self.fault == place:
            self.fault = None
            raise KeyboardInterrupt

    @staticmethod
    def pick(logits, choice):
        if choice.mask is not None:
            logits = np.where(
                np.unpackbits(np.frombuffer(choice.mask, np.uint8), bitorder="little")[:4], logits, -np.inf
            )
        if not choice.temperature:
            return logits.argmax()
        cumulative = np.exp((logits - logits.max()) / choice.temperature).cumsum()
        return cumulative.searchsorted(choice.uniform * cumulative[-1], side="right")


class NoSteps:
    """A constraint: no token may be the one before plus 2."""

    is_complete = False

    def __init__(self, last):
        self.last = last

    def forbidden(self, size):
        return np.arange(size) == (self.last + 2) % VOCABULARY

    def masks(self, drafts):
        masks = []
        for last in (self.last, *drafts):
            if masks and not masks[-1][0] >> last & 1:
                break
            masks.append(bytes([0b1111 ^ 1 << (last + 2) % VOCABULARY]))
        return masks

    def add(self, token):
        self.last = token
