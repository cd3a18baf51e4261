"""`compile_module` against the torch module itself."""

import copy
import json
import subprocess
import sys

import brevitas.nn
import brevitas.quant
import numpy as np
import pytest
import torch
from brevitas.quant.shifted_scaled_int import ShiftedUint8WeightGroupQuantFloat
from torch import nn
from torch.export import Dim

import qcompile
from qcompile.evaluation.layers import StoredMatrices
from qcompile.runtime.artifact.manifest import read_manifest
from tiers import exhaustive
from tiny import worst_error


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True)
def every_module_is_checked(caplog):
    yield
    assert not [
        record for record in caplog.get_records("call") if "not checked against PyTorch:" in record.getMessage()
    ]


def mlp():
    return nn.Sequential(nn.Linear(72, 128), nn.GELU(), nn.Dropout(0.5), nn.Linear(128, 10))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "shape", "tolerance"),
    [("int8", (3, 72), 0.03), ("int4", (3, 5, 72), 0.3), ("fp16", (3, 2, 2, 72), 0.002), ("fp32", (1, 5, 72), 1e-5)],
)
def test_an_mlp_with_a_dynamic_batch(precision, shape, tolerance):
    module = mlp()
    before = copy.deepcopy(module.state_dict())
    compiled = qcompile.compile_module(module, (torch.randn(shape),), precision, dynamic_shapes=({0: Dim("batch")},))
    assert module.training and all(torch.equal(each, before[name]) for name, each in module.state_dict().items())
    for batch in (1, 70):
        rows = torch.randn(batch, *shape[1:])
        assert worst_error(compiled(rows).numpy(), module.eval()(rows).numpy()) < tolerance
    np.testing.assert_array_equal(compiled(rows.numpy()), compiled(rows).numpy())
    build = read_manifest(compiled.path).builds[0]
    assert all(precision in kernel for kernel in build.layer_kernels.values()) and len(build.layer_kernels) == 2


class Convolutions(nn.Module):
    """A block of a ResNet, with each of a convolution's settings, and one weight before two norms."""

    def __init__(self, is_in_place):
        super().__init__()
        self.stem = nn.Conv2d(3, 128, (3, 2), stride=(2, 1), padding=(1, 0))
        self.shared = nn.Conv2d(128, 128, 3, padding=2, dilation=2, bias=False)
        self.norms = nn.ModuleList([nn.BatchNorm2d(128), nn.BatchNorm2d(128, affine=False)])
        self.last = nn.Conv2d(128, 16, 1, stride=2)
        self.relu = nn.ReLU(is_in_place)
        for tensor in (*self.norms.parameters(), *(each for each in self.norms.buffers() if each.ndim)):
            tensor.data.uniform_(0.5, 2)

    def forward(self, image):
        features = self.stem(image)
        for norm in self.norms:
            features = self.relu(norm(self.shared(features)) + features)
        return self.last(features), features


@pytest.mark.parametrize(
    ("precision", "is_in_place", "limit"),
    [("fp32", True, 1e-5), pytest.param("int4", False, 0.02, marks=pytest.mark.exhaustive)],
)
def test_convolutions_run_as_matmuls(tmp_path, precision, is_in_place, limit):
    torch.manual_seed(0)
    module = Convolutions(is_in_place).eval()
    batch = ({0: torch.export.Dim("batch")},)
    compiled = qcompile.compile_module(
        module, torch.randn(2, 3, 9, 8), precision, dynamic_shapes=batch, output=tmp_path
    )
    images = torch.randn(3, 3, 9, 8)
    for found, expected in zip(compiled(images), module(images), strict=True):
        assert (found - expected).norm() < limit * expected.norm()
    layers = read_manifest(tmp_path).model.layers
    assert sorted(layer.format.precision for layer in layers) == [
        "fp32",
        *["fp32" if precision == "fp32" else "int8"] * 3,
    ]


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm, self.project = nn.Embedding(50, 40), nn.LayerNorm(40), nn.Linear(40, 120)

    def forward(self, batch, shifts, is_causal=False):
        rows = self.norm(self.table(batch["ids"]) + shifts[0] - shifts[1])
        query, key, value = self.project(rows).unflatten(-1, (3, 2, 20)).permute(2, 0, 3, 1, 4).unbind()
        masked = nn.functional.scaled_dot_product_attention(query, key, value, batch["mask"][:, None, None])
        causal = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=is_causal)
        return {"masked": masked, "rest": (causal, [rows.argmax(-1)], None)}


