"""Runs a command under NVIDIA's compute-sanitizer."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

import click

TOOLS = {
    # Without padding, a read past one buffer's end may land in the next, and pass.
    "memcheck": ["--padding", "256"],
    "racecheck": [],
}
# A call of the driver that fails is IREE's to handle, and no fault of a kernel.
_FLAGS = ("--error-exitcode", "1", "--report-api-errors", "no", "--print-limit", "10", "--launch-timeout", "120")


def find_sanitizer() -> str:
    folders = [*os.get_exec_path(), "/usr/local/cuda/bin"]
    if nvcc := shutil.which("nvcc"):
        folders.append(str(Path(nvcc).resolve().parent))
    if found := shutil.which("compute-sanitizer", path=os.pathsep.join(folders)):
        return found
    raise click.ClickException("compute-sanitizer is not on PATH. It comes with the CUDA toolkit")


def is_clean(tool: str, command: Sequence[str]) -> bool:
    """Tell whether the command succeeds and the tool reports nothing: not even a warning, which leaves status 0."""
    with subprocess.Popen(
        [find_sanitizer(), "--tool", tool, *TOOLS[tool], *_FLAGS, *command], stdout=subprocess.PIPE, errors="replace"
    ) as process:
        findings = 0
        for line in process.stdout:
            click.echo(line, nl=False)
            findings += sum(map(int, re.findall(r"SUMMARY: (\d+)", line)))
    return process.returncode == 0 and not findings
