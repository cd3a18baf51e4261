"""The manifest's description of the step: it is true, the runners follow it, and a load refuses a bad one."""

import json
import shutil

import msgspec
import numpy as np
import pytest
from iree.compiler import ir

import qcompile
from qcompile.bench.profile import profile
from qcompile.compiler.backends.build import compile_vmfb, iree_flags_for
from qcompile.compiler.backends.common.recording import RECORDS_COMMANDS
from qcompile.compiler.backends.cpu.targets import cpu_level
from qcompile.compiler.backends.gpu.sampling.chunks import Chunks
from qcompile.compiler.backends.gpu.sampling.functions import sampling_functions
from qcompile.compiler.backends.gpu.targets import ANY_GPU, GpuTarget
from qcompile.runtime.artifact.manifest import ANY_ROWS, Manifest, file_sizes, read_manifest
from qcompile.runtime.artifact.step import (
    INPUT_OF_UNIT,
    KNOWN_INPUTS,
    OutputSpec,
    StateSizes,
    StateSpec,
    StepDescription,
)
from qcompile.runtime.runners.blocking_gpu import BlockingGpuStep
from qcompile.runtime.runners.cpu import CpuStep
from qcompile.runtime.runners.gpu import GpuStep
from tiny import edit_json

ELEMENTS = {"int32": "i32", "float16": "f16", "float32": "f32"}


def mlir_type(spec, dynamic="?"):
    sizes = [dynamic if isinstance(size, str) else str(size) for size in spec.shape]
    return f"tensor<{'x'.join(sizes)}x{ELEMENTS[spec.dtype]}>"


def described_signature(step, dynamic="?"):
    """Return each argument's type with the result that is written over it, and the results' types."""
    arguments = [(mlir_type(spec, dynamic), None) for spec in step.inputs]
    arguments += [(mlir_type(spec, dynamic), spec.replaced_by) for spec in step.state]
    results = {spec.result: spec for spec in step.outputs} | {spec.replaced_by: spec for spec in step.state}
    return arguments, [mlir_type(results[index], dynamic) for index in range(len(results))]


def compiled_signature(path, name):
    """Return the same for a function in an IR file."""
    with ir.Context():
        module = ir.Module.parse(path.read_text())
        function = ir.SymbolTable(module.operation)[name]
        arguments = []
        for type, marks in zip(function.type.inputs, function.attributes["arg_attrs"], strict=True):
            result = marks["iree.abi.output"].value if "iree.abi.output" in marks else None
            arguments.append((str(type), result))
        return arguments, [str(type) for type in function.type.results]


def test_the_description_is_the_signature_of_every_entry_point(gpu_artifact):
    manifest = read_manifest(gpu_artifact)
    assert described_signature(manifest.step) == compiled_signature(gpu_artifact / "ir/linalg.mlir", "step")
    for build in manifest.builds:
        for name in build.entry_points:
            described = described_signature(manifest.step, dynamic="1" if name == "decode" else "?")
            assert described == compiled_signature(gpu_artifact / build.compiled_ir, name), (build.vmfb, name)


def test_inspect_shows_the_description(cli, tiny_artifact):
    step = json.loads(cli("inspect", tiny_artifact, "--json").stdout)["step"]
    assert step["inputs"][3] == {"name": "page_table", "dtype": "int32", "shape": ["sequences", "table_width"]}
    assert step["state"][1] == {"name": "cache2", "dtype": "float16", "shape": ["pages", 2, 2, 2048], "replaced_by": 2}
    assert step["outputs"] == [{"name": "logits", "dtype": "float32", "shape": [1, "logit_rows", 512], "result": 0}]


