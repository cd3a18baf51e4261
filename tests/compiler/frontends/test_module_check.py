"""The check of a compiled module against PyTorch. The tests share one module, so that IREE builds it once."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import qcompile
from qcompile.compiler.pipelines import emit, module
from qcompile.runtime.devices import host


class Jumpy(nn.Module):
    """Results that make much of a little rounding."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, 64)
        self.layer = nn.Linear(64, 64, bias=False)

    def forward(self, rows, index):
        scores = self.layer(rows + self.table(index))
        return {"scores": scores, "best": scores.argmax(-1), "signs": scores > 0, "inverse": 1 / scores}


@pytest.fixture
def compile_jumpy(tmp_path):
    torch.manual_seed(0)
    jumpy = Jumpy()
    rows = torch.randn(500, 64)

    def compile_it(index=0, **options):
        return qcompile.compile_module(jumpy, (rows, torch.tensor([index])), "int4", output=tmp_path / "a", **options)

    return compile_it


def test_rounding_is_no_mistake(compile_jumpy, caplog):
    assert compile_jumpy().path.is_dir()
    assert "not checked" not in caplog.text


def test_a_wrong_rewrite_is_refused(compile_jumpy, monkeypatch, tmp_path):
    fuse = module.fuse

    def fuse_wrongly(skeleton, stages):
        fuse(skeleton, stages)
        skeleton.stored["layer.weight"] = skeleton.stored["layer.weight"].derived("", lambda weight: weight * 1.01)

    monkeypatch.setattr(module, "fuse", fuse_wrongly)
    with pytest.raises(qcompile.CompileError, match=r"once its graph is rewritten: result\['scores'\] is off"):
        compile_jumpy()
    assert not (tmp_path / "a").exists()


def test_a_wrong_build_is_refused_unless_the_check_is_off(compile_jumpy, monkeypatch):
    write_weights = emit.write_weights

    def without_a_row(parameter):
        return replace(parameter, source=lambda: parameter.source().index_fill(0, torch.tensor([3]), 0))

    monkeypatch.setattr(
        emit, "write_weights", lambda to, all, plan: write_weights(to, [*map(without_a_row, all)], plan)
    )
    assert compile_jumpy(check=False).path.is_dir()
    with pytest.raises(qcompile.CompileError, match=r"as built for llvm-cpu .*: result\['scores'\] is off"):
        compile_jumpy()


def test_an_example_that_torch_cannot_run_is_announced(compile_jumpy, caplog):
    compile_jumpy(index=4)
    assert "Jumpy is not checked against PyTorch: it fails on its example" in caplog.text


def test_a_build_that_cannot_run_here_is_announced(compile_jumpy, monkeypatch, caplog):
    emit_builds = module.emit

    def emit_and_change_the_cpu(*arguments):
        builds = emit_builds(*arguments)
        monkeypatch.setattr(host, "architecture", lambda: "riscv64")
        return builds

    monkeypatch.setattr(module, "emit", emit_and_change_the_cpu)
    compile_jumpy()
    assert "is not checked against PyTorch, since this machine cannot run it" in caplog.text
