"""How much state a language model gets when it is loaded."""

import math

from qcompile.errors import InputError
from qcompile.runtime.artifact.manifest import Manifest
from qcompile.runtime.artifact.paging import pages_for, pages_in_window
from qcompile.runtime.artifact.step import SLOTS, WINDOW_PAGES, StateSizes

DEFAULT_CONTEXT = 4096
_LEAST_WINDOW_PAGES = 48
_PAGES_PER_WINDOW_PAGE = 6
_SLOT_MEMORY = 512 << 20
_LEAST_SLOTS = 8
_MOST_SLOTS = 256


def choose_context(manifest: Manifest, context: int | None) -> int:
    """Return the given context length, checked, or else the model's own up to `DEFAULT_CONTEXT`."""
    if context is None:
        context = min(manifest.model.context, DEFAULT_CONTEXT)
    longest = manifest.model.longest_context
    if not isinstance(context, int) or not 1 <= context <= longest:
        raise InputError(f"context must be a whole number from 1 to {longest} (this model's longest), not {context!r}")
    return context


def longest_window(manifest: Manifest) -> int:
    """Return the most positions that a layer with window pages sees, or 0 if there is no such layer."""
    if not manifest.step:
        return 0
    caches = [state for state in manifest.step.state if state.is_paged]
    windowed = zip(caches, manifest.model.windows, strict=False)
    return max((window for state, window in windowed if state.unit == WINDOW_PAGES), default=0)


def state_sizes(manifest: Manifest, context: int, cache_tokens: int) -> StateSizes:
    """Size the state for a cache of that many tokens.

    Each whole context in the cache gets two windows and two slots: its own, and room for a step or a snapshot.
    Shorter sequences can be more, so there is a floor too.
    """
    assert manifest.step
    pages = pages_for(cache_tokens)
    contexts = math.ceil(pages / pages_for(context))

    for_contexts = 2 * contexts * pages_in_window(longest_window(manifest))
    window_pages = max(_LEAST_WINDOW_PAGES, pages // _PAGES_PER_WINDOW_PAGE, for_contexts)

    slots = 0
    if slot_bytes := manifest.step.bytes_per(SLOTS):
        affordable = min(_SLOT_MEMORY // slot_bytes, _MOST_SLOTS)
        slots = max(_LEAST_SLOTS, affordable, 2 * contexts)
    return StateSizes(pages=pages, window_pages=min(pages, window_pages), slots=slots)


def memory_needed(manifest: Manifest, context: int | None, cache_tokens: int | None) -> int:
    """Return the bytes of a loaded model's weights and state."""
    weights = sum(size for name, size in manifest.files.items() if name.endswith(manifest.weights))
    if not manifest.step:
        return weights
    context = choose_context(manifest, context)
    return weights + manifest.state_bytes(state_sizes(manifest, context, cache_tokens or context))
