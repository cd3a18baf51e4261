import contextlib
import hashlib
import os
import pickle
import shutil

import hypothesis
import pytest
import torch
from click.testing import CliRunner
from filelock import FileLock

import cuda_emulator
import qcompile
from qcompile.cli import main
from qcompile.compiler.backends import build
from qcompile.files import write_whole
from qcompile.runtime.artifact.manifest import compute_capability
from qcompile.runtime.devices.gpus import find_gpus
from tiny import PROSE, save_llama, save_sentencepiece

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis.settings.load_profile("quick")


if "PYTEST_XDIST_WORKER" in os.environ:  # Each worker has a core, and torch's idle threads would spin on the other's.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def quick_builds(tmp_path_factory, worker_id):
    """Weights are not in the IR, so many tests build the same vmfb: IREE builds it once for all workers."""
    own, compile_vmfb = tmp_path_factory.getbasetemp(), build.compile_vmfb
    shared = own if worker_id == "master" else own.parent

    def remembered(source, flags, dump_to):
        kept = shared / hashlib.sha256(repr((source, flags)).encode()).hexdigest()
        with FileLock(kept.with_suffix(".lock")):
            if dump_to or not kept.is_file():
                write_whole(kept, pickle.dumps(compile_vmfb(source, flags, dump_to)))
        return pickle.loads(kept.read_bytes())

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(build, "compile_vmfb", remembered)
        yield


@pytest.fixture
def text_file(tmp_path):
    (tmp_path / "prose.txt").write_text(PROSE, encoding="utf-8")
    return tmp_path / "prose.txt"


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A random Llama with a SentencePiece tokenizer, a chat template and two EOS ids."""
    folder = tmp_path_factory.mktemp("models") / "tiny"
    save_llama(folder, eos_token_id=[2, 7], max_position_embeddings=2048)
    save_sentencepiece(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_artifact(tiny_model, tmp_path_factory):
    """The default recipe. Shared by all tests: change only `artifact_copy`."""
    return qcompile.compile(tiny_model, output=tmp_path_factory.mktemp("artifacts") / "tiny")


@pytest.fixture(scope="session")
def tiny(tiny_artifact):
    return qcompile.load(tiny_artifact)


@pytest.fixture(scope="session")
def gpu_of(tmp_path_factory):
    """Finds a target's GPU, or skips the test: in CI, that is a failure. Without an NVIDIA card, CUDA is emulated."""
    try:
        find_gpus("cuda")
    except qcompile.DeviceError:
        with contextlib.suppress(FileNotFoundError):  # It needs a C compiler.
            cuda_emulator.install(tmp_path_factory.mktemp("cuda"))

    def find(target):
        try:
            return min(find_gpus(target), key=lambda gpu: gpu.rank)
        except qcompile.DeviceError as error:
            (pytest.fail if os.environ.get("QCOMPILE_TEST_NEEDS_GPUS") else pytest.skip)(str(error))

    return find


@pytest.fixture(scope="session")
def cuda_arch(gpu_of):
    """With tensor cores, unless this machine's card is older."""
    with contextlib.suppress(qcompile.DeviceError):
        return min("sm_80", find_gpus("cuda")[0].architecture, key=compute_capability)
    return "sm_80"


@pytest.fixture(scope="session")
def gpu_artifact(tiny_model, cuda_arch, tmp_path_factory):
    """The default recipe, with one build for each of the three targets."""
    folder = tmp_path_factory.mktemp("artifacts") / "everywhere"
    architectures = f"{cuda_arch},generic"
    return qcompile.compile(tiny_model, target="llvm-cpu,cuda,vulkan", target_arch=architectures, output=folder)


@pytest.fixture
def artifact_copy(tiny_artifact, tmp_path):
    return shutil.copytree(tiny_artifact, tmp_path / "artifact")


@pytest.fixture
def model_copy(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs the command in an empty folder, and checks its exit status. A traceback fails the test."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0, stdin=None):
        result = CliRunner().invoke(main, list(map(str, arguments)), input=stdin, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.fixture
def refusal(cli):
    """Runs a command that must fail, and returns its message, which must be one line."""

    def run(*arguments, stdin=None):
        result = cli(*arguments, status=1, stdin=stdin)
        message = result.stderr.splitlines()[-1]
        assert message.startswith("Error: ") and not result.stdout
        return message

    return run
