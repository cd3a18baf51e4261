"""Choosing targets and devices, and what is said when none will do."""

import dataclasses
import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest
from msgspec.structs import replace

import qcompile
from qcompile.compiler.backends.gpu.targets import vulkan_features
from qcompile.compiler.options.build_options import BuildRequest
from qcompile.compiler.options.request import difference
from qcompile.runtime import instance
from qcompile.runtime.artifact.manifest import read_manifest
from qcompile.runtime.artifact.step import StateSizes
from qcompile.runtime.artifact.vulkan_levels import VULKAN_LEVELS
from qcompile.runtime.devices import placement
from qcompile.runtime.devices.gpus import Gpu
from tiny import edit_json

CARD = Gpu("cuda", 0, "A card", 10**10, 0, architecture="sm_89")
INTEGRATED = Gpu("vulkan", 0, "A chip", 10**10, 0, rank=1)
SOFTWARE = Gpu("vulkan", 0, "A program", 10**10, 0, rank=2)


@pytest.fixture
def machine_with(monkeypatch):
    def pretend(*gpus):
        def find(target):
            if found := [gpu for gpu in gpus if gpu.target == target]:
                return found
            raise qcompile.DeviceError(f"there is no {target} driver")

        monkeypatch.setattr(placement, "find_gpus", find)

    return pretend


def best_device(artifact):
    return placement.place(artifact, read_manifest(artifact), sizes=StateSizes(pages=1)).device


def test_the_best_device_is_the_default(gpu_artifact, machine_with, tmp_path, caplog):
    discrete = dataclasses.replace(INTEGRATED, index=1, rank=0)
    for gpus, best in [
        ([], "cpu"),
        ([SOFTWARE], "cpu"),
        ([INTEGRATED], "vulkan:0"),
        ([INTEGRATED, discrete], "vulkan:1"),
        ([CARD, INTEGRATED, discrete], "cuda:0"),
    ]:
        machine_with(*gpus)
        assert best_device(gpu_artifact) == best
    assert not caplog.text

    machine_with(dataclasses.replace(CARD, memory_bytes=1000))
    assert best_device(gpu_artifact) == "cpu" and "running on cpu, because the model needs" in caplog.text

    without_cpu = shutil.copytree(gpu_artifact, tmp_path / "artifact")
    edit_json(without_cpu / "manifest.json", lambda manifest: manifest["builds"].pop(0))
    machine_with(SOFTWARE)
    assert best_device(without_cpu) == "vulkan:0"


@pytest.mark.parametrize(
    ("gpu", "device", "cause"),
    [
        (CARD, "vulkan", "there is no vulkan driver"),
        (CARD, "CUDA:3", "there is no cuda:3. Choose from cuda:0"),
        (CARD, "tpu", "the device cannot be 'tpu'"),
        (dataclasses.replace(CARD, architecture="sm_52"), "cuda", "--target-arch sm_52"),
        (dataclasses.replace(CARD, memory_bytes=10**8), "cuda", "needs 0.51 GB, of which 0.51 GB is a KV cache"),
        (dataclasses.replace(INTEGRATED, features={"bufferDeviceAddress": False}), "vulkan", "bufferDeviceAddress"),
    ],
)
def test_a_device_that_will_not_do(refusal, gpu_artifact, machine_with, gpu, device, cause):
    machine_with(gpu)
    assert cause in refusal("run", gpu_artifact, "-p", "The", "--device", device, "--cache-tokens", 10**6)


def test_memory_that_others_have_taken(refusal, gpu_artifact, gpu_of, machine_with):
    gpu = gpu_of("cuda")
    machine_with(dataclasses.replace(gpu, memory_bytes=10**13))
    message = refusal("run", gpu_artifact, "-p", "The", "--device", "cuda", "--cache-tokens", 10**9)
    assert "needs 512.00 GB" in message and "less than that free" in message


