"""An op that is defined here, and nowhere else, goes through the whole compiler."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

import qcompile
from qcompile.compiler.frontends.modules.interpreter import GraphRunner
from qcompile.compiler.graph.nodes import aten, find_ops, replace_with_op, sizes
from qcompile.compiler.graph.patterns import Name, matches
from qcompile.compiler.graph.skeleton import Skeleton, export
from qcompile.compiler.mlir.tensors import filled, generic
from qcompile.compiler.ops.in_torch import trace
from qcompile.compiler.ops.op import Op, T
from qcompile.compiler.passes import fusion

FACTOR = 0.3
WIDTH = 24


@dataclass(frozen=True)
class ScaledDot(Op[T], name="scaled_dot"):
    """sum(rows * weight, -1) * factor"""

    rows: T
    weight: T
    factor: float

    def result_shape(self):
        return self.rows.shape[:-1]

    def compute(self):
        return self.rows @ self.weight * self.factor

    def reference_body(self):
        def add_product(element, weight, total):
            return total + element * weight * self.factor

        zeros = filled(self.rows.code, self.rows.sizes[:-1], 0.0)
        return generic("...k,k->...", [self.rows, self.weight], zeros, add_product)


def fuse_scaled_dot(graph):
    """sum(rows * weight, -1) * factor  ->  scaled_dot(rows, weight, factor)"""
    dot = (aten.sum.dim_IntList, (aten.mul.Tensor, Name("rows"), Name("weight")), [-1])
    for node, bound in matches(graph, (aten.mul.Tensor, dot, Name("factor"))):
        replace_with_op(node, ScaledDot(rows=bound["rows"], weight=bound["weight"], factor=bound["factor"]))


class Spelt(torch.nn.Module):
    """The op, as a model would write it."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.linspace(-1, 2, WIDTH))

    def forward(self, rows):
        return (rows * self.weight).sum(-1) * FACTOR


class Traced(Spelt):
    """The op, as a frontend would call it."""

    def forward(self, rows):
        return trace(ScaledDot(rows=rows, weight=self.weight, factor=FACTOR))


def random_rows(count):
    return np.random.default_rng(count).normal(size=(count, WIDTH)).astype(np.float32)


def expected(rows):
    return rows @ np.linspace(-1, 2, WIDTH) * FACTOR


@pytest.fixture
def compile_with_the_op(monkeypatch, tmp_path):
    """Compiles `Spelt` for any number of rows, with the new pass after the others."""
    monkeypatch.setattr(fusion, "_REWRITES", (*fusion._REWRITES, fuse_scaled_dot))
    dynamic_shapes = {"rows": {0: torch.export.Dim("count")}}
    return lambda: qcompile.compile_module(
        Spelt(), (random_rows(5),), "fp32", dynamic_shapes=dynamic_shapes, output=tmp_path / "artifact"
    )


def test_it_is_exported_and_runs_on_the_host():
    rows = random_rows(5)
    inputs = (torch.from_numpy(rows),)
    skeleton = Skeleton.of(export(Traced(), inputs), known=lambda _: None)
    ((node, op),) = find_ops(skeleton.graph, ScaledDot).items()
    assert sizes(node) == (5,)
    assert op.factor == FACTOR

    (result,) = GraphRunner(skeleton, inputs, is_rounded=False).results()
    np.testing.assert_allclose(result.detach().numpy(), expected(rows), atol=1e-5)


def test_it_is_lowered_and_runs_on_the_cpu(compile_with_the_op, tmp_path):
    module = compile_with_the_op()
    assert 'torch.operator "qcompile.scaled_dot"' in (tmp_path / "artifact/ir/torch.mlir").read_text()
    assert 'kind = "scaled_dot"' in (tmp_path / "artifact/ir/linalg.mlir").read_text()

    rows = random_rows(7)
    np.testing.assert_allclose(np.asarray(module(rows)), expected(rows), atol=1e-5)


@pytest.mark.parametrize(
    ("method", "stage"), [("compute", "once its graph is rewritten"), ("reference_body", "as built for llvm-cpu")]
)
def test_the_checks_catch_a_mistake_in_it(compile_with_the_op, monkeypatch, method, stage):
    correct = getattr(ScaledDot, method)
    monkeypatch.setattr(ScaledDot, method, lambda op: correct(ScaledDot(op.rows, op.weight, factor=1.0)))
    with pytest.raises(qcompile.CompileError, match=stage):
        compile_with_the_op()