def encoder_inputs(batch, length):
    mask = torch.rand(batch, length) > 0.3
    mask[-1] = batch == 1
    return {"ids": torch.randint(50, (batch, length)), "mask": mask}, (torch.randn(40), torch.randn(40)), True


@pytest.fixture(scope="module")
def encoder(tmp_path_factory, gpu_of):
    torch.manual_seed(0)
    module, sizes = Encoder(), {0: Dim("batch"), 1: Dim("length", max=200)}
    options = {"dynamic_shapes": ({"ids": sizes, "mask": sizes}, (None, None), None), "target": "llvm-cpu,cuda,vulkan"}
    options["target_arch"] = "sm_60,generic"
    path = qcompile.compile_module(
        module, encoder_inputs(2, 7), "fp32", output=tmp_path_factory.mktemp("a"), **options
    ).path
    return module, path


@pytest.mark.parametrize("target", ["cpu", "cuda", "vulkan"])
def test_nested_inputs_and_masked_attention(encoder, gpu_of, target):
    module, path = encoder
    compiled = qcompile.load(path, device=target if target == "cpu" else gpu_of(target).name)
    for sizes in ((1, 1), (3, 150)):
        batch, shifts, flag = encoder_inputs(*sizes)
        found = compiled(batch, is_causal=flag, shifts=shifts)
        torch.testing.assert_close(found, module(batch, shifts, flag), atol=2e-5, rtol=0)
        assert found.masked is found["masked"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"ids": torch.zeros(2, 7)}, r"batch\['ids'\] has dtype float32, and the module was compiled for int64"),
        ({"ids": np.zeros(7, int)}, r"batch\['ids'\] has shape \[7\], and the module was compiled for \[any, any\]"),
        ({"ids": np.zeros((2, 8), int)}, r"dimension 1 of the argument batch\['mask'\] is 7, and must be 8"),
        ({"ids": np.zeros((2, 201), int)}, "is 201, and the module was compiled for 1 to 200"),
        ({"ids": np.full((2, 7), 50)}, "outside 0 to 49"),
        ({"ids": [[1]]}, "must be a NumPy array or a tensor, not list"),
        ({"other": 1}, r"batch\['other'\] was not in the example"),
    ],
)
def test_a_wrong_input_is_named(encoder, change, cause):
    batch, *others = encoder_inputs(2, 7)
    with pytest.raises(qcompile.InputError, match=cause):
        qcompile.load(encoder[1], device="cpu")(batch | change, *others)


def test_other_wrong_uses(encoder, refusal):
    compiled, (batch, shifts, _) = qcompile.load(encoder[1], device="cpu"), encoder_inputs(2, 7)
    for arguments, cause in [((batch,), "shifts is missing"), ((batch, shifts, False), "is_causal was fixed at True")]:
        with pytest.raises(qcompile.InputError, match=cause):
            compiled(*arguments)
    assert "is a compiled module" in refusal("run", encoder[1], "-p", "The")


def test_the_artifact_is_cached_has_its_ir_and_loads_without_torch(cli):
    module, rows = mlp().eval(), torch.randn(3, 5, 72)
    first = qcompile.compile_module(module, rows, "fp32", output="out")
    made = (first.path / "model.vmfb").stat().st_ino
    assert (qcompile.compile_module(module, rows, "fp32", output="out").path / "model.vmfb").stat().st_ino == made
    module[3].bias += 1
    assert torch.allclose(qcompile.compile_module(module, rows, "fp32", output="out")(rows), first(rows) + 1, atol=1e-6)

    assert "linalg.generic" in cli("inspect", "out", "--ir", "linalg").stdout and "gelu" in cli("inspect", "out").stdout
    program = "import sys; sys.modules['torch'] = None; import numpy, qcompile; "
    program += "print(qcompile.load('out')(numpy.ones((3, 5, 72), 'f'))[0, 0].tolist())"
    found = json.loads(subprocess.check_output([sys.executable, "-c", program]))
    np.testing.assert_allclose(found, module(torch.ones(72)), atol=1e-5)


