"""The `qcompile` program's own exit."""

import subprocess
import sys

import pytest

PROGRAM = """
import atexit, sys, types
import qcompile.__main__ as program

def main():
    sys.modules["torch"] = types.ModuleType("torch")
    atexit.register(print, "handler")
    print("buffered", end=" ")
    sys.exit({status})

program.main = main
program.run()
"""


@pytest.mark.parametrize("status", [0, 3])
def test_output_exit_handlers_and_the_status_survive_a_quick_exit(status):
    done = subprocess.run([sys.executable, "-E", "-c", PROGRAM.format(status=status)], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (status, "buffered handler\n")
