"""qcompile as users install it, outside the checkout."""

import platform
import shutil
import site
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

import qcompile

ROOT = Path(__file__).parents[2]
COMPILER_PACKAGES = ["torch", "transformers", "brevitas", "torch_mlir", "iree.compiler"]


def run(*command, cwd=None, status=0):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, errors="replace")
    assert done.returncode == status, done.stderr
    return done


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a git repository of its own, so that building leaves nothing in this one."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("src", "compiler", "runtime", "shape_libs", "deploy"):
        unwanted = shutil.ignore_patterns("__pycache__", "*.egg-info", "build")
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=unwanted)
    for name in ("pyproject.toml", "requirements-runtime.txt", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
        run(*git, *command)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, repository)  # The wheel is built from the sdist.
    return next(folder.glob("*.whl"))


def environment_with(folder, *requirements):
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    run(sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--no-compile", *requirements)
    return folder / "bin/qcompile"


@pytest.mark.slow
def test_the_wheel_holds_all_three_packages(wheel):
    wanted = {"compiler/backends/cpu/matmul.py", "runtime/engine/loop.py", "shape_libs/custom_ops.mlir", "py.typed"}
    assert {f"qcompile/{name}" for name in wanted} <= set(zipfile.ZipFile(wheel).namelist())


@pytest.mark.exhaustive
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_does_the_main_job(origin, wheel, repository, tiny, tiny_model, tmp_path):
    folder = tmp_path / "venv"
    program = environment_with(folder, "--no-deps", wheel if origin == "wheel" else f"git+file://{repository}")
    # It borrows this environment's dependencies, without the editable install of qcompile.
    (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    where = run(folder / "bin/python", "-c", "import qcompile.compiler as it; print(it.__file__)", cwd=tmp_path)
    assert where.stdout.startswith(str(folder))
    answer = run(program, "run", tiny_model, "-p", "The", "-n", "5", "--json", cwd=tmp_path)
    assert str(tiny.generate("The", 5).tokens) in answer.stdout


@pytest.mark.exhaustive
@pytest.mark.parametrize("origin", ["folder", "git", "requirements"])
def test_the_deployment_install_runs_without_the_compiler(
    origin, request, repository, cli, tiny, tiny_model, tiny_artifact, tmp_path
):
    folder = tmp_path / "venv"
    if origin == "requirements":
        environment_with(folder, "-r", ROOT / "requirements-runtime.txt")
        program = environment_with(folder, "--no-deps", request.getfixturevalue("wheel"))
    else:
        source = f"git+file://{repository}#subdirectory=deploy" if origin == "git" else repository / "deploy"
        program = environment_with(folder, source)
        run(sys.executable, "-m", "pip", "--python", folder / "bin/python", "check")
    for package in COMPILER_PACKAGES:
        run(folder / "bin/python", "-c", f"import {package}", cwd=tmp_path, status=1)
    answer = run(program, "run", tiny_artifact, "-p", "The", "-n", "5", "--json", cwd=tmp_path)
    assert str(tiny.generate("The", 5).tokens) in answer.stdout
    assert "dispatches" in run(program, "inspect", tiny_artifact).stdout
    for command in ([tiny_model], ["rebuild", tiny_artifact]):
        assert run(program, *command, cwd=tmp_path, status=1).stderr.startswith("Error: compiling needs the package")
    stored = cli("run", tiny_model, "-p", "The", "-n", "5").stdout
    assert run(program, "run", tiny_model, "-p", "The", "-n", "5", cwd=tmp_path).stdout == stored


WITHOUT_LINUX = """
import mmap, os, sys, archspec.cpu, click, fastapi, filelock, iree.runtime, psutil, uvicorn
psutil.LINUX = False
for name in dir(os):
    if name.startswith(("sched_", "SCHED_")) or name in ("O_PATH", "register_at_fork"):
        delattr(os, name)
del mmap.MAP_PRIVATE, mmap.MADV_HUGEPAGE
sys.modules["fcntl"] = None
import qcompile.batch.job, qcompile.serve.app, qcompile.serve.listener
qcompile.runtime.devices.host._CPUINFO = None
print(qcompile.load(sys.argv[1]).generate("The", 5).tokens)
"""


@pytest.mark.slow
def test_the_runtime_needs_none_of_linuxs_own_calls(tiny_model, tmp_path):
    """This is no test on macOS or Windows: it only takes away what Python lacks there."""
    level = "avx2" if platform.machine() == "x86_64" else "aarch64"
    artifact = qcompile.compile(tiny_model, output=tmp_path / "out", target_cpu=level)
    expected = qcompile.load(artifact).generate("The", 5).tokens
    assert run(sys.executable, "-c", WITHOUT_LINUX, artifact).stdout.strip() == str(expected)


def test_the_runtimes_requirements_are_the_projects():
    listed = {line for line in (ROOT / "requirements-runtime.txt").read_text().splitlines() if line[0] != "#"}
    assert listed < set(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])


def imported_by(*arguments):
    report = run(sys.executable, "-X", "importtime", "-m", "qcompile", *arguments).stderr
    return {line.rpartition("|")[2].strip() for line in report.splitlines()}


def test_running_imports_no_compiler_and_help_imports_nothing_heavy(tiny_artifact):
    running = imported_by("run", tiny_artifact, "-p", "The", "-n", "2")
    assert "iree.runtime" in running and running.isdisjoint([*COMPILER_PACKAGES, "qcompile.compiler"])
    assert imported_by("--help").isdisjoint([*COMPILER_PACKAGES, "numpy", "iree", "tokenizers"])