def test_brevitas_layers_keep_their_scales():
    """Four bits with scales for rows or for groups are far from what a new rounding would give."""
    grouped = {"weight_quant": ShiftedUint8WeightGroupQuantFloat, "weight_group_size": 32, "weight_bit_width": 4}
    rounded = {"input_quant": brevitas.quant.Int8ActPerTensorFloat, "bias_quant": brevitas.quant.Int32Bias}
    module = nn.Sequential(
        brevitas.nn.QuantLinear(72, 64, weight_bit_width=3, weight_scaling_per_output_channel=True, **rounded),
        brevitas.nn.QuantReLU(bit_width=8),
        brevitas.nn.QuantLinear(64, 10, **grouped),
    )
    rows = torch.randn(30, 72)
    module(rows)
    compiled = qcompile.compile_module(module, rows)
    stored = StoredMatrices(compiled.path, read_manifest(compiled.path))
    for at in (0, 2):
        torch.testing.assert_close(stored[f"{at}.weight"], module[at].quant_weight().value, atol=1e-4, rtol=0)
    assert worst_error(compiled(rows).numpy(), module.eval()(rows).numpy()) < 0.05


class Eigenvalues(nn.Module):
    def forward(self, rows):
        return torch.linalg.eigvalsh(rows)


class Branches(nn.Module):
    def forward(self, rows):
        return rows if rows.sum() > 0 else -rows


class Noisy(nn.Module):
    def forward(self, rows):
        return rows + torch.rand_like(rows)


@pytest.mark.parametrize(("kind", "cause"), [(Eigenvalues, "eig"), (Branches, "rows.sum"), (Noisy, "rand_like")])
def test_what_cannot_be_lowered_is_named_with_its_line(kind, cause):
    with pytest.raises(qcompile.CompileError, match=cause) as error:
        qcompile.compile_module(kind(), torch.randn(4, 4))
    assert f"test_modules.py:{kind.forward.__code__.co_firstlineno + 1}" in str(error.value)


class Twice(nn.Module):
    def forward(self, first, second):
        marks = [torch.zeros_like(each).scatter(-1, each.argmax(-1, keepdim=True), 1) for each in (first, second)]
        return marks, [nn.functional.scaled_dot_product_attention(each, each, each) for each in (first, second)]


def test_two_ops_that_write_into_equal_tensors():
    sizes = {2: Dim("length")}
    compiled = qcompile.compile_module(Twice(), tuple(torch.randn(2, 1, 2, 5, 8)), dynamic_shapes=(sizes, sizes))
    inputs = torch.randn(2, 1, 2, 300, 8)
    torch.testing.assert_close(compiled(*inputs), Twice()(*inputs), atol=1e-5, rtol=0)


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(64, 64) for _ in range(3))

    def attend(self, rows):
        heads = [project(rows).unflatten(-1, (2, 32)).transpose(1, 2) for project in self.projections]
        return nn.functional.scaled_dot_product_attention(*heads)

    def forward(self, first, second):
        return self.attend(first), self.attend(second)


def test_each_attentions_matmul_writes_a_cache_of_its_own():
    module = TwoTowers()
    compiled = qcompile.compile_module(module, tuple(torch.randn(2, 3, 150, 64)), "fp32")
    (build,) = read_manifest(compiled.path).builds
    assert build.tuned_kernels == {"matmul_fp32_64x64x64x64_cache_write": 2, "attend": 2}
    inputs = torch.randn(2, 3, 150, 64)
    torch.testing.assert_close(compiled(*inputs), module(*inputs), atol=1e-5, rtol=0)


class InPlace(nn.Module):
    def forward(self, rows):
        rows[rows > 2] = 0
        return rows.mul_(3) + 1


