"""The stages of the compile of an embedding model or a cross-encoder. Its graph is built as a module's is."""

from pathlib import Path

import msgspec
import numpy as np
from tokenizers import normalizers

from qcompile.compiler.frontends.encoders.export import export_encoder, load_model
from qcompile.compiler.frontends.encoders.layouts import first_position
from qcompile.compiler.frontends.language.config import read_config
from qcompile.compiler.frontends.language.text_assets import find_tokenizer, save_tokenizer
from qcompile.compiler.frontends.modules.check import check_module
from qcompile.compiler.options.request import CompileRequest
from qcompile.compiler.passes.assign_formats import pack_weights
from qcompile.compiler.passes.fusion import fuse
from qcompile.compiler.pipelines.module import emit_module
from qcompile.compiler.sources.checkpoint import Checkpoint
from qcompile.compiler.sources.in_memory import ObjectModel
from qcompile.compiler.sources.model_files import find_shards
from qcompile.compiler.sources.sentence_models import SentenceModel, read_sentence_model
from qcompile.compiler.sources.transformers_types import HfModel, HfTokenizer
from qcompile.compiler.workspace.stages import Stages
from qcompile.errors import InputError, ModelError
from qcompile.runtime.artifact.encoding import PROJECTIONS

_UNSTATED_CONTEXT = 512
_LONGEST_CONTEXT = 2**20
"""A tokenizer without a limit states a far greater one."""


def run_pipeline(request: CompileRequest, source_folder: Path, folder: Path, stages: Stages) -> None:
    """Compile the model in `source_folder` into the empty `folder`."""
    recipe = request.recipe
    if isinstance(request.model, ObjectModel):
        raise InputError(f"a model in memory cannot be compiled to {recipe.task}. Save it, and give its folder")
    with stages("read"):
        config = read_config(source_folder)
        request.model.fetch_shards(source_folder)
        source = request.model.describe(source_folder)
        model = load_model(source_folder, config, recipe.task)
        sentence_model = read_sentence_model(source_folder, recipe.task)
        tokenizer = find_tokenizer([source_folder], config, source.model)
        if tokenizer is None:
            raise ModelError(f"{source_folder} has no tokenizer, so the model cannot read texts. Add one")
        context = _context(model, tokenizer, sentence_model)
        _save_assets(tokenizer, sentence_model, folder)

    with stages("export"):
        takes_types = "token_type_ids" in tokenizer.model_input_names and hasattr(config, "type_vocab_size")
        (skeleton, signature, example), is_packed = export_encoder(model, takes_types, context)
        stages.dump("export.txt", skeleton.text)
        pack_weights(skeleton, recipe, {})
        fuse(skeleton, stages)

    fused = skeleton.copy()
    manifest = emit_module(skeleton, signature, source, recipe, request.builds, folder, stages)
    model_info = msgspec.structs.replace(
        manifest.model,
        architecture=config.model_type,
        vocabulary=config.get_text_config().vocab_size,
        context=context,
        longest_context=context,
    )
    encoder = msgspec.structs.replace(sentence_model.info, is_packed=is_packed)
    msgspec.structs.replace(manifest, model=model_info, encoder=encoder).write(folder)
    with stages("check"):
        check_module(example, fused, folder)


def _context(model: HfModel, tokenizer: HfTokenizer, sentence_model: SentenceModel) -> int:
    """Return how many of a text's tokens the model reads."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    limits = [sentence_model.longest_text or tokenizer.model_max_length, positions - first_position(model)]
    return min((limit for limit in limits if 0 < limit <= _LONGEST_CONTEXT), default=_UNSTATED_CONTEXT)


def _save_assets(tokenizer: HfTokenizer, sentence_model: SentenceModel, folder: Path) -> None:
    """Write the tokenizer, and the weights of any layers after the pooling."""
    backend = tokenizer.backend_tokenizer
    if sentence_model.lowercases:
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
    save_tokenizer(tokenizer, folder)

    arrays = {}
    for index, dense_folder in sentence_model.dense_folders.items():
        checkpoint = Checkpoint(find_shards(dense_folder))
        tensors = {name: checkpoint.read_any(name).float().numpy() for name in checkpoint.shapes}
        weight = tensors["linear.weight"]
        arrays[f"{index}.weight"] = weight
        arrays[f"{index}.bias"] = tensors.get("linear.bias", np.zeros(len(weight), np.float32))
    if arrays:
        np.savez(folder / PROJECTIONS, allow_pickle=False, **arrays)
