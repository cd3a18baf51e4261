"""Formats that only this file defines: a codec and two entries in tables must be all that a new one needs."""

import numpy as np
import pytest
import torch

import qcompile
from gpu_cases import EXACT, IN_F16, ROWS, compile_case, normal, plain
from gpu_runner import run_script
from qcompile.compiler.backends.gpu.matmul import matmul_kernel, matvec_kernel
from qcompile.compiler.backends.gpu.portable.rows import embedding_kernel
from qcompile.compiler.backends.gpu.subgroups.tiles import FEW_ROWS, matrix_tiles_kernel, to_halves_kernel
from qcompile.compiler.backends.gpu.targets import GpuTarget
from qcompile.compiler.mlir.builder import F32
from qcompile.compiler.weights.codecs import QUANTIZED_CODECS, QuantizedCodec, TableCodec, quantized_codec
from qcompile.compiler.weights.layout import PackedMatrix
from qcompile.compiler.weights.numbers import CACHE_CODECS, Int8Codec
from qcompile.compiler.weights.rounding import quantize
from qcompile.runtime.artifact.formats import PRECISIONS, PrecisionTraits, WeightFormat
from qcompile.runtime.artifact.manifest import read_manifest
from qcompile.runtime.artifact.paging import CACHE_FORMATS, CacheTraits
from qcompile.runtime.artifact.vulkan_levels import VULKAN_LEVELS
from tiers import exhaustive
from tiny import expected_logits, logits_in_chunks, random_tokens, with_stored_weights, worst_error


class Squares4(TableCodec):
    """A table of 16, which the tuned kernels can read."""

    values = tuple(step * abs(step) for step in range(-7, 9))


class Squares8(QuantizedCodec):
    """A formula, which no tuned kernel knows."""

    values = tuple(step * abs(step) for step in range(-128, 128))

    def decode_code(self, code):
        step = (code - 128).to(F32)
        return step * step.apply("math.absf")


class NegatedInt8(Int8Codec):
    """A KV format that gives nonsense if any kernel takes it for int8."""

    def encode(self, number):
        return super().encode(-number)

    def decode(self, stored):
        return -super().decode(stored)

    def pack_word(self, numbers, join_halves):
        return super().pack_word([-number for number in numbers], join_halves)

    def unpack_word(self, word, split_halves):
        return [-number for number in super().unpack_word(word, split_halves)]


@pytest.fixture(autouse=True)
def new_formats(monkeypatch):
    monkeypatch.setitem(PRECISIONS, "squares4", PrecisionTraits(kind="table", bits=4))
    monkeypatch.setitem(QUANTIZED_CODECS, "squares4", Squares4)
    monkeypatch.setitem(PRECISIONS, "squares8", PrecisionTraits(kind="table", bits=8, scale_type="fp32"))
    monkeypatch.setitem(QUANTIZED_CODECS, "squares8", Squares8)
    monkeypatch.setitem(CACHE_FORMATS, "negated", CacheTraits(dtype="int8", item_bytes=1, is_quantized=True))
    monkeypatch.setitem(CACHE_CODECS, "negated", NegatedInt8())


def random_matrix(precision, random, scale_type="fp16"):
    """Return a matrix of an awkward shape, its packed words, and the weights that its codes and scales stand for."""
    format = WeightFormat(precision, group_size=64, scale_type=scale_type)
    matrix = PackedMatrix(format, outputs=70, inputs=203)
    codec = quantized_codec(format)
    original = normal(random, matrix.outputs, matrix.inputs)
    weight = quantize(torch.from_numpy(original), format)
    groups = np.float32(codec.values)[weight.codes] * weight.scale[..., None]
    dense = groups.reshape(matrix.outputs, -1)[:, : matrix.inputs]
    assert np.linalg.norm(dense - original) < 0.15 * np.linalg.norm(original)
    return matrix, codec.pack(weight), dense


@pytest.mark.parametrize("precision", ["squares4", "squares8"])
def test_numpy_decodes_what_was_packed(precision):
    matrix, packed, dense = random_matrix(precision, np.random.default_rng(0))
    assert packed.shape == matrix.type.shape
    np.testing.assert_array_equal(quantized_codec(matrix.format).to_numpy(packed, matrix), dense)


def compile_and_check(model, folder, device="cpu", **options):
    """Compile a model with all three formats, check its logits, and return its build."""
    layers = {"down_proj": "squares8"}
    artifact = qcompile.compile(model, "squares4", output=folder, layers=layers, kv_cache="negated", **options)
    tokens = random_tokens(70)
    expected = expected_logits(with_stored_weights(model, artifact), tokens)
    loaded = qcompile.load(artifact, device=device)
    assert worst_error(loaded.logits(tokens), expected) < 0.1
    assert worst_error(logits_in_chunks(loaded, tokens[:6], rows=1), expected[:6]) < 0.1
    [build] = read_manifest(artifact).builds
    return build


def test_a_model_runs_on_the_cpu(tiny_model, tmp_path):
    build = compile_and_check(tiny_model, tmp_path / "artifact")
    assert any("squares4" in kernel for kernel in build.tuned_kernels)
    assert not any("squares8" in kernel for kernel in build.tuned_kernels)
    [note] = build.notes
    assert note.startswith("2 layers use the much slower reference path")


@pytest.mark.exhaustive
def test_a_model_runs_on_a_card_with_tensor_cores(gpu_of, cuda_arch, tiny_model, tmp_path):
    gpu_of("cuda")
    compile_and_check(tiny_model, tmp_path / "artifact", device="cuda", target="cuda", target_arch=cuda_arch)


def untuned_case(script, platform, random):
    """Run each GPU kernel that reads weights through `Weights`, on the format that no tuned kernel knows."""
    matrix, packed, dense = random_matrix("squares8", random)
    outputs = [plain(matrix)]
    rows = normal(random, 35, matrix.inputs)
    tokens = np.int32([0, 18, 69])
    script.expect(script.call("lookup", tokens, packed), dense[tokens], EXACT)
    script.expect(script.call("matvec", rows[:2], packed), rows[:2] @ dense.T, EXACT)
    script.expect(script.call("matmul", rows, packed), rows @ dense.T, EXACT)
    kernels = [
        embedding_kernel("lookup", platform, ROWS, matrix),
        matvec_kernel("matvec", platform, ROWS, outputs, height=1, epsilon=None),
        matmul_kernel("matmul", platform, ROWS, outputs),
    ]
    if platform.matrix_size:
        halves = script.call("halves", rows, results=2)
        script.expect(script.call("matrices", *halves, packed), rows @ dense.T, IN_F16)
        kernels.append(to_halves_kernel("halves", platform, ROWS, matrix.inputs, None))
        kernels.append(matrix_tiles_kernel("matrices", platform, ROWS, outputs, FEW_ROWS))
    return kernels


@pytest.mark.parametrize(
    "architecture", ["generic", exhaustive("subgroups"), exhaustive("coopmat8"), exhaustive("sm_60")]
)
def test_gpu_kernels_read_an_untuned_format(gpu_of, architecture):
    target = GpuTarget("vulkan" if architecture in VULKAN_LEVELS else "cuda", architecture)
    vmfb, script = compile_case("untuned", target, cases={"untuned": untuned_case})
    gpu = gpu_of(target.name)
    missing = [need for need in VULKAN_LEVELS.get(architecture, ()) if not gpu.features.get(need)]
    if missing:
        pytest.skip(f"compiled, but {gpu.model} lacks {', '.join(missing)}")
    run_script(gpu.open(), vmfb, script)
