"""The allocator of the KV cache's pages, and the prefix cache: which tokens a page still has when nobody holds it.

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
"""The tokens in one page."""
_Parent = int | str
"""A page, or the salt that is a tree's root."""


def common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    agreements = (one == other for one, other in zip(first, second, strict=False))
    return sum(takewhile(bool, agreements))


class Grant(NamedTuple):
    """The pages given to a sequence that starts, and what the prefix cache had of its tokens."""

    pages: list[int]
    cached: int
    """How many tokens the pages have already."""
    to_copy: int
    """How many more tokens can be had by copying the page `source`."""
    source: int
    """The page to copy from. It keeps those tokens only until a page is next written."""


class _PartialMatch(NamedTuple):
    """A remembered page that starts with some of the wanted tokens. The better of two compares greater."""

    common_tokens: int
    may_overwrite: bool
    page: int


class PagePool:
    """Counts each page's holders, and evicts the least recently used prefix when it needs a page."""

    def __init__(self, pages: int) -> None:
        self.capacity = pages
        self.clear()

    def clear(self) -> None:
        """Take back every page, and empty the prefix cache."""
        self._holders = [0] * self.capacity
        """Each page's reference count."""
        self._blank = list(range(self.capacity))
        """The pages with nothing in them. In this heap the lowest go first, so memory is touched only as needed."""
        self._idle: dict[int, None] = {}
        """The pages that are remembered and not held, oldest first."""
        self._children: dict[_Parent, dict[_Content, int]] = {}
        """The edges of the trees. A leaf has no entry."""
        self._places: dict[int, tuple[_Parent, _Content]] = {}
        """Each remembered page's keys in `_children`."""

    @property
    def available(self) -> int:
        """The number of pages that nobody holds."""
        return len(self._blank) + len(self._idle)

    def take(self, count: int) -> list[int]:
        """Allocate pages for writing: blank ones first, and then the ones that have been idle longest."""
        if count > self.available:
            raise ValueError(f"{count} pages wanted, {self.available} free")
        pages = []
        for _ in range(count):
            page = heapq.heappop(self._blank) if self._blank else next(iter(self._idle))
            self._hold_for_writing(page)
            pages.append(page)
        return pages

    def take_for(self, length: int, prefix: Sequence[int], spare: int, salt: str) -> Grant | None:
        """Allocate pages for `length` tokens, reusing what the prefix cache has of `prefix`.

        Return None, and change nothing, if that would not leave `spare` pages available.
        """
        pages = self._full_pages_of(prefix, salt)
        already_held = sum(self._holders[page] > 0 for page in pages)
        if pages_for(length) - already_held + spare > self.available:
            return None
        for page in pages:
            self._hold(page)

        shared_pages = len(pages)
        cached = shared_pages * PAGE_SIZE
        parent = pages[-1] if pages else salt
        match = self._best_partial_match(parent, tuple(prefix[cached : cached + PAGE_SIZE]))
        if match.may_overwrite:
            self._hold_for_writing(match.page)
            pages.append(match.page)
        pages += self.take(pages_for(length) - len(pages))
        if pages[shared_pages] == match.page:  # By choice or by eviction, its tokens are already in place.
            return Grant(pages=pages, cached=cached + match.common_tokens, to_copy=0, source=match.page)
        return Grant(pages=pages, cached=cached, to_copy=match.common_tokens, source=match.page)

    def known_length(self, prefix: Sequence[int], salt: str) -> int:
        """Return how many of the first tokens of `prefix` the prefix cache has."""
        pages = self._full_pages_of(prefix, salt)
        cached = len(pages) * PAGE_SIZE
        rest = tuple(prefix[cached : cached + PAGE_SIZE])
        return cached + self._best_partial_match(pages[-1] if pages else salt, rest).common_tokens

    def remember(self, pages: list[int], tokens: Sequence[int], salt: str) -> None:
        """Put the pages that have `tokens` into the prefix cache. They may no longer be written.

        A page whose tokens are there already is released, and replaced in `pages` by that twin.
        """
        for index in range(pages_for(len(tokens))):
            page = pages[index]
            if page in self._places:
                continue
            parent: _Parent = pages[index - 1] if index else salt
            content = tuple(tokens[index * PAGE_SIZE : (index + 1) * PAGE_SIZE])
            siblings = self._children.setdefault(parent, {})
            kept = siblings.setdefault(content, page)
            self._places[kept] = (parent, content)
            self._hold(kept)
            self.release([page])
            pages[index] = kept

    def release(self, pages: Sequence[int]) -> None:
        """Let go of a sequence's pages, the last one first."""
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._places:
                self._idle[page] = None
            else:
                heapq.heappush(self._blank, page)

    def _full_pages_of(self, prefix: Sequence[int], salt: str) -> list[int]:
        """Return the remembered pages that the start of `prefix` fills."""
        pages: list[int] = []
        parent: _Parent = salt
        for start in range(0, len(prefix) - PAGE_SIZE + 1, PAGE_SIZE):
            content = tuple(prefix[start : start + PAGE_SIZE])
            page = self._children.get(parent, {}).get(content)
            if page is None:
                break
            pages.append(page)
            parent = page
        return pages

    def _best_partial_match(self, parent: _Parent, wanted: _Content) -> _PartialMatch:
        """Find the child of `parent` that starts with the most of the `wanted` tokens.

        Writing over an idle leaf saves a copy and a page, and is worth it if that keeps more tokens than it forgets.
        """
        best = _PartialMatch(common_tokens=0, may_overwrite=False, page=_NO_PAGE)
        for content, page in self._children.get(parent, {}).items():
            common = common_prefix_length(content, wanted)
            is_idle_leaf = page in self._idle and page not in self._children
            may_overwrite = is_idle_leaf and 2 * common > len(content)
            if (common, may_overwrite, page) > best:
                best = _PartialMatch(common_tokens=common, may_overwrite=may_overwrite, page=page)
        return best

    def _hold(self, page: int) -> None:
        self._holders[page] += 1
        self._idle.pop(page, None)

    def _hold_for_writing(self, page: int) -> None:
        """Hold a page, and take it out of the prefix cache."""
        self._hold(page)
        if page in self._places:
            parent, content = self._places.pop(page)
            del self._children[parent][content]
            if not self._children[parent]:
                del self._children[parent]
