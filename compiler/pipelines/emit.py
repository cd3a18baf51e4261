"""The last stages of any compile: from a fused graph to the weights file, the IR and the vmfbs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import safetensors.torch
import torch

from qcompile.compiler.backends.build import WEIGHTS, build_vmfbs
from qcompile.compiler.graph.skeleton import Skeleton
from qcompile.compiler.lowering.linking import link_reference
from qcompile.compiler.lowering.to_linalg import import_graph, lower_to_linalg, lower_to_torch_backend
from qcompile.compiler.mlir.text import located_text
from qcompile.compiler.quantization.weights_file import QuantizationPlan, write_weights
from qcompile.compiler.workspace.stages import Stages
from qcompile.runtime.artifact.manifest import IR_FILES, LINALG_BYTECODE, RESCALING, Build, BuildOptions, Layer

_SMALL_MODEL = 400_000_000
"""With fewer parameters than this, quantizing takes about as long as IREE does, or less."""


def emit(
    skeleton: Skeleton, plan: QuantizationPlan, builds: Sequence[BuildOptions], folder: Path, stages: Stages
) -> list[Build]:
    """Lower the graph, quantize its weights by `plan`, and compile each build. All their files go into `folder`."""
    with stages("lower"):
        imported = import_graph(skeleton.graph)
        stages.dump("imported.mlir", lambda: located_text(imported))
        torch_ir = lower_to_torch_backend(imported)
        stages.dump("torch.mlir", lambda: torch_ir)
        linalg, bytecode = link_reference(lower_to_linalg(torch_ir, skeleton.matrices))
        stages.dump("linalg.mlir", lambda: linalg)
        (folder / "ir").mkdir()
        (folder / IR_FILES["torch"]).write_text(torch_ir, encoding="utf-8")
        (folder / IR_FILES["linalg"]).write_text(linalg, encoding="utf-8")
        (folder / LINALG_BYTECODE).write_bytes(bytecode)

    def quantize() -> None:
        with stages("quantize"), _leaving_cores_to_iree(skeleton):
            write_weights(folder / WEIGHTS, skeleton.stored.values(), plan)
            if plan.rescaling.factors:
                (folder / RESCALING).write_bytes(safetensors.torch.save(plan.rescaling.factors))

    with stages("build"):
        return build_vmfbs(linalg, builds, folder, stages, meanwhile=quantize)


@contextmanager
def _leaving_cores_to_iree(skeleton: Skeleton) -> Iterator[None]:
    """Halve torch's threads for a small model. They would wait for whichever of them shares its core with IREE."""
    threads = torch.get_num_threads()
    if skeleton.parameter_count < _SMALL_MODEL:
        torch.set_num_threads(max(1, threads // 2))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def layers_of(skeleton: Skeleton) -> list[Layer]:
    """Describe each stored weight matrix for the manifest."""
    return [
        Layer(
            name=name,
            outputs=matrix.outputs,
            inputs=matrix.inputs,
            format=matrix.format,
            bytes=matrix.bytes,
            experts=matrix.experts,
            is_transposed=skeleton.stored[name].is_transposed,
        )
        for name, matrix in skeleton.matrices.items()
    ]