def test_an_argument_that_is_changed_in_place():
    rows = torch.arange(4.0)
    compiled = qcompile.compile_module(InPlace(), rows)
    assert rows.tolist() == [0, 1, 2, 3]
    assert (compiled(rows).tolist(), rows.tolist()) == ([1, 4, 7, 1], [0, 3, 6, 0])


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(3, 3, 1)
        self.norms = nn.Sequential(nn.BatchNorm2d(3), nn.BatchNorm2d(3, affine=False))
        for statistic in (*self.norms.parameters(), *self.norms.buffers()):
            statistic.copy_(torch.rand(statistic.shape) + 0.5)

    def forward(self, image):
        features = self.norms(self.convolution(image))
        features += image
        return features.relu_()


def test_batch_norms_beside_ops_in_place():
    with torch.inference_mode():  # Its weights and statistics are then of a kind that torch restricts.
        module = Residual().eval()
    image = torch.randn(2, 3, 4, 4)
    torch.testing.assert_close(qcompile.compile_module(module, image, "fp32")(image), module(image))


class ManyReaders(nn.ModuleList):
    """As the decoder layers of T5 all read the encoder's result."""

    def forward(self, rows):
        return [layer(rows) for layer in self]


@pytest.mark.parametrize(("target", "architecture"), [("llvm-cpu", None), exhaustive("cuda", "sm_60")])
def test_more_layers_on_one_input_than_a_dispatch_can_bind(target, architecture, request):
    if architecture:
        request.getfixturevalue("gpu_of")(target)
    module = ManyReaders(nn.Linear(8, 8) for _ in range(12))
    rows = torch.randn(2, 8)
    compiled = qcompile.compile_module(module, rows, "fp32", target, target_arch=architecture)
    torch.testing.assert_close(compiled(rows), module(rows))


class TinyBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 8)
        self.project = nn.Sequential(nn.RMSNorm(8), nn.Linear(8, 8), nn.LayerNorm(8))

    def forward(self, tokens):
        heads = self.project(self.table(tokens))[:, None]
        return nn.functional.scaled_dot_product_attention(heads, heads, heads).tanh().softmax(-1)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("target", "architecture"), [("cuda", "sm_60"), ("vulkan", "generic")])
def test_more_rows_than_an_axis_of_a_grid_can_have(target, architecture, gpu_of):
    gpu_of(target)
    module = TinyBlock()
    options = {"dynamic_shapes": ({0: Dim("batch")},), "target_arch": architecture}
    compiled = qcompile.compile_module(module, torch.randint(10, (2, 7)), "fp32", target, **options)
    tokens = torch.randint(10, (9363, 7))
    torch.testing.assert_close(compiled(tokens), module(tokens), atol=1e-4, rtol=0)


class Attention(nn.Module):
    def forward(self, heads, mask):
        return nn.functional.scaled_dot_product_attention(heads, heads, heads, mask)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("target", "architecture"), [("llvm-cpu", None), ("cuda", "sm_60"), ("vulkan", "generic")])
def test_only_minus_infinity_hides_a_whole_row(target, architecture, gpu_of):
    if architecture:
        gpu_of(target)
    mask = torch.randn(5, 5)
    mask[:, 0] = mask[1] = torch.finfo(torch.float32).min
    mask[2] = -torch.inf
    example = (torch.randn(1, 2, 5, 8), mask)
    compiled = qcompile.compile_module(Attention(), example, "fp32", target, target_arch=architecture)
    torch.testing.assert_close(compiled(*example), Attention()(*example), atol=1e-5, rtol=0)


class QuantizedBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(64)
        self.readers = ManyReaders(nn.Linear(64, 64) for _ in range(6))

    def forward(self, rows):
        query, key, value, *others = (
            each.unflatten(2, (2, 32)).transpose(1, 2) for each in self.readers(self.norm(rows))
        )
        return nn.functional.scaled_dot_product_attention(query, key, value) + sum(others)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("target", "architecture"), [("cuda", "sm_80"), ("vulkan", "subgroups")])
def test_a_quantized_module_on_the_faster_gpu_kernels(target, architecture, gpu_of, caplog):
    gpu_of(target)
    module = QuantizedBlock()
    rows = torch.randn(2, 70, 64)
    compiled = qcompile.compile_module(module, rows, "int8", target, target_arch=architecture)
    if "cannot run it" in caplog.text:
        pytest.skip(f"this device cannot run {architecture}")
    assert worst_error(compiled(rows).numpy(), module(rows).numpy()) < 0.03
