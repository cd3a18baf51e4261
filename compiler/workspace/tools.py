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
    """The binary inside its wheel, which is there whether or not the environment is on PATH."""
    spec = importlib.util.find_spec(_PACKAGES[tool])
    if spec is None or not spec.submodule_search_locations:
        raise ModuleNotFoundError(name=_PACKAGES[tool])
    return Path(next(iter(spec.submodule_search_locations)), "_mlir_libs", tool)


def try_tool(tool: str, source: str, flags: Sequence[str]) -> subprocess.CompletedProcess[str]:
    command = [str(tool_path(tool)), *flags, "-"]
    logging.getLogger("qcompile").debug("%s", shlex.join(command))
    return subprocess.run(command, input=source, capture_output=True, encoding="utf-8", errors="replace")


def run_tool(tool: str, source: str, flags: Sequence[str], outputs: Sequence[str] = ()) -> str:
    """Run `tool` on MLIR text and return what it prints. `outputs` are the flags that only name result files."""
    done = try_tool(tool, source, [*flags, *outputs])
    if done.returncode == 0:
        return done.stdout
    lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
    cause = next((line for line in lines if "error" in line.lower()), lines[0])[:300]
    kept = Path(tempfile.mkdtemp(prefix="qcompile-failed-"))
    try:
        (kept / "input.mlir").write_text(source, encoding="utf-8")
        (kept / "stderr.txt").write_text(done.stderr, encoding="utf-8")
    except OSError:
        shutil.rmtree(kept)
        raise
    again = shlex.join([str(tool_path(tool)), *flags, str(kept / "input.mlir"), "-o", str(kept / "output")])
    raise CompileError(f"{tool} failed: {cause}\nIts input and messages are in {kept}. To reproduce:\n  {again}")