def test_a_driver_that_rejects_the_kernels(refusal, gpu_artifact, gpu_of, tmp_path):
    gpu, artifact = gpu_of("cuda"), shutil.copytree(gpu_artifact, tmp_path / "artifact")
    vmfb = artifact / "model.cuda.vmfb"
    vmfb.write_bytes(vmfb.read_bytes().replace(b"\tret;", b"\tnew;"))
    edit_json(artifact / "manifest.json", lambda manifest: manifest["checksums"].pop(vmfb.name))
    assert "cannot load the kernels" in refusal("run", artifact, "-p", "The", "--device", gpu.name)


def test_a_missing_build_or_driver(refusal, tiny_artifact, gpu_artifact):
    assert "--target llvm-cpu,vulkan`" in refusal("run", tiny_artifact, "-p", "The", "--device", "vulkan")
    command = [sys.executable, "-m", "qcompile", "run", gpu_artifact, "-p", "The", "--device", "vulkan"]
    no_driver = os.environ | dict.fromkeys(["VK_ICD_FILENAMES", "VK_DRIVER_FILES"], os.devnull)
    done = subprocess.run(command, env=no_driver, capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and line.startswith("Error: ") and "Install the GPU's Vulkan driver" in line


def test_devices(cli, gpu_of):
    gpus = gpu_of("cuda"), gpu_of("vulkan")
    listed = {each["name"]: each for each in json.loads(cli("devices", "--json").stdout)["devices"]}
    assert 2**30 < listed["cpu"]["memory_bytes"] <= os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    assert all(listed[gpu.name]["memory_bytes"] > 2**28 for gpu in gpus)
    assert "bufferDeviceAddress" in listed[gpus[1].name]["features"]
    assert all(f"{gpu.name}  " in cli("devices").stdout for gpu in gpus)


@pytest.mark.parametrize(
    ("target", "architectures", "expected"),
    [
        ("Vulkan, CUDA", None, ["cuda sm_60", "cuda sm_80", "vulkan generic", "vulkan subgroups", "vulkan coopmat"]),
        ("cuda", "sm_120,sm_75,sm_120", ["cuda sm_75", "cuda sm_120"]),
        ("cuda,vulkan,cuda", "rdna3,SM_90", ["cuda sm_90", "vulkan rdna3"]),
        ("vulkan", "sm_89", ["vulkan sm_89"]),
    ],
)
def test_each_architecture_goes_to_its_target(target, architectures, expected):
    assert [each.processor for each in BuildRequest(target, target_arch=architectures).options()] == expected


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--target", "metal"], "llvm-cpu, cuda, vulkan"),
        (["--target-arch", "sm_80"], "--target-arch is for GPUs"),
        (["--target", "cuda", "--target-arch", "rdna3"], "unknown --target-arch 'rdna3' for cuda"),
        (["--target", "cuda", "--target-arch", "sm_35"], "sm_60 or later"),
        (["--target", "vulkan", "--target-arch", "rdna99"], "unknown --target-arch 'rdna99'"),
        (["--target", "cuda", "--target-cpu", "avx2"], "--target-cpu is for llvm-cpu"),
    ],
)
def test_targets_that_make_no_sense(refusal, tiny_model, flags, cause):
    assert cause in refusal(tiny_model, *flags)


def test_three_builds_share_their_weights(cli, tiny_model, tiny_artifact, gpu_artifact, cuda_arch):
    (weights,) = gpu_artifact.glob("*.irpa")
    assert weights.read_bytes() == (tiny_artifact / weights.name).read_bytes()
    flags = ["--target", "vulkan,cuda,llvm-cpu", "--target-arch", f"{cuda_arch},generic", "-o", gpu_artifact]
    assert "up to date" in cli(tiny_model, *flags).stderr
    report = json.loads(cli("inspect", gpu_artifact, "--target", "vulkan", "--json").stdout)
    assert {each["name"]: each["kernel"] for each in report["layers"]}["lm_head.weight"].startswith("norm_matvec1_int8")
    assert "mma.m16n8k16" in cli("inspect", gpu_artifact, "--target", "cuda", "--ir", "compiled").stdout


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ["cuda sm_60", "vulkan rdna3"]),
        ({"target_arch": "sm_60,sm_80"}, ["cuda sm_60", "cuda sm_80", "vulkan rdna3"]),
        ({"target": "cuda"}, ["cuda sm_60"]),
    ],
)
def test_a_rebuild_keeps_the_architectures_that_it_does_not_name(changes, expected):
    old = BuildRequest("cuda,vulkan", target_arch="sm_60,rdna3").options()
    assert [each.processor for each in BuildRequest(**changes).after(old).options()] == expected


