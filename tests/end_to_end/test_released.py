"""What earlier releases made, and what they promised, against today's code. See tests/released/README.md."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

import qcompile
from qcompile.runtime.artifact.manifest import ANY_ROWS, FORMAT_VERSION, read_language_model, read_manifest
from qcompile.runtime.devices import host
from released.interface import describe, differences
from tiers import exhaustive, slow
from tiny import worst_error

RELEASED = Path(__file__).parents[1] / "released"
RELEASES = sorted(path.name.removesuffix(".tar.xz") for path in RELEASED.glob("*.tar.xz"))
DEVICES = ("cpu", "cuda", "vulkan")
# Other tests run today's format on GPUs.
ON_EACH_DEVICE = [(release, "cpu") for release in RELEASES] + [
    (exhaustive if release == f"format-{FORMAT_VERSION}" else slow)(release, device)
    for release in RELEASES
    for device in ("cuda", "vulkan")
]
SAME_SUMS = 0.005
ACTIVATION_ROUNDING = 0.08


def read_json(path):
    return json.loads(path.read_text())


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def key_paths(value, path=""):
    """Yield the path of each part of a JSON value, such as `.builds[].options.target`."""
    yield path
    if isinstance(value, list):
        for item in value:
            yield from key_paths(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from key_paths(item, f"{path}.{key}")


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    """Its files, in a folder of its name. No test may change them by reading them."""
    folder = tmp_path_factory.mktemp("released") / request.param
    with tarfile.open(RELEASED / f"{request.param}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    before = contents(folder)
    yield folder
    assert contents(folder) == before


@pytest.fixture
def load(release, request):
    """Loads one of the release's artifacts, or skips the test if this machine lacks the device."""

    def load_on(name, device):
        if device != "cpu":
            return qcompile.load(release / name, device=request.getfixturevalue("gpu_of")(device).name)
        options = read_manifest(release / name).build_options[0]
        if options.architecture != host.architecture() or not set(options.cpu_features) <= set(host.cpu_features()):
            pytest.skip(f"this CPU cannot run {options.cpu}")
        return qcompile.load(release / name, device="cpu")

    return load_on


@pytest.mark.parametrize(("release", "device"), ON_EACH_DEVICE, indirect=["release"])
def test_the_model_gives_its_logits_for_one_row_few_and_many(release, load, device):
    model = load("model", device)
    stored = np.load(release / "logits.npz")
    expected = stored["cpu" if device == "cpu" else "transformers"].astype(np.float32)
    for rows in (1, 11, 70):
        assert worst_error(model.logits(stored["tokens"][:rows].tolist()), expected[:rows]) < SAME_SUMS


@pytest.mark.parametrize(("release", "device"), ON_EACH_DEVICE, indirect=["release"])
def test_the_model_gives_its_greedy_and_seeded_answers(release, load, device):
    stored = read_json(release / "answers.json")
    expected = stored["answers"][device]
    model = load("model", device)
    for name, request in stored["requests"].items():
        result = model.generate(**request)
        assert {field: getattr(result, field) for field in expected[name]} == expected[name], name

    together = model.generate(list(stored["requests"].values()))
    assert [result.tokens for result in together] == [answer["tokens"] for answer in expected.values()]


@pytest.mark.parametrize(("release", "device"), ON_EACH_DEVICE, indirect=["release"])
def test_the_module_gives_its_outputs(release, load, device):
    module = load("module", device)
    stored = np.load(release / "module.npz")
    for rows in (1, 40):
        assert worst_error(module(stored["rows"][:rows]), stored[device][:rows]) < SAME_SUMS


@pytest.mark.parametrize("name", ["model", "module"])
def test_inspect(release, cli, name):
    stored = read_json(release / f"inspect-{name}.json")
    found = json.loads(cli("inspect", release / name, "--json").stdout)
    assert set(key_paths(stored)) <= set(key_paths(found))
    assert (found["sizes"], found["dispatches"]) == (stored["sizes"], stored["dispatches"])

    for target in ("llvm-cpu", "cuda", "vulkan"):
        text = cli("inspect", release / name, "--target", target).stdout
        assert f"op on {target}" in text and all(layer["name"] in text for layer in stored["layers"])
    assert cli("inspect", release / name, "--ir", "linalg").stdout == (release / name / "ir/linalg.mlir").read_text()


