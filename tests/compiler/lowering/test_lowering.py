"""`quant.matmul_rhs_group_quant` through torch-mlir: its shape library, and our lowering against torch-mlir's."""

import iree.runtime as rt
import numpy as np
import pytest
import torch

from qcompile import CompileError, shape_libs
from qcompile.compiler.backends.cpu.targets import cpu_level
from qcompile.compiler.graph.skeleton import Skeleton
from qcompile.compiler.lowering.linking import link_reference
from qcompile.compiler.lowering.to_linalg import import_graph, lower_to_linalg, lower_to_torch_backend
from qcompile.compiler.options.recipe_options import RecipeOptions, make_recipe
from qcompile.compiler.passes.assign_formats import pack_weights
from qcompile.compiler.sources.parameters import Parameter
from qcompile.compiler.weights.codecs import quantized_codec
from qcompile.compiler.weights.layout import PackedMatrix
from qcompile.compiler.weights.rounding import quantize
from qcompile.compiler.workspace.tools import run_tool
from qcompile.runtime.artifact.formats import WeightFormat
from tiny import dequantize

MATRIX = PackedMatrix(WeightFormat("int4", 32, "float"), outputs=24, inputs=64)


def imported(shape, dtype=torch.float32):
    """Return the raw torch IR of one int4 layer, on rows of that shape and dtype."""
    layer = torch.nn.Linear(MATRIX.inputs, MATRIX.outputs, bias=False)
    program = torch.export.export(layer, (torch.empty(shape),))
    skeleton = Skeleton.of(program, known=lambda name: Parameter.of(name, layer.weight))
    pack_weights(skeleton, make_recipe(RecipeOptions("int4", 32, zero_point="float"), None), {})
    for node in (*skeleton.inputs, *skeleton.graph.output_node().all_input_nodes):
        node.meta["val"] = node.meta["val"].to(dtype)
    return import_graph(skeleton.graph)


def the_op(module):
    """Return the line of the one quantized matmul, without its location."""
    (line,) = (line for line in str(module).splitlines() if "quant.matmul_rhs_group_quant" in line)
    return line.partition(" loc(")[0].strip()


@pytest.mark.parametrize(
    ("shape", "dtype", "result"),
    [((5, 64), torch.float32, "[5,24],f32"), ((2, 5, 64), torch.float16, "[2,5,24],f16")],
)
def test_the_shape_library_infers_the_result(shape, dtype, result):
    module = imported(shape, dtype)
    assert the_op(module).endswith("-> !torch.vtensor")
    assert the_op(lower_to_torch_backend(module)).endswith(f"-> !torch.vtensor<{result}>")


def test_lowering_fails_without_the_shape_functions(monkeypatch, tmp_path):
    (tmp_path / "empty.mlir").touch()
    monkeypatch.setattr(shape_libs, "LIBRARY", tmp_path / "empty.mlir")
    with pytest.raises(CompileError, match="torch-mlir-opt failed"):
        lower_to_torch_backend(imported((5, 64)))


def test_the_operands_in_an_artifact_are_the_logical_tensors(tiny_artifact):
    lines = (tiny_artifact / "ir/torch.mlir").read_text().splitlines()
    matmuls = [line for line in lines if '"quant.matmul_rhs_group_quant"' in line]
    operands = "!torch.vtensor<[192,128],ui8>, !torch.vtensor<[192,2,1],f16>, !torch.vtensor<[192,2,1],ui8>"
    assert len(matmuls) == 15
    assert sum(f"{operands}, !torch.int, !torch.int" in line for line in matmuls) == 4


def run_linalg(linalg, function, rows, weights, folder):
    """Compile linalg for this CPU, and call one of its functions on `rows`."""
    run_tool("iree-compile", linalg, cpu_level("host").iree_flags, [f"-o={folder / 'module.vmfb'}"])
    config = rt.Config("local-sync")
    index = rt.ParameterIndex()
    for name, tensor in weights.items():
        index.add_buffer(name, tensor)
    modules = rt.load_vm_modules(
        rt.create_io_parameters_module(config.vm_instance, index.create_provider(scope="model")),
        rt.create_hal_module(config.vm_instance, config.device),
        rt.VmModule.copy_buffer(config.vm_instance, (folder / "module.vmfb").read_bytes()),
        config=config,
    )
    return np.array(modules[-1][function](rows).to_host(), np.float32)


def torch_mlir_lowering(weight):
    """Return torch-mlir's own linalg for the op.

    Its passes take only f16, rank 3, static shapes and literal weights, two codes to a byte.
    """

    def literal(array, element):
        sizes = list(map(str, array.shape))
        type = f"!torch.vtensor<[{','.join(sizes)}],{element}>"
        dense = f'dense<"0x{array.tobytes().hex()}"> : tensor<{"x".join([*sizes, element])}>'
        return f"torch.vtensor.literal({dense}) : {type}", type

    codes = weight.codes.reshape(MATRIX.outputs, -1)
    rhs, rhs_type = literal(codes[:, 0::2] | codes[:, 1::2] << 4, "ui8")
    scale, group_type = literal(weight.scale[..., None].astype(np.float16), "f16")
    point, _ = literal(weight.zero_point[..., None].astype(np.float16), "f16")
    lhs_type = "!torch.vtensor<[1,5,64],f16>"
    result_type = "!torch.vtensor<[1,5,24],f16>"
    source = f"""
    func.func @main(%lhs: {lhs_type}) -> {result_type} {{
      %rhs = {rhs}
      %scale = {scale}
      %point = {point}
      %bits = torch.constant.int 4
      %group = torch.constant.int 32
      %result = torch.operator "quant.matmul_rhs_group_quant"(%lhs, %rhs, %scale, %point, %bits, %group)
          : ({lhs_type}, {rhs_type}, {group_type}, {group_type}, !torch.int, !torch.int) -> {result_type}
      return %result : {result_type}
    }}"""
    passes = "func.func(torch-unpack-quant-tensor,torch-convert-custom-quant-op)"
    pipeline = f"builtin.module({passes},torch-backend-to-linalg-on-tensors-backend-pipeline)"
    return run_tool("torch-mlir-opt", source, [f"--pass-pipeline={pipeline}"])


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(5, 64), (1, 5, 64)])
def test_our_lowering_agrees_with_torch_mlirs(tmp_path, shape):
    random = np.random.default_rng(0)
    weight = quantize(torch.from_numpy(random.normal(size=(24, 64)).astype(np.float32)), MATRIX.format)
    rows = random.normal(size=(1, 5, 64)).astype(np.float16)
    theirs = run_linalg(torch_mlir_lowering(weight), "main", rows, {}, tmp_path)[0]

    torch_ir = lower_to_torch_backend(imported(shape))
    linalg, _bytecode = link_reference(lower_to_linalg(torch_ir, {"weight": MATRIX}))
    weights = {"weight": quantized_codec(MATRIX.format).pack(weight)}
    ours = run_linalg(linalg, "step", rows.astype(np.float32).reshape(shape), weights, tmp_path).reshape(5, 24)

    np.testing.assert_allclose(ours, theirs, atol=0.06)  # torch-mlir sums in f16.
    np.testing.assert_allclose(ours, rows[0] @ dequantize(weight).T, atol=1e-4)