# A step that no compile makes: its inputs are in reverse, its logits come last, and its state has no pages.
# Each row's logits are its token, position and sequence, that sequence's first page, the context, and the steps so far.
ODD_STEP = StepDescription(
    inputs=[spec for name, spec in reversed(KNOWN_INPUTS.items()) if name not in INPUT_OF_UNIT.values()],
    state=[StateSpec(name="steps", dtype="int32", shape=(1,), replaced_by=0)],
    outputs=[OutputSpec(name="logits", dtype="float32", shape=(1, "logit_rows", 6), result=1)],
)
SIZES = StateSizes(pages=2)
ODD_FUNCTION = """
func.func @step(
    %context: tensor<1xi32>, %logit_rows: tensor<?xi32>, %page_table: tensor<?x?xi32>, %sequences: tensor<?xi32>,
    %positions: tensor<?xi32>, %tokens: tensor<?xi32>, %steps: tensor<1xi32> {iree.abi.output = 0 : index}
) -> (tensor<1xi32>, tensor<1x?x6xf32>) attributes {ATTRIBUTES} {
  %first = arith.constant 0 : index
  %one = arith.constant dense<1> : tensor<1xi32>
  %next = arith.addi %steps, %one : tensor<1xi32>
  %count = tensor.dim %logit_rows, %first : tensor<?xi32>
  %empty = tensor.empty(%count) : tensor<1x?x6xf32>
  %logits = linalg.generic {
    indexing_maps = [affine_map<(b, r, c) -> (r)>, affine_map<(b, r, c) -> (b)>, affine_map<(b, r, c) -> (b)>,
                     affine_map<(b, r, c) -> (b, r, c)>],
    iterator_types = ["parallel", "parallel", "parallel"]
  } ins(%logit_rows, %context, %next : tensor<?xi32>, tensor<1xi32>, tensor<1xi32>) outs(%empty : tensor<1x?x6xf32>) {
  ^body(%wanted: i32, %value4: i32, %value5: i32, %unused: f32):
    %row = arith.index_cast %wanted : i32 to index
    %column = linalg.index 2 : index
    %value0 = tensor.extract %tokens[%row] : tensor<?xi32>
    %value1 = tensor.extract %positions[%row] : tensor<?xi32>
    %value2 = tensor.extract %sequences[%row] : tensor<?xi32>
    %sequence = arith.index_cast %value2 : i32 to index
    %value3 = tensor.extract %page_table[%sequence, %first] : tensor<?x?xi32>
    %picked0 = arith.constant 0 : i32
    PICKS
    %logit = arith.sitofp %picked6 : i32 to f32
    linalg.yield %logit : f32
  } -> tensor<1x?x6xf32>
  return %next, %logits : tensor<1xi32>, tensor<1x?x6xf32>
}
"""


def odd_function(attributes=""):
    picks = [
        f"""%column{column} = arith.constant {column} : index
        %is{column} = arith.cmpi eq, %column, %column{column} : index
        %picked{column + 1} = arith.select %is{column}, %value{column}, %picked{column} : i32"""
        for column in range(6)
    ]
    return ODD_FUNCTION.replace("PICKS", "\n".join(picks)).replace("ATTRIBUTES", attributes)


def with_code(folder, source, target):
    """Replace the code of the artifact in `folder`, and return its build."""
    build = read_manifest(folder).builds[0]
    vmfb, _ = compile_vmfb(source, iree_flags_for(target), None)
    (folder / build.vmfb).write_bytes(vmfb)
    return msgspec.structs.replace(build, entry_points={"step": ANY_ROWS})


def check_odd_step(runner):
    for steps in (1, 2, 3):  # A GPU records the second step for replay.
        logits = runner([11, 12, 13], [21, 22, 23], [0, 0, 1], [[31, 0], [32, 0]], [2, 1])
        np.testing.assert_array_equal(logits, [[13, 23, 1, 32, 41, steps], [12, 22, 0, 31, 41, steps]])
        runner.copy_page(1, 0)


def test_the_cpu_runner_follows_the_description(artifact_copy):
    build = with_code(artifact_copy, odd_function(), cpu_level("host"))
    check_odd_step(CpuStep(threads=1, folder=artifact_copy, build=build, step=ODD_STEP, sizes=SIZES, context=41))


@pytest.mark.parametrize("runner", [GpuStep, BlockingGpuStep])
def test_the_gpu_runners_follow_the_description(artifact_copy, gpu_of, runner):
    gpu = gpu_of("vulkan")
    target = GpuTarget("vulkan", ANY_GPU["vulkan"])
    source = odd_function()
    if runner is GpuStep:
        source = "\n".join([odd_function(RECORDS_COMMANDS), *sampling_functions(target.platform, Chunks.of(6))])
    build = with_code(artifact_copy, source, target)
    check_odd_step(runner(gpu=gpu, folder=artifact_copy, build=build, step=ODD_STEP, sizes=SIZES, context=41))


