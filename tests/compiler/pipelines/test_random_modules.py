"""Small random modules against eager PyTorch. Many share one compile, each with its own input and result."""

import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

import qcompile
from tiers import exhaustive

WIDTHS = (8, 20, 32)
ROWS = 5


def draw_constant(rng):
    """Often zero or one, or so close to them that an op could be taken for a simpler one."""
    return rng.choice([0.0, 1.0, 1e-7, 0.04, 1.001, round(rng.uniform(0, 2), 2)])


def draw_elementwise(rng):
    c = draw_constant(rng)
    choices = {
        f"clamp(min={c})": lambda x: x.clamp(min=c),
        f"log(clamp(min={c} + 1e-7))": lambda x: x.clamp(min=c + 1e-7).log(),
        f"clamp(0, {c} + 0.5)": lambda x: x.clamp(0, c + 0.5),
        f"threshold({c})": lambda x: functional.threshold(x, c, 0.0),
        f"leaky_relu({c})": lambda x: functional.leaky_relu(x, c),
        f"x * sigmoid({c} * x)": lambda x: x * torch.sigmoid(c * x),
        f"x * {c} + 1": lambda x: x * c + 1,
        f"relu(x - {c})": lambda x: torch.relu(x - c),
        f"where(x > {c})": lambda x: torch.where(x > c, x, -x),
        f"x / 2 * (1 + erf(x * {c}))": lambda x: x / 2 * (1 + torch.erf(x * c)),
        "gelu": functional.gelu,
        "gelu_tanh": partial(functional.gelu, approximate="tanh"),
        "silu": functional.silu,
        "tanh": torch.tanh,
    }
    return rng.choice(list(choices.items()))


def draw_slice(rng, length, available):
    step = rng.choice([1, 2])
    start = rng.choice([0, available - length * step])
    return slice(start, start + length * step, step)


class RandomModule(nn.Module):
    """A chain of steps. Its linear layers are all views of one weight."""

    def __init__(self, rng):
        super().__init__()
        size = 2 * max(WIDTHS)
        self.weight = nn.Parameter(torch.randn(size, size) / 5)
        self.vector = nn.Parameter(torch.randn(size))
        self.width = self.input_width = rng.choice(WIDTHS)
        kinds = [self._linear, self._gated, self._norm, self._slice, self._elementwise, self._elementwise]
        self.steps = [self._linear(rng), self._elementwise(rng), *(rng.choice(kinds)(rng) for _ in range(3))]

    def _projection(self, rng, outputs):
        rows, columns = (draw_slice(rng, length, len(self.weight)) for length in (outputs, self.width))
        is_transposed = rng.random() < 0.3
        has_bias = rng.random() < 0.5

        def project(x, weight, vector):
            matrix = (weight.T if is_transposed else weight)[rows, columns]
            return functional.linear(x, matrix, vector[rows] if has_bias else None)

        return f"linear({rows}, {columns}, {is_transposed=}, {has_bias=})", project

    def _linear(self, rng):
        outputs = rng.choice(WIDTHS)
        name, project = self._projection(rng, outputs)
        has_residual = outputs == self.width
        self.width = outputs
        if has_residual:
            return f"x + {name}", lambda x, weight, vector: x + project(x, weight, vector)
        return name, project

    def _gated(self, rng):
        outputs = rng.choice(WIDTHS)
        (gate_name, gate), (up_name, up) = (self._projection(rng, outputs) for _ in range(2))
        name, activate = draw_elementwise(rng)
        self.width = outputs
        return f"{name} of {gate_name} * {up_name}", lambda *given: activate(gate(*given)) * up(*given)

    def _elementwise(self, rng):
        name, function = draw_elementwise(rng)
        return name, lambda x, *_: function(x)

    def _norm(self, rng):
        width = self.width
        epsilon = rng.choice([1e-3, 0.1])
        choices = {
            "layer_norm": lambda x, _, vector: functional.layer_norm(x, [width], vector[:width], None, epsilon),
            "rms_norm": lambda x, *_: functional.rms_norm(x, [width], None, epsilon),
            "rms by hand": lambda x, _, vector: vector[:width] * (x * (x.pow(2).mean(-1, True) + epsilon).rsqrt()),
            "rms of columns": lambda x, _, vector: vector[:width] * (x * (x.pow(2).mean(0, True) + epsilon).rsqrt()),
        }
        return rng.choice(list(choices.items()))

    def _slice(self, rng):
        columns = draw_slice(rng, max(1, self.width // 2), 2 * self.width)
        self.width = max(1, self.width // 2)
        return f"cat(x, -x)[{columns}]", lambda x, *_: torch.cat([x, -x], -1)[:, columns]

    def forward(self, x):
        for _, step in self.steps:
            x = step(x, self.weight, self.vector)
        return x


class SideBySide(nn.ModuleList):
    def forward(self, inputs):
        return [module(x) for module, x in zip(self, inputs, strict=True)]


def draw_modules(seed, count):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    modules = SideBySide(RandomModule(rng) for _ in range(count))
    return modules, lambda: [torch.randn(ROWS, module.input_width) for module in modules]


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize(("seed", "count"), [(0, 10), exhaustive(1, 30), exhaustive(2, 30)])
def test_random_modules_compute_what_pytorch_does(seed, count, tmp_path):
    modules, draw_inputs = draw_modules(seed, count)
    compiled = qcompile.compile_module(modules, (draw_inputs(),), "fp32", output=tmp_path / "modules")
    inputs = draw_inputs()
    for module, found, expected in zip(modules, compiled(inputs), modules(inputs), strict=True):
        assert torch.allclose(found, expected, rtol=1e-3, atol=1e-4), [name for name, _ in module.steps]


@pytest.mark.exhaustive
@pytest.mark.parametrize("precision", ["int4", "int8", "bf16"])
def test_the_check_takes_no_rounding_for_a_mistake(precision, tmp_path, caplog):
    modules, draw_inputs = draw_modules(3, 16)
    assert qcompile.compile_module(modules, (draw_inputs(),), precision, output=tmp_path / "modules").path.is_dir()
    assert "not checked" not in caplog.text
