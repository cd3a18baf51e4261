"""The stages of a compile, from a checkpoint to the files of an artifact."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import transformers

from qcompile.compiler.backend import WEIGHTS, build_vmfb
from qcompile.compiler.checkpoint import Checkpoint
from qcompile.compiler.config import load_config
from qcompile.compiler.export import export_step
from qcompile.compiler.fusion import fuse
from qcompile.compiler.job import Job, Stages
from qcompile.compiler.linking import link_reference
from qcompile.compiler.lowering import import_program, lower_to_linalg, lower_to_torch_backend
from qcompile.compiler.rope import longest_context
from qcompile.compiler.skeleton import build_skeleton
from qcompile.compiler.text_assets import save_text_assets
from qcompile.compiler.weights import write_weights
from qcompile.runtime.manifest import (
    FORMAT,
    FORMAT_VERSION,
    IR_FILES,
    LINALG_BYTECODE,
    Layer,
    Manifest,
    ModelInfo,
    file_sizes,
)


def run_pipeline(job: Job, source_folder: Path, folder: Path, stages: Stages) -> Manifest:
    with _quiet_libraries():
        with stages("read"):
            config = load_config(source_folder)
            checkpoint = Checkpoint(job.model.fetch_shards(source_folder))
            source = job.model.describe(source_folder)
            skeleton = build_skeleton(config, checkpoint, job.recipe)
            text = save_text_assets(source_folder, config, job.chat_template, folder)
            matrices = {each.name: each.matrix for each in skeleton.stored if each.matrix}

        with stages("quantize"):
            sizes = write_weights(folder / WEIGHTS, skeleton.stored, checkpoint)

        with stages("export"):
            program = export_step(skeleton.model, skeleton.ropes, skeleton.caches)
            fuse(program.graph_module)

        with stages("lower"):
            torch_ir = lower_to_torch_backend(import_program(program, skeleton.stored_name))
            linalg, bytecode = link_reference(lower_to_linalg(torch_ir, matrices))
            (folder / "ir").mkdir()
            (folder / IR_FILES["torch"]).write_text(torch_ir, encoding="utf-8")
            (folder / IR_FILES["linalg"]).write_text(linalg, encoding="utf-8")
            (folder / LINALG_BYTECODE).write_bytes(bytecode)

        with stages("build"):
            build = build_vmfb(linalg, job.build, folder)

    model = ModelInfo(
        architecture=config.model_type,
        parameters=skeleton.parameter_count,
        vocabulary=config.vocab_size,
        context=config.max_position_embeddings,
        longest_context=longest_context(config),
        caches=skeleton.caches,
        layers=[Layer(name, each.outputs, each.inputs, each.format, sizes[name]) for name, each in matrices.items()],
    )
    return Manifest(FORMAT, FORMAT_VERSION, job.versions, source, job.recipe, model, text, [build], file_sizes(folder))


@contextmanager
def _quiet_libraries() -> Iterator[None]:
    """Their deprecation notices are nothing that a user can act on. `--verbose` shows them."""
    if logging.getLogger("qcompile").isEnabledFor(logging.DEBUG):
        yield
        return
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)