def test_profile_follows_the_description(artifact_copy):
    with_code(artifact_copy, odd_function(), cpu_level("host"))
    shutil.rmtree(artifact_copy / "ir")
    manifest = read_manifest(artifact_copy)
    model = msgspec.structs.replace(manifest.model, vocabulary=6, caches=[])
    odd = msgspec.structs.replace(manifest, model=model, step=ODD_STEP, files=file_sizes(artifact_copy), checksums={})
    odd.write(artifact_copy)
    assert profile(artifact_copy, rows=2, batch=3, depth=0, threads=1, steps=1).step_seconds > 0


def test_a_description_that_was_changed_is_refused(refusal, artifact_copy):
    """No other check could tell these inputs' order from the true one."""
    edit_json(artifact_copy / "manifest.json", lambda manifest: manifest["step"]["inputs"].reverse())
    assert "do not match their checksum" in refusal("run", artifact_copy, "-p", "The")


def rewrite_step(folder, change):
    """Change the description as another compiler might have written it, with a checksum that matches."""
    content = json.loads((folder / "manifest.json").read_text())
    change(content["step"])
    msgspec.json.decode(json.dumps(content), type=Manifest).write(folder)


def add_state(**fields):
    return lambda step: step["state"].append({"name": "scan", "dtype": "float32", "replaced_by": 3, **fields})


UNKNOWN = {
    "the input pixels": lambda step: step["inputs"].append({"name": "pixels", "dtype": "float32", "shape": [3]}),
    "the dimension tiles of the state scan": add_state(shape=["tiles", 4]),
    "the dimension pages of the state scan": add_state(shape=[4, "pages"]),
    "the element type complex64 of the state scan": add_state(shape=[4], dtype="complex64"),
}
WRONG = {
    "0 inputs named context": lambda step: step["inputs"].pop(),
    "2 inputs named tokens": lambda step: step["inputs"].append(step["inputs"][0]),
    "tokens is int64[rows], not int32[rows]": lambda step: step["inputs"][0].update(dtype="int64"),
    "1 KV caches, and the model has 2": lambda step: step["state"].pop(),
    "cache1 is float16[pages, 1], not float16[pages, 2, 2, 2048]": (
        lambda step: step["state"][0].update(shape=["pages", 1])
    ),
    "0 inputs named slots": add_state(shape=["slots", 4]),
    "2 states named cache1": add_state(name="cache1", shape=[4]),
    "scan is float32[-4], which holds nothing": add_state(shape=[-4]),
    "one output named logits, of float32[1, logit_rows, 512]": lambda step: step["outputs"][0].update(name="scores"),
    "each of the results 0 to 2 once": lambda step: step["state"][0].update(replaced_by=0),
}


@pytest.mark.parametrize("cause", UNKNOWN)
def test_a_step_from_a_later_version_is_refused_but_can_be_inspected(cli, refusal, artifact_copy, cause):
    rewrite_step(artifact_copy, UNKNOWN[cause])
    message = refusal("run", artifact_copy, "-p", "The")
    assert f"has {cause}, which this qcompile does not know. Upgrade qcompile" in message
    cli("inspect", artifact_copy)


@pytest.mark.parametrize("cause", WRONG)
def test_a_wrong_description_is_refused(refusal, artifact_copy, cause):
    rewrite_step(artifact_copy, WRONG[cause])
    for command in (["run", artifact_copy, "-p", "The"], ["profile", artifact_copy]):
        message = refusal(*command)
        assert "manifest.json is damaged" in message and cause in message


def test_a_model_without_a_description_is_refused(artifact_copy):
    msgspec.structs.replace(read_manifest(artifact_copy), step=None).write(artifact_copy)
    with pytest.raises(qcompile.ArtifactError, match="does not describe the step"):
        qcompile.load(artifact_copy)
