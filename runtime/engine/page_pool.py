"""Who holds which page of the KV cache, and which tokens a page that nobody holds still has in it.

Remembered pages form a tree for each cache salt: a page's parent has the 64 tokens before its own. Whoever holds a page
also holds its ancestors, and lets go of them last. So the page that has been idle longest is always a leaf.
"""

import heapq
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from qcompile.runtime.artifact.paging import PAGE_SIZE, pages_for

_NO_PAGE = -1
_Content = tuple[int, ...]
_Parent = int | str
"""A page, or the salt that is a tree's root."""


def _common_length(first: _Content, second: _Content) -> int:
    return sum(takewhile(bool, (one == other for one, other in zip(first, second, strict=False))))


class Grant(NamedTuple):
    pages: list[int]
    cached: int
    """How many tokens the pages have already."""
    to_copy: int
    source: int
    """The next `to_copy` tokens are in this page, until a page is next written."""


class PagePool:
    def __init__(self, pages: int) -> None:
        self.capacity = pages
        self.clear()

    def clear(self) -> None:
        """Take back every page, and forget what they have."""
        self._holders = [0] * self.capacity
        self._blank = list(range(self.capacity))
        """A heap: the lowest go first, so that memory is touched only as far as it is needed."""
        self._idle: dict[int, None] = {}
        """Remembered and not held, oldest first."""
        self._children: dict[_Parent, dict[_Content, int]] = {}
        """Of the parents that have any."""
        self._places: dict[int, tuple[_Parent, _Content]] = {}

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    def take(self, count: int) -> list[int]:
        if count > self.available:
            raise ValueError(f"{count} pages wanted, {self.available} free")
        return [self._own(heapq.heappop(self._blank) if self._blank else next(iter(self._idle))) for _ in range(count)]

    def take_for(self, length: int, start: Sequence[int], spare: int, salt: str) -> Grant | None:
        """Pages for `length` tokens that begin with `start`, or None if that would not leave `spare` pages."""
        pages: list[int] = []
        while True:
            parent: _Parent = pages[-1] if pages else salt
            at = len(pages) * PAGE_SIZE
            content = tuple(start[at : at + PAGE_SIZE])
            if len(content) < PAGE_SIZE or content not in self._children.get(parent, ()):
                break
            pages.append(self._children[parent][content])
        if pages_for(length) - sum(self._holders[page] > 0 for page in pages) + spare > self.available:
            return None
        for page in pages:
            self._hold(page)
        common, is_expendable, nearest = self._nearest(parent, content)
        if is_expendable:
            pages.append(self._own(nearest))
        pages += self.take(pages_for(length) - len(pages))
        kept = common if pages[at // PAGE_SIZE] == nearest else 0
        return Grant(pages, at + kept, common - kept, nearest)

    def remember(self, pages: list[int], tokens: Sequence[int], salt: str) -> None:
        """The pages that have these tokens may no longer be written. One that has a twin is exchanged for it."""
        for at in range(pages_for(len(tokens))):
            if pages[at] not in self._places:
                parent: _Parent = pages[at - 1] if at else salt
                content = tuple(tokens[at * PAGE_SIZE : (at + 1) * PAGE_SIZE])
                kept = self._children.setdefault(parent, {}).setdefault(content, pages[at])
                self._places[kept] = parent, content
                self._hold(kept)
                self.release([pages[at]])
                pages[at] = kept

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):
            self._holders[page] -= 1
            if not self._holders[page] and page in self._places:
                self._idle[page] = None
            elif not self._holders[page]:
                heapq.heappush(self._blank, page)

    def _nearest(self, parent: _Parent, content: _Content) -> tuple[int, bool, int]:
        """Of the page that starts most alike: how many tokens agree, whether it may be written over, and which it is.

        Writing over an idle leaf saves a copy and a page, and is worth it if that keeps more tokens than it forgets.
        """
        found = [(0, False, _NO_PAGE)]
        for own, page in self._children.get(parent, {}).items():
            common = _common_length(own, content)
            found.append((common, page in self._idle and page not in self._children and 2 * common > len(own), page))
        return max(found)

    def _hold(self, page: int) -> None:
        self._holders[page] += 1
        self._idle.pop(page, None)

    def _own(self, page: int) -> int:
        """Hold it for writing."""
        self._hold(page)
        if page in self._places:
            parent, content = self._places.pop(page)
            del self._children[parent][content]
            if not self._children[parent]:
                del self._children[parent]
        return page