@pytest.mark.exhaustive
def test_plain_cuda_has_a_build_for_old_cards_and_one_for_new(cli, refusal, tiny_model, machine_with, tmp_path, caplog):
    artifact = tmp_path / cli(tiny_model, "--target", "cuda").stdout.strip()
    assert artifact.name == "tiny-int4-cuda"
    assert sorted(each.name for each in artifact.glob("*.vmfb")) == ["model.cuda-sm_60.vmfb", "model.cuda-sm_80.vmfb"]
    manifest = read_manifest(artifact)
    for card, expected in {"sm_61": "sm_60", "sm_75": "sm_60", "sm_80": "sm_80", "sm_120": "sm_80"}.items():
        machine_with(dataclasses.replace(CARD, architecture=card))
        caplog.clear()
        chosen = placement.place(artifact, manifest)
        assert chosen.build.options.architecture == expected
        assert not chosen.notes(artifact) and not caplog.text
    machine_with(dataclasses.replace(CARD, architecture="sm_52"))
    assert "was built for sm_60" in refusal("run", artifact, "-p", "The")
    (note,) = placement.Placement(manifest.builds[0], CARD).notes(artifact)
    assert note.endswith("--target-arch sm_60,sm_80`")

    assert "op on cuda sm_80" in cli("inspect", artifact).stdout
    assert "op on cuda sm_60" in cli("inspect", artifact, "--target-arch", "sm_60").stdout
    assert "Choose from sm_60, sm_80" in refusal("inspect", artifact, "--target-arch", "sm_90")
    assert "up to date" in cli(*shlex.split(manifest.compile_command(artifact))[1:-1]).stderr
    one_build = BuildRequest("cuda", target_arch="sm_80").options()
    reason = difference(artifact, manifest.recipe, one_build, manifest.versions, lambda source: None)
    assert reason == "architecture changed from sm_60,sm_80 to sm_80"


def test_vulkan_gets_the_best_build_that_it_has_the_features_for(gpu_artifact, machine_with, caplog):
    manifest = read_manifest(gpu_artifact)
    built = manifest.build_for("vulkan", gpu_artifact)
    builds = [
        replace(built, options=options, vulkan_features=vulkan_features(b"", options.architecture))
        for options in BuildRequest("vulkan").options()
    ]
    for level, expected in {"generic": "generic", "coopmat8": "subgroups", "coopmat": "coopmat"}.items():
        features = {need: need in VULKAN_LEVELS[level] for needs in VULKAN_LEVELS.values() for need in needs}
        machine_with(dataclasses.replace(INTEGRATED, features=features))
        chosen = placement.place(gpu_artifact, replace(manifest, builds=builds))
        assert chosen.build.options.architecture == expected and not caplog.text
        if level == "generic":
            with pytest.raises(qcompile.DeviceError, match=r"lacks Vulkan's shuffles.*--target-arch generic`"):
                placement.place(gpu_artifact, replace(manifest, builds=builds[1:]))
    assert not chosen.notes(gpu_artifact)
    (note,) = placement.Placement(builds[0], chosen.gpu).notes(gpu_artifact)
    assert note.endswith("--target-arch generic,coopmat`")


@pytest.mark.exhaustive
def test_rebuild_adds_and_drops_targets(cli, gpu_of, artifact_copy):
    cli("rebuild", artifact_copy, "--target", "vulkan", "--target-arch", "generic")
    assert [each.processor for each in read_manifest(artifact_copy).build_options] == ["vulkan generic"]
    gpu = gpu_of("vulkan")
    assert instance.Instance(artifact_copy, None, None, None).placement.device == gpu.name
    assert ("software device" in cli("run", artifact_copy, "-p", "T", "-n", 1).stderr) == gpu.is_software
