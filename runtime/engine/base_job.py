"""What the scheduler and the engine know about a sequence, whatever is done with its logits."""

import sys
import time
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from qcompile.errors import QcompileError
from qcompile.runtime.engine.lookup import PromptLookup
from qcompile.runtime.sampling.sampler import Choice, Logits


class Job:
    """A sequence of tokens that the engine feeds to the model. `receive` may append more."""

    wants_every_row = False
    """Whether it needs the logits after every token, and not only after the last."""
    needs_logits = True
    """Whether the logits must come to the host. If not, a GPU may sample by `choices`, for `receive_token`."""
    is_constrained = False
    """Whether a grammar makes its `choices` depend on all the tokens before."""
    samples_plainly = False
    """Whether a CPU build may sample by its `choices`, for `receive_pick`. Those then have no mask."""
    is_greedy = False
    """Whether it would only pick the largest logit."""
    lookup: PromptLookup | None = None
    """The proposer of draft tokens. A job without one does not speculate, even if there is a draft model."""
    request: Hashable = None
    """The request that the job belongs to. Its jobs divide its share of the rows and pages."""
    mask_cost = 0.0
    """The time that its last grammar mask took, in rows. It is 0 unless that mask was slow."""
    cache_salt = ""
    """A key to the prefix cache: only jobs with the same salt share pages."""
    image_rows: Mapping[int, NDArray[np.float32]] = {}
    """What takes the place of a token's embedding, by its position."""
    blocks: Sequence[range] = ()
    """The runs of positions that see each other both ways. What is not cached of one must go into a single step."""

    def __init__(self, tokens: list[int], max_cached: int, shareable: int) -> None:
        self.tokens = tokens
        """The prompt, and then the tokens generated so far."""
        self.done = False
        """Set when the job ends or fails. Any thread may set it to cancel the job."""
        self.error: QcompileError | None = None

        self.pages: list[int] = []
        """The job's pages of the KV cache, in order. A waiting job has none."""
        self.window_pages: dict[int, int] = {}
        """Its pages for the layers with a sliding window, by their index in the sequence."""
        self.slots: dict[int, int] = {}
        """Its slots of recurrent state, each by the number of tokens that it holds, or will after a planned step."""
        self.snapshot_lengths: set[int] = set()
        """The numbers of tokens after which those two are to go into the prefix cache."""
        self.cached = 0
        """How many of its tokens are in the KV cache."""
        self.max_cached = max_cached
        """The most tokens that it will ever have in the KV cache."""
        self.shareable = shareable
        """How many of its first tokens may go into the prefix cache."""
        self.reused = 0
        """How many tokens the prefix cache had when the job first started."""
        self.horizon = sys.maxsize
        """The number of cached tokens at which the job pauses, and keeps its pages."""

        self.draft_tokens: list[int] = []
        """Tokens that may follow its own. The next step verifies those that it has room for."""
        self.drafted = 0
        """How many draft tokens have been verified."""
        self.accepted = 0
        """How many draft tokens were accepted."""

        self.turn = 0
        """The job's place among the waiting jobs of other requests."""
        self.overtakers = 0
        """How many jobs have started ahead of it while it lacked pages."""
        self.preempted_at = 0
        """How many tokens it had cached when it was last preempted."""
        self.created_at = time.perf_counter()
        self.admitted_at = 0.0

    @property
    def unfed(self) -> int:
        """The number of tokens that are ready to be fed to the model."""
        return max(0, min(len(self.tokens), self.horizon) - self.cached)

    @property
    def reusable(self) -> int:
        """How many of its first tokens it may take from the prefix cache now. The last one must give logits."""
        return min(self.shareable, len(self.tokens) - 1)

    def block_at(self, position: int) -> range:
        """Return the block with that position, which most are alone in."""
        for block in self.blocks:
            if position in block:
                return block
        return range(position, position + 1)

    def receive(self, logits: Logits) -> None:
        """Take the last token's logits once all tokens are cached, or each chunk's if the job wants every row.

        The job may overwrite them.
        """
        raise NotImplementedError

    def choices(self, position: int, draft_tokens: Sequence[int]) -> list[Choice]:
        """Tell a device how to sample the token at `position`, and the one after each draft token.

        The list may be shorter, and the draft tokens that it leaves out are dropped.
        """
        raise NotImplementedError

    def receive_token(self, token: int) -> None:
        """Take the next token, which has already been sampled."""
        raise NotImplementedError

    def receive_pick(self, token: int, probability: float) -> None:
        """Take the next token, which had that probability before any filter."""
        self.receive_token(token)
