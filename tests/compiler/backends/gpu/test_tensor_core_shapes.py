"""The kernels that real models get: what their speed rests on, as far as PTX and ptxas can show it."""

import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_cases import FP16, INT4, INT8, ROWS, plain
from kernel_harness import kernel_module, spilled_bytes
from qcompile.compiler.backends.build import compile_vmfb, iree_flags_for
from qcompile.compiler.backends.common.dispatch_groups import Heads, Output, Projection
from qcompile.compiler.backends.gpu.targets import GpuTarget
from qcompile.compiler.backends.gpu.tensor_cores.attention import Rotation, attend_rows_kernel, attend_tiles_kernel
from qcompile.compiler.backends.gpu.tensor_cores.matmul import matmul_kernel
from qcompile.compiler.backends.gpu.tensor_cores.matvec import MOST_INPUTS, matvec_kernel, matvec_shape
from qcompile.compiler.backends.gpu.tensor_cores.tiling import PREFILL_HEIGHT, choose_tiling
from qcompile.compiler.backends.gpu.tensor_cores.warps import MOST_SHARED_BYTES
from qcompile.compiler.weights.layout import PackedMatrix, ceil_div
from qcompile.runtime.artifact.formats import WeightFormat
from qcompile.runtime.artifact.paging import CacheShape
from tiers import exhaustive

TARGET = GpuTarget("cuda", "sm_80")
INT6 = WeightFormat("int6", 64, "int", "e5m3")
HEIGHTS = (8, 32, PREFILL_HEIGHT)


def block_kernels(format, width, hidden, heads, value_format=None):
    square, up, down = (PackedMatrix(format, *shape) for shape in ((width, width), (hidden, width), (width, hidden)))
    keys = PackedMatrix(format, heads.kv * heads.size, width)
    values = replace(keys, format=value_format or format)
    matmuls = {
        "qkv": ([plain(square), plain(keys), plain(values)], 1e-6),
        "o": ([Output((Projection(square),), has_residual=True)], None),
        "gated": ([Output((Projection(up),) * 2, "silu")], 1e-6),
        "down": ([Output((Projection(down),), has_residual=True)], None),
    }
    common = TARGET.platform, ROWS
    for name, (outputs, epsilon) in matmuls.items():
        yield matvec_kernel(f"{name}1", *common, outputs, epsilon, matvec_shape(outputs))
        for height in HEIGHTS:
            yield matmul_kernel(f"{name}{height}", *common, outputs, name != "o", choose_tiling(outputs, height))
    yield attend_rows_kernel("fused", *common, heads, Rotation(0.1, heads.size), None, False)
    yield attend_rows_kernel("rows", *common, heads, None, None, True)
    yield attend_tiles_kernel("tiles", *common, heads, None, True)


def compiled_ptx(folder, *block):
    compile_vmfb(kernel_module(list(block_kernels(*block))), iree_flags_for(TARGET), folder)
    text = "".join(path.read_text() for path in folder.glob("*.ptx"))
    return dict(re.findall(r"\.entry (\w+)\((.*?)^}$", text, re.DOTALL | re.MULTILINE))


@pytest.mark.slow
def test_llama_7b(tmp_path):
    kernels = compiled_ptx(tmp_path, INT4, 4096, 11008, Heads(32, CacheShape(32, 128, "fp16")))
    assert not spilled_bytes(tmp_path, "sm_90")

    for name, records in {"qkv1": 64, "o1": 64, "gated1": 2 * 64, "down1": 172}.items():
        warps = int(re.search(r"\.maxntid (\d+)", kernels[name])[1]) // 32
        before_first_wait = kernels[name].partition("bar.warp.sync")[0]
        assert warps * before_first_wait.count("ld.global.v2") >= 2 * records, "a whole panel is in flight"
        assert kernels[name].count("bar.sync") == 1

    loop = kernels[f"gated{PREFILL_HEIGHT}"].partition("cp.async.wait_group")[2].partition("cp.async.wait_group")[0]
    assert (loop.count("bar.sync"), loop.count("mma.sync")) == (1, 128)
    assert loop.rindex("ld.global") < loop.index("mma.sync"), "the next weights load during the whole stage"


@pytest.mark.parametrize(
    "block",
    [
        exhaustive((INT4, 4096, 11008, Heads(32, CacheShape(32, 128, "fp16")))),
        exhaustive((INT8, 4096, 11008, Heads(32, CacheShape(8, 128, "fp16")))),
        exhaustive((INT4, 2048, 8192, Heads(32, CacheShape(32, 64, "fp16")), INT6)),
        exhaustive((INT4, 4096, 11008, Heads(32, CacheShape(32, 128, "fp16")), INT6)),
    ],
    ids=["7B", "int8 with shared keys", "1.7B", "7B with the default's values"],
)
def test_no_card_spills(tmp_path, block):
    compiled_ptx(tmp_path, *block)
    assert {card: spills for card in ("sm_80", "sm_89", "sm_90") if (spills := spilled_bytes(tmp_path, card))} == {}


FORMATS = st.sampled_from(
    [INT4, INT8, FP16, WeightFormat("int4", 32, "float"), WeightFormat("fp8", 128, "none", "fp32")]
)


@given(st.lists(FORMATS, min_size=1, max_size=2), st.integers(1, 300_000), st.integers(1, MOST_INPUTS), st.booleans())
def test_any_matrix_gets_blocks_that_a_card_can_launch(formats, width, inputs, has_experts):
    outputs = [Output(tuple(Projection(PackedMatrix(each, width, inputs, 64 * has_experts)) for each in formats))]
    shape, steps = matvec_shape(outputs), ceil_div(inputs, 64)
    assert shape.steps_per_warp <= steps <= shape.warps * shape.steps_per_warp
    assert shape.panels * 16 <= shape.warps * 32 <= 1024 and shape.resident_blocks * shape.warps <= 48
    assert shape.resident_blocks <= 16
    sums = len(formats) * shape.warps * shape.panels * 16
    assert shape.warps * shape.steps_per_warp * 128 + 4 * sums <= MOST_SHARED_BYTES
    for height in HEIGHTS:
        tiling = choose_tiling(outputs, height)
        assert tiling.shared_bytes(len(formats)) <= MOST_SHARED_BYTES and tiling.input_stages >= 3
        assert tiling.panels in (1, 2, 4) and tiling.across * tiling.along <= 16