@pytest.mark.parametrize("targets", [exhaustive(()), ("--target", "llvm-cpu")], ids=["all", "cpu"])
def test_rebuild_gives_the_model_todays_format_and_kernels(release, cli, gpu_of, tmp_path, targets):
    artifact = shutil.copytree(release / "model", tmp_path / "model")
    cli("rebuild", artifact, *targets)
    assert read_json(artifact / "manifest.json")["format_version"] == FORMAT_VERSION
    assert (artifact / "weights.irpa").read_bytes() == (release / "model/weights.irpa").read_bytes()

    stored = np.load(release / "logits.npz")
    for device in ["cpu"] if targets else DEVICES:
        model = qcompile.load(artifact, device=device if device == "cpu" else gpu_of(device).name)
        for rows in (1, 11, 70):
            found = model.logits(stored["tokens"][:rows].tolist())
            error = worst_error(found, stored["transformers"][:rows].astype(np.float32))
            assert error < (ACTIVATION_ROUNDING if device == "cpu" else SAME_SUMS)


@pytest.mark.parametrize("targets", [exhaustive(()), ("--target", "llvm-cpu,vulkan")], ids=["all", "cpu-and-vulkan"])
def test_rebuild_of_the_module(release, cli, gpu_of, tmp_path, targets):
    artifact = shutil.copytree(release / "module", tmp_path / "module")
    cli("rebuild", artifact, *targets)
    stored = np.load(release / "module.npz")
    for device in ["cpu", "vulkan"] if targets else DEVICES:
        module = qcompile.load(artifact, device=device if device == "cpu" else gpu_of(device).name)
        assert worst_error(module(stored["rows"]), stored["torch"]) < 0.03


@pytest.mark.parametrize("release", ["format-1"], indirect=True)
def test_format_1_gets_its_entry_points_when_it_is_read(release):
    manifest = read_manifest(release / "model")
    on_a_gpu = [("decode", 1), ("step", 16), ("prefill", ANY_ROWS)]
    assert manifest.format_version == FORMAT_VERSION
    assert [list(build.entry_points.items()) for build in manifest.builds] == [[("step", ANY_ROWS)], on_a_gpu, on_a_gpu]
    assert [build.calling_convention for build in manifest.builds[1:]] == [1, 1]
    assert [build.entry_points for build in read_manifest(release / "module").builds] == [{"step": ANY_ROWS}] * 3
    assert read_json(release / "model/manifest.json")["format_version"] == 1


@pytest.mark.slow
def test_the_models_step_is_described_as_a_fresh_compile_describes_it(release, tiny_artifact):
    """Format 1 gets its description by migration. The released model has the tiny model's sizes."""
    assert ("step" in read_json(release / "model/manifest.json")) == (release.name != "format-1")
    assert read_language_model(release / "model").step == read_language_model(tiny_artifact).step
    assert read_manifest(release / "module").step is None


@pytest.mark.slow
def test_bench_keeps_its_keys_and_reuses_a_finished_result(release, load, cli, tmp_path):
    """A result's file is named for the machine and the artifact's path, so the stored one takes a new one's place."""
    load("model", "cpu")
    suite = shutil.copy(release / "suite.json", tmp_path)
    command = ["bench", release / "model", "--suite", suite, "--device", "cpu", "--threads", 1, "--json"]
    stored = read_json(release / "bench.json")
    measured = json.loads(cli(*command).stdout)
    assert set(key_paths(stored)) <= set(key_paths(measured))
    assert (measured["prompt_tokens"], measured["new_tokens"]) == (stored["prompt_tokens"], stored["new_tokens"])

    (old,) = (release / "suite.results").iterdir()
    (new,) = (tmp_path / "suite.results").iterdir()
    shutil.copyfile(old, new)
    reused = json.loads(cli(*command).stdout)["categories"]["chat"]
    assert {key: reused[key] for key in stored["categories"]["chat"]} == stored["categories"]["chat"]


def test_nothing_of_the_interface_has_gone_or_moved(release, load):
    current = describe(load("model", "cpu"), load("module", "cpu"))
    assert differences(read_json(RELEASED / f"{release.name}.json"), current) == []


@pytest.mark.parametrize(
    ("heading", "now", "is_compatible"),
    [
        ("flags", ["b=1", "new", "a"], True),
        ("flags", ["a", "b=2"], False),
        ("flags", None, False),
        ("positional parameters", ["a", "b=1", "new=0"], True),
        ("positional parameters", ["a", "new=0", "b=1"], False),
        ("required parameters", ["a", "b=1", "new"], False),
    ],
)
def test_what_counts_as_a_break(heading, now, is_compatible):
    assert (not differences({heading: ["a", "b=1"]}, {heading: now})) == is_compatible
