"""Runs the external compiler stages. A failed one keeps its input and says how to run it again."""

import importlib.util
import logging
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from qcompile.errors import CompileError

_PACKAGES = {"torch-mlir-opt": "torch_mlir", "iree-compile": "iree.compiler"}


def tool_path(tool: str) -> Path:
    """Return the tool's binary inside its wheel, which is there whether or not the environment is on PATH."""
    spec = importlib.util.find_spec(_PACKAGES[tool])
    if spec is None or not spec.submodule_search_locations:
        raise ModuleNotFoundError(name=_PACKAGES[tool])
    package_folder = next(iter(spec.submodule_search_locations))
    return Path(package_folder, "_mlir_libs", tool)


def try_tool(tool: str, source: str, flags: Sequence[str]) -> subprocess.CompletedProcess[str]:
    """Run `tool` on MLIR text, and leave its exit status to the caller."""
    command = [str(tool_path(tool)), *flags, "-"]
    logging.getLogger("qcompile").debug("%s", shlex.join(command))
    return subprocess.run(command, input=source, capture_output=True, encoding="utf-8", errors="replace")


def run_tool(tool: str, source: str, flags: Sequence[str], outputs: Sequence[str] = ()) -> str:
    """Run `tool` on MLIR text and return what it prints. `outputs` are the flags that only name result files."""
    process = try_tool(tool, source, [*flags, *outputs])
    if process.returncode == 0:
        return process.stdout
    folder = _keep_failure(source, process.stderr)
    command = shlex.join([str(tool_path(tool)), *flags, str(folder / "input.mlir"), "-o", str(folder / "output")])
    raise CompileError(
        f"{tool} failed: {_cause(process)}\nIts input and messages are in {folder}. To reproduce:\n  {command}"
    )


def _cause(process: subprocess.CompletedProcess[str]) -> str:
    """Pick the line of a failed tool's messages that best says why it failed."""
    lines = process.stderr.strip().splitlines() or [f"exit status {process.returncode}"]
    error_lines = [line for line in lines if "error" in line.lower()]
    return (error_lines or lines)[0][:300]


def _keep_failure(source: str, messages: str) -> Path:
    """Save a failed tool's input and messages in a new temporary folder, and return that."""
    folder = Path(tempfile.mkdtemp(prefix="qcompile-failed-"))
    try:
        (folder / "input.mlir").write_text(source, encoding="utf-8")
        (folder / "stderr.txt").write_text(messages, encoding="utf-8")
    except OSError:
        shutil.rmtree(folder)
        raise
    return folder
