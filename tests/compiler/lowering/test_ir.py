"""Looking at the IR, and building from an edit of it."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import qcompile
from tiny import expected_logits, load_transformers, random_tokens, worst_error

TOKENS = random_tokens(20)


@pytest.fixture(scope="module")
def plain_artifact(tiny_model, tmp_path_factory):
    return qcompile.compile(tiny_model, "fp32", output=tmp_path_factory.mktemp("artifacts") / "plain")


@pytest.mark.parametrize(
    ("stage", "marks"),
    [
        ("torch", ['"quant.matmul_rhs_group_quant"']),
        ("linalg", ["linalg.generic", 'kind = "paged_attention"']),
        ("compiled", ["stream.executable", "@attend"]),
    ],
)
def test_one_block(cli, refusal, tiny_artifact, stage, marks):
    text = cli("inspect", tiny_artifact, "--ir", stage, "--layer", 1).stdout
    assert all(mark in text for mark in marks)
    assert "layers.0" not in text
    assert "lm_head" not in text
    assert 'loc("model.layers.1.mlp.down_proj"("modeling_llama.py":' in text
    assert "Its blocks are 0 to 1" in refusal("inspect", tiny_artifact, "--ir", stage, "--layer", 2)


@pytest.mark.parametrize(
    ("stage", "mark", "later"),
    [("export", "linear.default", "quant"), ("fuse", "rotary", "torch.aten"), ("linalg", "linalg.", "flow.dispatch")],
)
def test_stop_after(cli, tiny_model, stage, mark, later):
    last = Path(cli(tiny_model, "--stop-after", stage).stdout.strip())
    assert mark in last.read_text()
    assert later not in last.read_text()
    assert last == max(last.parent.iterdir())
    assert not list(Path().rglob("*.vmfb"))


@pytest.mark.exhaustive
def test_an_edited_body_is_compiled_as_written(cli, tiny_model, plain_artifact):
    """The edit turns the gate into x / (1 + exp(|x|)). Compiling again then undoes it."""
    artifact = shutil.copytree(plain_artifact, Path("artifact"))
    source = load_transformers(tiny_model)
    text = (artifact / "ir/linalg.mlir").read_text().replace("arith.negf %in :", "math.absf %in :")
    Path("edited.mlir").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert "ops with an edited body" in cli("rebuild", artifact, "--from-ir", "edited.mlir").stderr
    for layer in source.model.layers:
        layer.mlp.act_fn.forward = lambda x: x / (1 + x.abs().exp())
    assert worst_error(qcompile.load(artifact).logits(TOKENS), expected_logits(source, TOKENS)) < 1e-4

    assert "built from edited IR" in cli(tiny_model, "--precision", "fp32", "-o", artifact).stderr
    np.testing.assert_array_equal(qcompile.load(artifact).logits(TOKENS), qcompile.load(plain_artifact).logits(TOKENS))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("arith.negf", "arith.unknown", "edited.mlir:"),
        ("@step(", "@other(", "lacks the artifact's function @step"),
        ('::"model.norm.weight">', '::"mine">', "weights that the artifact does not have"),
    ],
)
def test_a_bad_edit_changes_nothing(refusal, plain_artifact, old, new, cause):
    original = (plain_artifact / "ir/linalg.mlir").read_text()
    Path("edited.mlir").write_text(original.replace(old, new))
    assert cause in refusal("rebuild", plain_artifact, "--from-ir", "edited.mlir")
    assert (plain_artifact / "ir/linalg.mlir").read_text() == original


def test_an_invalid_op_in_a_nested_module_is_reported(plain_artifact, tmp_path):
    """MLIR's threads would hang on it for good, so the command has a process of its own."""
    body = '(%a: i32) { %b = "arith.negf"(%a) : (i32) -> i32\n return }\n'
    edited = tmp_path / "edited.mlir"
    edited.write_text(f"module {{ func.func @f{body} func.func @g{body} }}\nmodule {{}}")
    command = [sys.executable, "-m", "qcompile", "rebuild", plain_artifact, "--from-ir", edited]
    refused = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert refused.returncode == 1
    assert "edited.mlir:1:" in refused.stderr
