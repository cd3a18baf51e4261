"""The benchmarks are fair to the peers, and do not disturb what they measure."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import costs


def test_a_peer_inherits_no_setting_of_the_compilers():
    script = "import contenders; print(contenders.run('env'))"
    command = [sys.executable, "-c", script]
    folder = Path(__file__).parents[2] / "benchmarks"
    inherited = subprocess.check_output(command, cwd=folder, env={"PATH": "/usr/bin:/bin"}, text=True)
    assert {line.partition("=")[0] for line in inherited.split()} <= {"PATH", "LC_CTYPE"}


def test_timing_the_sampling_leaves_an_answer_as_it_is(tiny):
    answer = partial(tiny.generate, "The", 8, temperature=0.8, top_p=0.95, seed=0, ignore_eos=True, speculate=False)
    answers = []
    with costs.timing(costs.Generation, "choices") as choices, costs.timing(costs.Generation, "receive_pick") as picks:
        costs.pick_seconds(lambda: answers.append(answer().tokens))
    assert answers == [answer().tokens]
    assert len(choices) == len(picks) == 8
