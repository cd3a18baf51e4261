"""The prefix cache's part for state that moves on with a sequence: recurrent slots and the pages of a window.

A KV page stays true as its sequence grows. Such state does not, so a prefix can be reused only from a *snapshot*.
"""

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from qcompile.runtime.artifact.paging import first_page_in_window
from qcompile.runtime.engine.page_pool import common_prefix_length


class CountedPool:
    """Allocates slots or pages, and counts each one's holders. The lowest go first, so memory is touched as needed."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._holders = [0] * capacity
        self._blank = list(range(capacity))

    @property
    def blank(self) -> int:
        """The number of items that nobody holds."""
        return len(self._blank)

    def is_shared(self, item: int) -> bool:
        return self._holders[item] > 1

    def take(self) -> int:
        item = heapq.heappop(self._blank)
        self._holders[item] = 1
        return item

    def hold(self, items: Iterable[int]) -> None:
        for item in items:
            self._holders[item] += 1

    def release(self, items: Iterable[int]) -> None:
        for item in items:
            self._holders[item] -= 1
            if not self._holders[item]:
                heapq.heappush(self._blank, item)


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A sequence's rolling state after `tokens`."""

    tokens: list[int]
    salt: str
    slots: list[int]
    """Its one slot, or none for a model without recurrent layers."""
    window_pages: dict[int, int]
    """By their index in the sequence."""


class Snapshots:
    """The most recently used snapshots. Each holds its slot and its pages."""

    def __init__(self, slots: CountedPool, window_pages: CountedPool, window: int, most: int) -> None:
        self._slots = slots
        self._window_pages = window_pages
        self._window = window
        self._most = most
        self._kept: list[Snapshot] = []
        """The least recently used first."""

    def add(self, snapshot: Snapshot) -> None:
        """Keep a snapshot, in place of any other of the same tokens."""
        self._slots.hold(snapshot.slots)
        self._window_pages.hold(snapshot.window_pages.values())
        for twin in [kept for kept in self._kept if (kept.salt, kept.tokens) == (snapshot.salt, snapshot.tokens)]:
            self._forget(twin)
        self._kept.append(snapshot)
        if len(self._kept) > self._most:
            self._forget(self._kept[0])

    def best_for(self, prefix: Sequence[int], salt: str) -> tuple[Snapshot | None, int]:
        """Return the snapshot from which a sequence can take the most tokens of `prefix`, and how many those are."""
        best = None
        most_tokens = 0
        for snapshot in self._kept:
            tokens = self._usable_tokens(snapshot, prefix) if snapshot.salt == salt else 0
            if tokens > most_tokens:
                best = snapshot
                most_tokens = tokens
        return best, most_tokens

    def touch(self, snapshot: Snapshot) -> None:
        """Make a snapshot the last to be evicted."""
        self._kept.remove(snapshot)
        self._kept.append(snapshot)

    def take_from(self, pool: CountedPool) -> int | None:
        """Allocate one item of either pool, evicting snapshots as needed. Return None if that frees none."""
        while not pool.blank and self._kept:
            self._forget(self._kept[0])
        return pool.take() if pool.blank else None

    def _usable_tokens(self, snapshot: Snapshot, prefix: Sequence[int]) -> int:
        """A slot serves only all of its tokens. Window pages serve fewer, as long as they cover that window too."""
        if snapshot.slots:
            length = len(snapshot.tokens)
            return length if prefix[:length] == snapshot.tokens else 0
        common = common_prefix_length(snapshot.tokens, prefix)
        return common if first_page_in_window(common, self._window) in snapshot.window_pages else 0

    def _forget(self, snapshot: Snapshot) -> None:
        self._kept.remove(snapshot)
        self._slots.release(snapshot.slots)
        self._window_pages.release(snapshot.window_pages.values())
