"""The kernel that picks tokens on a CPU, against a full sort in double precision."""

import numpy as np
import pytest

from kernel_harness import FIRST_LEVEL, Kernels
from qcompile.compiler.backends.cpu.isa import INSTRUCTION_SETS
from qcompile.compiler.backends.cpu.sampling import pick_kernel
from qcompile.runtime.artifact.picking import PICK_SETTINGS, PICKS
from qcompile.runtime.sampling.sampler import Sampler
from qcompile.runtime.sampling.settings import Settings
from sampling_cases import EXTREMES, FILTERS, normal, probabilities
from tiers import exhaustive, slow

SIZE = 5003
LEVELS = [
    level if level == FIRST_LEVEL else slow(level) if level == "arm-dotprod" else exhaustive(level)
    for level in INSTRUCTION_SETS
]


@pytest.fixture(scope="module", params=LEVELS)
def pick(request):
    kernels = Kernels(request.param, [pick_kernel("pick", SIZE)])

    def pick(rows, vocabulary=SIZE):
        """Return the picks of rows, each of which is logits, settings and a random number."""
        choices = [Sampler(Settings(**each), []).choice(0, None)._replace(uniform=point) for _, each, point in rows]
        settings = np.array([(*choice[:-1], vocabulary) for choice in choices], PICK_SETTINGS)
        logits = np.float32([logits for logits, *_ in rows])
        picks, *_ = kernels("pick", logits, settings.view(np.int32).reshape(len(rows), -1), results=3)
        return picks.view(PICKS)[:, 0]

    return pick


def draws(logits, settings, points):
    """Yield rows that aim at the middle of a token, where rounding cannot change the result, each with that token."""
    is_sorted = 0 < settings.get("top_k", 0) < len(logits) or settings.get("top_p", 1) < 1
    order = np.argsort(-logits, kind="stable") if is_sorted else np.arange(len(logits))
    shares = probabilities(logits, **settings)[order]
    middles = shares.cumsum() - shares / 2
    (wide,) = (shares > 1e-5).nonzero()
    for point in points:
        place = wide[np.abs(middles[wide] - point).argmin()]
        yield (logits, settings, middles[place]), order[place]


def test_draws_follow_the_filters(pick):
    random = np.random.default_rng(0)
    cases = []
    for settings in [*FILTERS, *EXTREMES, {"temperature": 1.0, "top_p": 0.9995}, {"temperature": 0.5, "top_k": 4000}]:
        for logits in (normal(random, SIZE), normal(random, SIZE, 0.3) - 20, normal(random, SIZE, 8) + 500):
            cases += draws(logits, settings, [0, *random.random(3), 1])
    for cut in ({"top_k": SIZE // 2}, {"top_p": 0.7003}):  # Through a run of equal logits.
        for logits in (np.zeros(SIZE, np.float32), normal(random, SIZE, 1).round()):
            cases += draws(logits, {"temperature": 1.0, **cut}, [0, 0.5, 1])
    rows, expected = zip(*cases, strict=True)
    picks = pick(rows)
    assert picks["token"].tolist() == list(expected)

    unfiltered = [probabilities(logits, max(each["temperature"], 1e-6))[token] for (logits, each, _), token in cases]
    np.testing.assert_allclose(picks["probability"], unfiltered, rtol=1e-4)


def test_the_ends_of_the_random_numbers_stay_within_the_filters(pick):
    random = np.random.default_rng(1)
    rows = [
        (logits, settings, point)
        for settings in [*FILTERS, {"temperature": 1.0, "top_k": 1}]
        for logits in (normal(random, SIZE), normal(random, SIZE, 1).round())
        for point in (0.0, 1.0)
    ]
    for (logits, settings, _), token in zip(rows, pick(rows)["token"], strict=True):
        assert probabilities(logits, **settings)[token] > 0


def test_a_seed_gives_the_tokens_that_it_gives_in_numpy(pick):
    random = np.random.default_rng(2)
    rows, expected = [], []
    for settings in FILTERS:
        sampler = Sampler(Settings(**settings, seed=3), [])
        for index in range(20):
            logits = normal(random, SIZE, 4)
            rows.append((logits, settings, sampler.choice(index, None).uniform))
            expected.append(sampler.pick(logits.copy()))
    assert pick(rows)["token"].tolist() == expected


def test_greedy_takes_the_first_of_the_largest_and_refuses_what_is_not_finite(pick):
    random = np.random.default_rng(3)
    tied = normal(random, SIZE, 1)
    tied[[SIZE - 1, 97, 90, 122]] = 9
    rows = [(tied, {}, 0), (np.arange(SIZE), {}, 0), (np.full(SIZE, -1e30), {}, 0)]
    for token, value in ((0, np.nan), (SIZE - 1, np.inf), (77, -np.inf)):
        broken = normal(random, SIZE)
        broken[token] = value
        rows += [(broken, {}, 0), (broken, FILTERS[1], 0.5)]
    assert pick(rows)["token"].tolist() == [90, SIZE - 1, 0, *[-1] * 6]


def test_logits_past_the_given_vocabulary_are_ignored(pick):
    logits = normal(np.random.default_rng(4), SIZE)
    logits[1001:] = [100, np.nan] * 2001
    cases = [case for settings in FILTERS for case in draws(logits[:1001], settings, [0.3, 1])]
    rows = [(logits, settings, point) for (_, settings, point), _ in cases]
    assert pick(rows, vocabulary=1001)["token"].tolist() == [token for _, token in cases]
