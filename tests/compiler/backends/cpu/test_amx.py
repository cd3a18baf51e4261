"""The AMX kernels on a stand-in for the tile instructions, and the choice of that level."""

import shutil
import signal
from dataclasses import replace

import numpy as np
import pytest

import amx_stand_in
import qcompile
from kernel_harness import Kernels, host_runs
from numpy_kernels import random_weight
from qcompile.compiler.backends.common.dispatch_groups import Output, Projection
from qcompile.compiler.backends.cpu.activations import quantize_kernel
from qcompile.compiler.backends.cpu.amx import permission_initializer
from qcompile.compiler.backends.cpu.isa import INSTRUCTION_SETS
from qcompile.compiler.backends.cpu.matmul import matmul_kernel
from qcompile.compiler.backends.cpu.targets import cpu_level
from qcompile.compiler.weights.layout import PackedMatrix
from qcompile.runtime.artifact.formats import WeightFormat
from qcompile.runtime.devices import amx, host
from tiers import slow

TOKENS = list(range(3, 40))
LEVEL = "avx512-vnni" if host_runs("avx512-vnni") else "avx2"
"""The level of the vector code around the tile instructions."""
needs_vnni = pytest.mark.skipif(LEVEL == "avx2", reason="it needs AVX-512 VNNI around the stand-in")


@pytest.fixture
def stand_in(tmp_path):
    if not host_runs("avx2") or not shutil.which("cc"):
        pytest.skip("the stand-in needs AVX2 and a C compiler")
    with amx_stand_in.installed(tmp_path) as installed:
        yield installed


@pytest.mark.parametrize(
    "format",
    [
        WeightFormat("int4", 64, "int"),
        slow(WeightFormat("int4", 32, "float")),
        slow(WeightFormat("int4", 128, "none")),
        pytest.param(WeightFormat("int8", 64, "int"), marks=[needs_vnni, pytest.mark.slow]),
    ],
    ids=str,
)
def test_tiles_give_the_vector_kernels_bits(stand_in, format):
    random = np.random.default_rng(0)
    matrix = PackedMatrix(format, 100, 200)
    outputs = [Output((Projection(matrix),))]
    isa = INSTRUCTION_SETS[LEVEL]
    texts = [
        permission_initializer(),
        quantize_kernel("quantize", (None,), matrix.inputs, isa.input_form(format)),
        matmul_kernel("tiles", replace(isa, has_tiles=True), (None,), outputs),
        matmul_kernel("vectors", isa, (None,), outputs),
    ]
    kernels = Kernels(LEVEL, texts)
    packed, _ = random_weight(matrix, random)
    rows = random.normal(size=(79, matrix.inputs)).astype(np.float32)
    rows[0] = -3  # Every activation is at its extreme.
    quantized = kernels("quantize", rows)
    expected = kernels("vectors", quantized, packed)

    for is_permitted, count in [(True, 79), (True, 33), (True, 16), (True, 9), (True, 8), (False, 79)]:
        stand_in.permit(is_permitted)
        products = stand_in.products
        np.testing.assert_array_equal(kernels("tiles", quantized[:count], packed), expected[:count])
        assert (stand_in.products > products) == (is_permitted and count > 8)


@pytest.mark.slow
@needs_vnni
def test_a_model_has_the_same_logits_with_tiles_and_without(stand_in, cli, artifact_copy, monkeypatch, caplog):
    cli("rebuild", artifact_copy, "--target-cpu", "avx512-vnni")
    expected = qcompile.load(artifact_copy).logits(TOKENS)
    assert "tuned for amx" in cli("rebuild", artifact_copy, "--target-cpu", "amx").stderr
    vector_features = host.cpu_features().difference(host.AMX_FEATURES)
    for is_permitted in (True, False):
        stand_in.permit(is_permitted)
        features = vector_features.union(host.AMX_FEATURES if is_permitted else ())
        monkeypatch.setattr(host, "cpu_features", lambda features=features: features)
        monkeypatch.setattr(amx, "is_refused", lambda is_permitted=is_permitted: not is_permitted)
        products = stand_in.products
        caplog.clear()
        np.testing.assert_array_equal(qcompile.load(artifact_copy).logits(TOKENS), expected)
        assert (stand_in.products > products) == is_permitted
        assert ("no permission to use AMX" in caplog.text) != is_permitted


def test_a_host_gets_tiles_unless_it_refuses_them_or_faults(monkeypatch):
    flags = "avx avx2 bmi1 bmi2 f16c fma abm movbe avx512bw avx512cd avx512dq avx512f avx512vl avx512_vnni"
    monkeypatch.setattr(host, "architecture", lambda: "x86_64")
    monkeypatch.setattr(host, "cpuinfo", lambda: {"flags": f"{flags} amx_tile amx_int8"})
    for status, level in [(0, "amx"), (amx._REFUSED, "avx512-vnni"), (-signal.SIGILL, "avx512-vnni")]:
        monkeypatch.setattr(amx, "_trial_status", lambda status=status: status)
        assert ("amx-tile" in host.cpu_features()) == (status >= 0)
        assert cpu_level("host").name == level


@pytest.mark.skipif(not host_runs("avx2") or "amx_tile" in host.cpuinfo()["flags"], reason="not such a CPU")
def test_linux_refuses_tiles_on_a_cpu_without_them():
    assert amx.is_refused()
