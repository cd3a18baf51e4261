"""The benchmarks are fair to the peers."""

import subprocess
import sys
from pathlib import Path


def test_a_peer_inherits_no_setting_of_the_compilers():
    script = "import contenders; print(contenders.run('env'))"
    command = [sys.executable, "-c", script]
    folder = Path(__file__).parents[2] / "benchmarks"
    inherited = subprocess.check_output(command, cwd=folder, env={"PATH": "/usr/bin:/bin"}, text=True)
    assert {line.partition("=")[0] for line in inherited.split()} <= {"PATH", "LC_CTYPE"}
