"""Damage that keeps a file's size, a load that a compile overtakes, and what a compile leaves behind."""

import hashlib
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import qcompile
from qcompile.compiler.options import recipe_options
from qcompile.compiler.options.request import difference
from qcompile.compiler.workspace import store
from qcompile.runtime import instance
from qcompile.runtime.artifact.manifest import read_manifest
from tiny import edit_json, offsets, random_tokens


def flip_a_bit(path, *, keeps_time=False):
    before, content = path.stat(), bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    if keeps_time:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def reason_to_compile(folder):
    manifest = read_manifest(folder)
    return difference(
        folder, manifest.recipe, manifest.build_options, recipe_options.compiler_versions(), lambda _: None
    )


def test_every_file_has_its_sha256(tiny_artifact):
    manifest = read_manifest(tiny_artifact)
    found = {name: hashlib.sha256((tiny_artifact / name).read_bytes()).hexdigest() for name in manifest.files}
    assert manifest.checksums == found and "weights.irpa" in found


@pytest.mark.parametrize("name", ["model.vmfb", "tokenizer.json", "chat_template.jinja"])
def test_a_changed_bit_is_refused_and_compiled_again(refusal, artifact_copy, name):
    assert reason_to_compile(artifact_copy) is None
    flip_a_bit(artifact_copy / name, keeps_time=True)
    assert f"{name} does not match its checksum" in refusal("run", artifact_copy, "-p", "The")
    assert reason_to_compile(artifact_copy) == f"{name} does not match its checksum"


def test_weights_are_read_when_asked_or_when_their_time_has_changed(cli, refusal, artifact_copy):
    weights, damage = artifact_copy / "weights.irpa", "weights.irpa does not match its checksum"
    weights.touch()
    assert reason_to_compile(artifact_copy) is None
    assert "files match their checksums" in cli("inspect", artifact_copy, "--verify").stderr

    flip_a_bit(weights)
    assert reason_to_compile(artifact_copy) == damage
    assert damage in refusal("rebuild", artifact_copy)

    os.utime(weights, ns=(0, read_manifest(artifact_copy).weights_modified_ns))
    assert reason_to_compile(artifact_copy) is None
    assert damage in refusal("inspect", artifact_copy, "--verify")


def test_a_changed_size_in_the_manifest_is_refused(refusal, artifact_copy):
    edit_json(artifact_copy / "manifest.json", lambda manifest: manifest["model"]["caches"][0].update(heads=1))
    assert "do not match their checksum" in refusal("run", artifact_copy, "-p", "The")


def test_other_compiler_code_compiles_again(tiny_artifact, tmp_path, monkeypatch):
    package = shutil.copytree(qcompile.__path__[0], tmp_path / "qcompile")
    monkeypatch.setattr(recipe_options, "__file__", str(package / "compiler/options/recipe_options.py"))
    assert reason_to_compile(tiny_artifact) is None
    with (package / "compiler/backends/cpu/tiles.py").open("a") as file:
        file.write("\n")
    assert reason_to_compile(tiny_artifact).startswith("compiler's version changed")


@pytest.mark.parametrize("moment", ["place", "JobMaker", "CpuStep"])
def test_a_load_that_a_compile_overtakes_gets_one_version(tiny, artifact_copy, tmp_path, monkeypatch, moment):
    """The new version has other weights, and another EOS in its manifest."""
    newer = shutil.copytree(artifact_copy, tmp_path / "newer")
    np.memmap(newer / "weights.irpa", np.float32, "r+", offsets(newer)["model.norm.weight"], 128)[:] *= 2
    edit_json(newer / "manifest.json", lambda manifest: manifest["text"].update(eos_ids=[9]))
    original = getattr(instance, moment)

    def after_the_swap(*arguments, **keywords):
        monkeypatch.setattr(instance, moment, original)
        store._swap(newer, artifact_copy)
        shutil.rmtree(newer)
        return original(*arguments, **keywords)

    monkeypatch.setattr(instance, moment, after_the_swap)
    model, tokens = qcompile.load(artifact_copy), random_tokens(3)
    assert model._instance.manifest.text.eos_ids == [9]
    np.testing.assert_array_equal(model.logits(tokens), 2 * tiny.logits(tokens))


def test_all_files_follow_the_umask_and_no_lock_is_left(tiny_artifact):
    modes = {stat.S_IMODE(path.stat().st_mode) for path in tiny_artifact.rglob("*") if path.is_file()}
    assert len(modes) == 1
    assert list(tiny_artifact.parent.iterdir()) == [tiny_artifact]


def test_the_lock_admits_one_at_a_time_though_its_file_comes_and_goes(tmp_path):
    counter = tmp_path / "counter"
    counter.write_text("0")

    def count(_):
        with store.locked(tmp_path / "artifact"):
            counter.write_text(str(int(counter.read_text()) + 1))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(count, range(400)))
    assert counter.read_text() == "400" and list(tmp_path.iterdir()) == [counter]
