"""The kernels that pick and feed tokens, beside NumPy. The cases have the form of those in gpu_cases.py."""

from functools import partial

import numpy as np

from gpu_runner import Script
from qcompile.compiler.backends.build import compile_vmfb, iree_flags_for
from qcompile.compiler.backends.gpu.sampling.chunks import Chunks
from qcompile.compiler.backends.gpu.sampling.functions import sampling_functions
from qcompile.runtime.runners.gpu_arguments import settings_and_masks
from qcompile.runtime.sampling.sampler import Sampler
from qcompile.runtime.sampling.settings import Settings

FILTERS = [
    {"temperature": 0.7},
    {"temperature": 1.0, "top_p": 0.9},
    {"temperature": 2.0, "top_k": 40},
    {"temperature": 0.8, "min_p": 0.05},
    {"temperature": 1.3, "top_k": 300, "top_p": 0.6, "min_p": 0.01},
]
EXTREMES = [
    {"temperature": 1000.0, "top_k": 2},
    {"temperature": 1e-9},
    {"temperature": 1.0, "top_p": 1e-60},
    {"temperature": 1.0, "min_p": 1.0},
    {"temperature": 1.0, "top_k": 10**12},
]


def probabilities(logits, temperature, top_k=0, top_p=1.0, min_p=0.0):
    """Return each token's probability, by a full sort in double precision. Of equal logits, the first are kept."""
    order = np.argsort(-logits, kind="stable")
    weights = np.exp((logits[order].astype(np.float64) - logits.max()) / temperature)
    weights[min(top_k, len(weights)) or len(weights) :] = 0
    weights[weights.cumsum() - weights >= top_p * weights.sum()] = 0
    weights[weights < min_p] = 0
    found = np.zeros(len(logits))
    found[order] = weights / weights.sum()
    return found


class Rows:
    """Rows for one call of `sample`, with the token that each must give."""

    def __init__(self, chunks):
        self.chunks = chunks
        self.logits = []
        self.choices = []
        self.expected = []

    def add(self, logits, settings, allowed, uniform, expected):
        mask = None if allowed is None else np.packbits(allowed, bitorder="little").tobytes()
        self.logits.append(logits)
        self.choices.append(Sampler(Settings(**settings), []).choice(0, mask)._replace(uniform=uniform))
        self.expected.append(expected)

    def greedy(self, logits, allowed=None):
        masked = logits if allowed is None else np.where(allowed, logits, -np.inf)
        self.add(logits, {}, allowed, 0, masked.argmax() if np.isfinite(logits).all() else -1)

    def draw(self, logits, settings, points, allowed=None):
        """Add a row for each point, aimed at the middle of the token there, where rounding cannot change the result.

        The kernel lays the tokens out chunk by chunk, and each chunk's by falling logit.
        """
        masked = logits if allowed is None else np.where(allowed, logits, -np.inf)
        order = np.lexsort((-masked, np.arange(len(logits)) // self.chunks.length))
        shares = probabilities(masked, **settings)[order]
        middles = shares.cumsum() - shares / 2
        (wide,) = (shares > 1e-5).nonzero()
        for point in points:
            place = wide[np.abs(middles[wide] - point).argmin()]
            self.add(logits, settings, allowed, middles[place], order[place])

    def check(self, script):
        settings, masks = settings_and_masks(self.choices, self.chunks.vocabulary)
        untouched = np.full(len(self.logits) + 2, 7, np.int32)
        tokens = script.call("sample", np.float32(self.logits), settings, masks, untouched)
        script.expect(tokens, np.array([*self.expected, 7, 7]), 0)


def normal(random, size, scale=3.0):
    return (scale * random.normal(size=size)).astype(np.float32)


def thorough_case(chunks, script, random):
    rows = Rows(chunks)
    size = chunks.vocabulary
    for settings in FILTERS:
        rows.draw(normal(random, size), settings, [0, 0.37, 1])
        rows.draw(normal(random, size, 0.3) - 20, settings, [0.6, 1], allowed=random.random(size) < 0.3)
        rows.greedy(normal(random, size))
    for settings in EXTREMES:
        rows.draw(normal(random, size), settings, [0, 1])
    for cut in ({"top_k": size // 2}, {"top_p": 0.7003}):  # Through a run of equal logits.
        rows.draw(np.zeros(size, np.float32), {"temperature": 1.0, **cut}, [0.5, 1])
        rows.draw(normal(random, size, 1).round(), {"temperature": 1.0, **cut}, [0.5, 1])
    only_last = np.arange(size) == size - 1
    for uniform in (0.0, 1.0):  # A number just below 1 is rounded up to it.
        rows.add(normal(random, size), FILTERS[1], only_last, uniform, size - 1)

    tied = normal(random, size, 1)
    tied[[size - 1, size // 2, 90]] = 9
    rows.greedy(tied)
    rows.greedy(tied, allowed=np.arange(size) != 90)
    rows.greedy(np.full(size, -1e30, np.float32))
    for token, value in ((0, np.nan), (size - 1, np.inf), (77, -np.inf)):
        broken = normal(random, size)
        broken[token] = value
        rows.greedy(broken, allowed=np.arange(size) != token)
        rows.add(broken, FILTERS[1], None, 0.5, -1)
    rows.check(script)

    tokens = np.int32([5, -1, 0, -3, -2] * 30)
    chosen = np.int32([11, -1, 13])
    script.expect(script.call("feed", tokens, chosen), np.array([5, 11, 0, 13, 0] * 30), 0)


def large_case(chunks, script, random):
    rows = Rows(chunks)
    size = chunks.vocabulary
    rows.draw(normal(random, size), FILTERS[1], [0.8])
    rows.draw(normal(random, size), FILTERS[4], [1], allowed=random.random(size) < 0.5)
    rows.greedy(np.arange(size, dtype=np.float32))
    rows.check(script)


def sampling_case(fill, chunks, script, platform, random):
    fill(chunks, script, random)
    return sampling_functions(platform, chunks)


CASES = {
    "sampling among 1001": partial(sampling_case, thorough_case, Chunks(1001, 256)),
    "sampling among 100": partial(sampling_case, thorough_case, Chunks.of(100)),
    **{f"sampling among {size}": partial(sampling_case, large_case, Chunks.of(size)) for size in (32001, 262208)},
}


def compile_case(name, target, dump_to=None):
    """Compile a case with the flags of a real build, and return its vmfb and its script."""
    script = Script()
    functions = CASES[name](script, target.platform, np.random.default_rng(0))
    vmfb = compile_vmfb("\n".join(functions), iree_flags_for(target), dump_to)[0]
    return vmfb, script
