"""The rewrites of a module's graph, run in torch. Nothing here needs IREE."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from transformers.activations import ACT2FN

from qcompile.compiler.frontends.modules.export import export_module
from qcompile.compiler.frontends.modules.interpreter import GraphRunner
from qcompile.compiler.graph.nodes import find_ops
from qcompile.compiler.ops.rows import Activation
from qcompile.compiler.options.recipe_options import RecipeOptions, make_recipe
from qcompile.compiler.passes.assign_formats import pack_weights
from qcompile.compiler.passes.fusion import fuse
from qcompile.compiler.passes.fusion.activations import fuse_activation
from qcompile.compiler.pipelines.fingerprint import content_fingerprint
from qcompile.compiler.workspace.stages import Stages

SPELLINGS = [
    *[(ACT2FN[name], "gelu_tanh") for name in ("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh")],
    (lambda x: x * 0.5 * (1.0 + torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x))), "gelu_tanh"),
    *[(ACT2FN[name], "gelu") for name in ("gelu", "gelu_python")],
    *[(function, "silu") for function in (functional.silu, lambda x: x * x.sigmoid(), lambda x: x / (1 + (-x).exp()))],
    *[(function, "relu") for function in (torch.relu, ACT2FN["relu2"], lambda x: x.clamp(min=0), nn.Threshold(0, 0))],
]
LOOKALIKES = [
    lambda x: x.clamp(min=1e-7),
    lambda x: x.clamp(0, 1e12),
    lambda x: functional.threshold(x, 0.04, 0.0),
    lambda x: functional.leaky_relu(x, 1e-20),
    lambda x: functional.softplus(x, beta=1e6),
    lambda x: functional.hardshrink(x, 0.01).clamp(min=1e-9),
    lambda x: x * (x * 1e9).sigmoid(),
    lambda x: x * x.sigmoid() + x * 0 + 1e-9 - x.sigmoid() * 0,
    lambda x: x * (x.sigmoid() + 1e-20),
    lambda x: (x + 1e6 - 1e6).relu(),
    lambda x: x * 0.5 * (1 + torch.erf(x / 1.4142)),
    lambda x: x + math.inf,
]


class Function(nn.Module):
    def __init__(self, function, *shapes):
        super().__init__()
        self.function = function
        self.weights = nn.ParameterList(torch.randn(shape) for shape in shapes)

    def forward(self, x):
        return self.function(x, *self.weights)


def test_an_activation_is_fused_only_where_it_is_exactly_that_function():
    functions = [*(function for function, _ in SPELLINGS), *LOOKALIKES]
    module = Function(lambda x: [function(own) for function, own in zip(functions, x, strict=True)])
    inputs = [torch.cat([torch.linspace(-5, 5, 1001), torch.tensor([1e-8, -1e-8, 1e13])]) for _ in functions]
    skeleton, _, _ = export_module(module, (inputs,), None)
    fuse_activation(skeleton.graph)
    skeleton.prune()

    fused = {op.rows: op.function for op in find_ops(skeleton.graph, Activation).values()}
    assert [fused.get(node) for node in skeleton.inputs[: len(SPELLINGS)]] == [name for _, name in SPELLINGS]
    found = GraphRunner(skeleton, inputs, is_rounded=False).results()
    torch.testing.assert_close(found[len(SPELLINGS) :], tuple(module(inputs)[len(SPELLINGS) :]), rtol=1e-6, atol=1e-30)


def test_different_views_of_one_weight_are_different_matrices():
    def products(x, square, block):
        views = [square[0:8], square[0:8:2], square[:, 0:8].T, square.T[0:8], square[0:8].T, square[:8, -8:], square]
        views += [block.flatten(1), block.flatten(0, 2), block.permute(0, 2, 3, 1).flatten(1)]
        views += [block.transpose(2, 3).flatten(1), block[:, 0:1].flatten(1), block.flatten(1)[:, 0:1]]
        return [functional.linear(x[:, : view.shape[1]], view) for view in views]

    module = Function(products, (16, 16), (4, 2, 2, 2))
    rows = torch.randn(3, 16)
    skeleton, _, _ = export_module(module, rows, None)
    pack_weights(skeleton, make_recipe(RecipeOptions("fp32"), None), {})
    fuse(skeleton, Stages())
    assert len(skeleton.matrices) == 13
    torch.testing.assert_close(GraphRunner(skeleton, [rows], is_rounded=False).results(), tuple(module(rows)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_fingerprint_changes_with_any_value_and_with_their_order(dtype):
    weight = torch.randn(70, 1025, dtype=dtype)
    variants = [weight, -weight, weight.flip(0), weight.flip(1), weight.roll(4), weight.roll(2048), weight[1:]]
    for place in (0, 31_337, -1):
        variants.append(weight.clone())
        variants[-1].view(torch.int16).view(-1)[place] ^= 1
    assert len(set(map(content_fingerprint, variants))) == len(variants)
    assert content_fingerprint(weight.T.contiguous().T) == content_fingerprint(weight)
    assert content_fingerprint(torch.tensor(1.0, dtype=dtype)) != content_fingerprint(torch.tensor(2.0, dtype=dtype))
