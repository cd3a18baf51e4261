"""The artifacts that commands compile for a model's name."""

import json
import shutil

import pytest


@pytest.fixture
def stored(model_store, tiny_artifact):
    """Two artifacts of the tiny model, as if a command had compiled them."""
    return [shutil.copytree(tiny_artifact, model_store / owner / "Tiny-int4-llvm-cpu") for owner in ("ours", "theirs")]


def test_a_model_is_compiled_once_for_all_directories(cli, tiny, tiny_model, model_store, tmp_path, monkeypatch):
    assert "is empty" in cli("list").stderr
    first = cli("run", tiny_model, "-p", "The", "-n", 5)
    (entry,) = json.loads(cli("list", "--json").stdout)
    assert entry["path"].startswith(str(model_store)) and not (tmp_path / "artifacts").exists()
    assert (entry["model"], entry["task"]) == (str(tiny_model), "generate") and entry["name"] in cli("list").stdout

    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    again = cli("run", tiny_model, "-p", "The", "-n", 5)
    assert "is up to date" in again.stderr and "is up to date" not in first.stderr
    for name in (entry["name"], "TINY-int4-llvm-cpu"):
        assert cli("run", name, "-p", "The", "-n", 5).stdout == again.stdout == tiny.generate("The", 5).text + "\n"


def test_what_compile_has_put_in_artifacts_comes_first(cli, tiny_model, tiny_artifact, model_store, tmp_path):
    shutil.copytree(tiny_artifact, tmp_path / "artifacts/tiny-int4-llvm-cpu")
    assert "artifacts/tiny-int4-llvm-cpu is up to date" in cli("run", tiny_model, "-p", "The", "-n", 1).stderr
    assert not model_store.exists()


def test_rm_takes_a_listed_name_or_a_models(cli, refusal, stored, tiny_model):
    assert "Choose from ours/Tiny" in refusal("rm", "tiny-int4-llvm-cpu")
    assert "qcompile list" in refusal("rm", "ours/Tiny-int4-llvm-cpu", "other/model")
    assert all(folder.exists() for folder in stored)
    cli("rm", "ours/Tiny-int4-llvm-cpu")
    assert [folder.exists() for folder in stored] == [False, True]
    cli("rm", tiny_model)
    assert not stored[1].exists() and (tiny_model / "config.json").exists()


def test_rm_leaves_what_is_not_an_artifacts(cli, refusal, stored, tmp_path):
    (stored[0] / "ir/notes.txt").write_text("Mine.")
    assert "stays" in cli("rm", stored[0]).stderr
    assert [path.name for path in stored[0].rglob("*")] == ["ir", "notes.txt"]
    (tmp_path / "site").mkdir()
    (tmp_path / "site/manifest.json").write_text("{}")
    assert "left alone" in refusal("rm", "site")


def test_a_damaged_artifact_is_listed_and_can_be_removed(cli, stored):
    (stored[0] / "manifest.json").write_text('{"format": "qcompile-artifact"')
    assert [each["task"] for each in json.loads(cli("list", "--json").stdout)] == ["unreadable", "generate"]
    cli("rm", "ours/Tiny-int4-llvm-cpu")
    assert not stored[0].exists()
