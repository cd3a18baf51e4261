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


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory, worker_id):
    """A folder that all the workers of this run see, so that what one has built the other need not."""
    base = tmp_path_factory.getbasetemp()
    folder = (base if worker_id == "master" else base.parent) / "shared"
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture(scope="session", autouse=True)
def cached_vmfbs(shared_folder):
    """Run IREE once for each input. Weights are not in the IR, so many tests build the same vmfb."""
    compile_vmfb = build.compile_vmfb

    def compile_once(source, flags, dump_to):
        digest = hashlib.sha256(repr((source, flags)).encode()).hexdigest()
        path = shared_folder / "vmfbs" / digest
        path.parent.mkdir(exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if dump_to or not path.is_file():
                write_whole(path, pickle.dumps(compile_vmfb(source, flags, dump_to)))
        return pickle.loads(path.read_bytes())

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(build, "compile_vmfb", compile_once)
        yield


@pytest.fixture(autouse=True)
def model_store(tmp_path, monkeypatch):
    """Where the test's commands keep what they compile, in place of the user's store."""
    monkeypatch.setenv("QCOMPILE_MODELS", str(tmp_path / "store"))
    return tmp_path / "store"


@pytest.fixture
def own_cache(tmp_path_factory, monkeypatch):
    """An empty folder in place of the user's cache."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    return folder


@pytest.fixture
def text_file(tmp_path):
    (tmp_path / "prose.txt").write_text(PROSE, encoding="utf-8")
    return tmp_path / "prose.txt"


@pytest.fixture(scope="session")
def tiny_model(shared_folder):
    """A random Llama with a SentencePiece tokenizer, a chat template and two EOS ids. Change only `model_copy`."""
    folder = shared_folder / "models/tiny"
    with FileLock(shared_folder / "tiny.lock"):
        if not folder.exists():
            save_llama(folder, eos_token_id=[2, 7], max_position_embeddings=2048)
            save_sentencepiece(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_artifact(tiny_model, shared_folder):
    """The tiny model in the default recipe. Change only `artifact_copy`.

    An artifact is its own cache and has its own lock, so only the first worker to ask compiles it.
    """
    return qcompile.compile(tiny_model, output=shared_folder / "default/tiny")


@pytest.fixture(scope="session")
def tiny(tiny_artifact):
    """The tiny artifact, loaded."""
    return qcompile.load(tiny_artifact)


@pytest.fixture(scope="session")
def gpu_of(tmp_path_factory, shared_folder):
    """A function that finds a target's GPU, or skips the test: in CI, that is a failure.

    Without an NVIDIA card, CUDA is emulated.
    """
    try:
        find_gpus("cuda")
    except qcompile.DeviceError:
        with contextlib.suppress(FileNotFoundError):  # It needs a C compiler.
            cuda_emulator.install(tmp_path_factory.mktemp("cuda"), shared_folder / "ptx")

    def find(target):
        try:
            return min(find_gpus(target), key=lambda gpu: gpu.rank)
        except qcompile.DeviceError as error:
            if os.environ.get("QCOMPILE_TEST_NEEDS_GPUS"):
                pytest.fail(str(error))
            pytest.skip(str(error))

    return find


@pytest.fixture(scope="session")
def cuda_arch(gpu_of):
    """The CUDA architecture to build for: one with tensor cores, unless this machine's card is older."""
    with contextlib.suppress(qcompile.DeviceError):
        return min("sm_80", find_gpus("cuda")[0].architecture, key=compute_capability)
    return "sm_80"


@pytest.fixture(scope="session")
def gpu_artifact(tiny_model, cuda_arch, shared_folder):
    """The tiny model in the default recipe, with one build for each of the three targets."""
    folder = shared_folder / "all-targets/tiny"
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
    """A function that runs the command in an empty folder, and checks its exit status. A traceback fails the test."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0, stdin=None):
        result = CliRunner().invoke(main, list(map(str, arguments)), input=stdin, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.fixture
def refusal(cli):
    """A function that runs a command that must fail, and returns its message, which must be one line."""

    def run(*arguments, stdin=None):
        result = cli(*arguments, status=1, stdin=stdin)
        message = result.stderr.splitlines()[-1]
        assert message.startswith("Error: ") and not result.stdout
        return message

    return run
