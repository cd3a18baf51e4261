"""Exports an embedding model or a cross-encoder: over packed texts if that gives transformers' rows, or else padded."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
import transformers
from torch.export import Dim

from qcompile.compiler.frontends.encoders.layouts import PACKED, EachAlone, PackedTexts, PaddedTexts
from qcompile.compiler.frontends.modules.export import Example, ExportedModule, export_module
from qcompile.compiler.frontends.modules.interpreter import GraphRunner
from qcompile.compiler.sources.transformers_types import HfConfig, HfModel
from qcompile.errors import CompileError, ModelError, first_line, unsupported
from qcompile.runtime.artifact.recipe import Task
from qcompile.runtime.encoding.steps import Text, packed_arguments, padded_arguments

_LONG_EXAMPLE = 70
"""More than a page, and by so much more than any window."""
_TOLERANCE = 1e-3


def load_model(folder: Path, config: HfConfig, task: Task) -> HfModel:
    """Load transformers' model in fp32, and refuse a checkpoint that lacks some of its weights."""
    auto_class = transformers.AutoModelForTextEncoding if config.is_encoder_decoder else transformers.AutoModel
    if task == "rerank":
        if config.num_labels != 1:
            raise unsupported(f"a cross-encoder has one label, and this has {config.num_labels}")
        auto_class = transformers.AutoModelForSequenceClassification
    config.use_cache = False
    try:
        model, report = auto_class.from_pretrained(folder, config=config, dtype=torch.float32, output_loading_info=True)
    except Exception as error:  # transformers and safetensors raise errors of several kinds.
        raise ModelError(f"transformers cannot load {folder} to {task} ({first_line(error)})") from error
    missing = [name for name in report["missing_keys"] if task == "rerank" or "pooler." not in name]
    if missing:
        raise ModelError(f"{folder} lacks {min(missing)}, which it needs to {task}. Give a model trained for that")
    return model.eval()


def export_encoder(model: HfModel, takes_types: bool, context: int) -> tuple[ExportedModule, bool]:
    """Return the export, and whether its texts are packed."""
    texts = _example_texts(model.config, context)
    try:
        return _export_packed(model, takes_types, texts), True
    except CompileError as error:
        logging.getLogger("qcompile").warning("its texts are padded and not packed, which is slower: %s", error)
    arguments = tuple(padded_arguments(texts))
    dynamic_shapes = [{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}] * len(arguments)
    return export_module(PaddedTexts(model, takes_types), arguments, tuple(dynamic_shapes), "model."), False


def _example_texts(config: HfConfig, context: int) -> list[Text]:
    """Return random texts, without the padding token, of which one is longer than any window."""
    text_config = config.get_text_config()
    window = getattr(text_config, "sliding_window", None) or 0
    longest = _LONG_EXAMPLE + (window if window < context else 0)
    tokens = np.setdiff1d(np.arange(text_config.vocab_size), [getattr(text_config, "pad_token_id", None) or 0])
    random = np.random.default_rng(0)
    lengths = [min(length, context) for length in (9, longest, 4)]
    return [Text(random.choice(tokens, length).tolist(), [0] * length) for length in lengths]


@torch.no_grad()
def _export_packed(model: HfModel, takes_types: bool, texts: list[Text]) -> ExportedModule:
    if not model._can_set_attn_implementation():
        raise CompileError("it computes attention in code of its own")
    *by_row, page_table = map(torch.from_numpy, packed_arguments(texts))
    arguments = (*by_row, page_table)
    dynamic_shapes = (*[{0: Dim("rows")}] * len(by_row), {0: Dim.DYNAMIC, 1: Dim.AUTO})
    with _packed_attention(model):
        skeleton, signature, _ = export_module(PackedTexts(model, takes_types), arguments, dynamic_shapes, "model.")

    each_alone = EachAlone(model, takes_types)
    expected = each_alone(*arguments)
    (found,) = GraphRunner(skeleton, arguments, is_rounded=False).results()
    if not (found - expected).abs().max() <= _TOLERANCE * expected.abs().max():
        raise CompileError("it gives other results for texts that lie end to end")
    return ExportedModule(skeleton, signature, Example(each_alone, arguments, {}))


@contextmanager
def _packed_attention(model: HfModel) -> Iterator[None]:
    usual = model.config._attn_implementation
    model.set_attn_implementation(PACKED)
    try:
        yield
    finally:
        model.set_attn_implementation(usual)
