"""Gives sequences their *rolling state*, which holds only what their latest position needs.

That is a slot for the recurrent layers, and the last few pages for the layers with a sliding window. A step reads a
sequence's slot, and writes another after any row that is asked for. So a fork, a snapshot and the undoing of rejected
draft tokens are all a choice of slots, and none is ever copied.
"""

from collections.abc import Callable, Sequence

from qcompile.runtime.artifact.paging import PAGE_SIZE, first_page_in_window, pages_for, pages_in_window
from qcompile.runtime.engine.base_job import Job
from qcompile.runtime.engine.snapshots import CountedPool, Snapshot, Snapshots

_MOST_SNAPSHOTS = 64
_TEMPLATE_TOKENS = 16
"""How many of a prompt's last tokens may be missing from the next turn's, as a template's opening of a thought is."""


class RollingState:
    """The pools of slots and window pages, and their snapshots. A model may have either, both or neither."""

    def __init__(
        self,
        slots: int = 0,
        window_pages: int = 0,
        window: int = 0,
        copy_window_page: Callable[[int, int], None] | None = None,
    ) -> None:
        self.slots = CountedPool(slots)
        self.window_pages = CountedPool(window_pages)
        self._window = window
        self._copy_window_page = copy_window_page
        self.is_used = bool(slots or window_pages)
        self.clear()

    def clear(self) -> None:
        """Take back everything, and forget the snapshots."""
        self.slots = CountedPool(self.slots.capacity)
        self.window_pages = CountedPool(self.window_pages.capacity)
        most = min(self.slots.capacity // 2 or _MOST_SNAPSHOTS, _MOST_SNAPSHOTS)
        self.snapshots = Snapshots(self.slots, self.window_pages, self._window, most)

    def can_admit(self, job: Job, running: Sequence[Job]) -> bool:
        """Whether one more job could get its state. One slot stays spare: a chunk reads one and writes another."""
        if self.slots.capacity and len(running) + 1 >= self.slots.capacity:
            return False
        if not self.window_pages.capacity:
            return True
        held = {page for other in running for page in other.window_pages.values()}
        promised = sum(max(0, self._pages_needed(other) - len(other.window_pages)) for other in running)
        return len(held) + promised + self._pages_needed(job) < self.window_pages.capacity

    def start(self, job: Job, snapshot: Snapshot | None, known_prefix: int) -> None:
        """Give a job the state of its `cached` tokens, and plan its snapshots.

        They are near the end of its prompt, and where that parts from the `known_prefix` tokens of an earlier one.
        """
        ends = (max(0, len(job.tokens) - _TEMPLATE_TOKENS), known_prefix)
        lengths = {end // PAGE_SIZE * PAGE_SIZE for end in ends} | {job.shareable}
        job.snapshot_lengths = {length for length in lengths if job.cached < length <= job.shareable}
        if snapshot:
            self.snapshots.touch(snapshot)
            job.slots = {job.cached: snapshot.slots[0]} if snapshot.slots else {}
            job.window_pages = self._window_of(snapshot.window_pages, job.cached)
            self.slots.hold(job.slots.values())
            self.window_pages.hold(job.window_pages.values())
            self._unshare_last_page(job)
        self.can_go_on(job)

    def can_go_on(self, job: Job) -> bool:
        """Make room for a job's next token or block if there is any. No step of the job may be in flight."""
        unused = [length for length in job.slots if length > job.cached]
        self.slots.release([job.slots.pop(length) for length in unused])
        least_end = job.block_at(job.cached).stop
        return self._window_end(job, least_end) == least_end

    def reserve(self, job: Job, start: int, rows: int) -> int:
        """Make room for a job's rows from position `start`. Return how many there is room for, which may be none."""
        end = self._window_end(job, start + rows)
        if not self.slots.capacity or end <= start:
            return max(0, end - start)
        read_by_queued_step = [length for length in job.slots if length < start and length not in job.snapshot_lengths]
        self.slots.release([job.slots.pop(length) for length in read_by_queued_step])  # The device works in order.
        is_delivered = start == job.cached  # If not, the job may yet end at `start`, and leave that slot to others.
        can_overwrite = is_delivered and start in job.slots and not self.slots.is_shared(job.slots[start])
        if end - start == 1 and can_overwrite:
            return 1
        if not self._reserve_slot(job, end):
            return int(can_overwrite)
        for length in job.snapshot_lengths:
            if start < length < end:
                self._reserve_slot(job, length)
        return end - start

    def reserve_drafts(self, job: Job, start: int, rows: int) -> int:
        """Make room for draft tokens from position `start`, and return for how many. They evict no snapshot's slot."""
        rows = max(0, self._window_end(job, start + rows) - start)
        if self.slots.capacity:
            rows = max(0, min(rows, self.slots.blank - (start not in job.slots)))
            for length in range(start, start + rows + 1) if rows else ():
                self._reserve_slot(job, length)
        return rows

    def settle(self, job: Job) -> None:
        """After a step, take the snapshots that are due, and let go of the state that the job has left behind."""
        for length in sorted(job.snapshot_lengths):
            if length <= job.cached:
                job.snapshot_lengths.remove(length)
                self._take_snapshot(job, length)
        past_lengths = [length for length in job.slots if length < job.cached]
        self.slots.release([job.slots.pop(length) for length in past_lengths])
        first_page = first_page_in_window(job.cached, self._window)
        past_pages = [index for index in job.window_pages if index < first_page]
        self.window_pages.release([job.window_pages.pop(index) for index in past_pages])

    def stop(self, job: Job) -> None:
        """Take back a job's state, and keep it as a snapshot."""
        if 0 < job.cached <= job.shareable:
            self._take_snapshot(job, job.cached)
        self.slots.release(job.slots.values())
        self.window_pages.release(job.window_pages.values())
        job.slots = {}
        job.window_pages = {}

    def _pages_needed(self, job: Job) -> int:
        return min(pages_for(len(job.tokens)), pages_in_window(self._window))

    def _window_of(self, pages: dict[int, int], length: int) -> dict[int, int]:
        """Return those of a sequence's pages that it needs to go on after `length` tokens."""
        first = first_page_in_window(length, self._window)
        return {index: page for index, page in pages.items() if first <= index < pages_for(length)}

    def _unshare_last_page(self, job: Job) -> None:
        """Give a job a copy of the page that it will go on writing, since a snapshot has that too."""
        index = job.cached // PAGE_SIZE
        if index not in job.window_pages:
            return
        copy = self.snapshots.take_from(self.window_pages)
        assert copy is not None and self._copy_window_page, "`can_admit` leaves a page for this"
        self._copy_window_page(job.window_pages[index], copy)
        self.window_pages.release([job.window_pages[index]])
        job.window_pages[index] = copy

    def _window_end(self, job: Job, length: int) -> int:
        """Give a job window pages for `length` tokens, as far as there are any. Return how many it has room for."""
        if not self.window_pages.capacity:
            return length
        for index in range(job.cached // PAGE_SIZE, pages_for(length)):
            if index not in job.window_pages:
                page = self.snapshots.take_from(self.window_pages)
                if page is None:
                    return index * PAGE_SIZE
                job.window_pages[index] = page
        return length

    def _reserve_slot(self, job: Job, length: int) -> bool:
        """Give a job a slot for its state after `length` tokens, and return whether there was one."""
        if length not in job.slots and (slot := self.snapshots.take_from(self.slots)) is not None:
            job.slots[length] = slot
        return length in job.slots

    def _take_snapshot(self, job: Job, length: int) -> None:
        if self.slots.capacity and length not in job.slots:
            return
        slots = [job.slots[length]] if self.slots.capacity else []
        pages = self._window_of(job.window_pages, length)
        self.snapshots.add(Snapshot(tokens=job.tokens[:length], salt=job.cache_salt, slots=slots, window_pages=pages))
