"""The kernels that pick tokens on a GPU, against NumPy."""

import numpy as np
import pytest

from gpu_runner import run_script
from kernel_harness import validate_spirv
from qcompile.compiler.backends.gpu.targets import ANY_GPU, GpuTarget
from qcompile.runtime.sampling.sampler import Sampler
from qcompile.runtime.sampling.settings import Settings
from sampling_cases import CASES, FILTERS, compile_case, probabilities

USUAL = [("cuda", "sampling among 1001"), ("vulkan", "sampling among 1001"), ("vulkan", "sampling among 262208")]


@pytest.mark.parametrize(
    ("target", "name"),
    [
        pytest.param(target, name, marks=[] if (target, name) in USUAL else pytest.mark.exhaustive)
        for target in ANY_GPU
        for name in CASES
    ],
)
def test_kernels(gpu_of, tmp_path, target, name):
    vmfb, script = compile_case(name, GpuTarget(target, ANY_GPU[target]), tmp_path)
    if target == "vulkan":
        validate_spirv(tmp_path)
    run_script(gpu_of(target).open(), vmfb, script)


@pytest.mark.parametrize("settings", FILTERS)
def test_the_kernels_are_held_to_the_distribution_of_the_cpu(settings):
    logits = np.random.default_rng(0).normal(scale=3, size=1001).astype(np.float32)
    tokens, cumulative = Sampler(Settings(**settings), []).candidates(logits.copy(), logits.max())
    found = np.zeros(len(logits))
    found[tokens] = np.diff(cumulative, prepend=0) / cumulative[-1]
    np.testing.assert_allclose(found, probabilities(logits, **settings), atol=1e-6)
