"""Random weights for a model's shape: as our artifact, and as a GGUF file for llama.cpp."""

import hashlib
import shutil
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import click
import iree.runtime as rt
import msgspec
import numpy as np

from qcompile.compiler.weights.codecs import FloatCodec, quantized_codec
from qcompile.compiler.weights.layout import ROW_PADDING, PackedMatrix, QuantizedWeight, ceil_div
from qcompile.runtime.artifact.integrity import seal
from qcompile.runtime.artifact.manifest import MANIFEST, ModelInfo, file_sizes, read_manifest

VECTORS = "vectors.npz"
"""The file in a shape's folder that holds the tensors other than matrices."""

_HEAD_GAIN = 7
"""The factor that spreads the logits so that a few tokens hold most of the probability, as in a trained model."""


def random_artifact(shape: Path, work: Path) -> Path:
    return _write_once(shape, work, "", partial(_write_artifact, shape))


def random_gguf(shape: Path, work: Path) -> Path:
    return _write_once(shape, work, ".gguf", partial(_write_gguf, read_manifest(shape).model))


def _write_once(shape: Path, work: Path, suffix: str, write: Callable[[Path], None]) -> Path:
    """Return the path that `write` fills, calling it unless an earlier command has done so from the same files."""
    content = b"".join(file.read_bytes() for file in [shape / MANIFEST, *sorted(shape.glob("*.vmfb"))])
    path = work / f"{shape.name}-{hashlib.sha256(content).hexdigest()[:8]}{suffix}"
    if not path.exists():
        click.echo(f"writing {path}", err=True)
        work.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_name(f"{path.name}.unfinished")
        write(unfinished)
        unfinished.rename(path)
    return path


def _write_artifact(shape: Path, folder: Path) -> None:
    shutil.copytree(shape, folder, dirs_exist_ok=True)
    manifest = read_manifest(folder)
    tensors = dict(np.load(folder / VECTORS))
    for layer in manifest.model.layers:
        matrix = PackedMatrix(layer.format, layer.outputs, layer.inputs, layer.experts)
        is_lookup = manifest.builds[0].layer_kernels[layer.name] == "lookup"
        is_head = not is_lookup and layer.outputs == manifest.model.vocabulary
        tensors[layer.name] = _random_matrix(matrix, is_head)
    index = rt.ParameterIndex()
    for name, content in tensors.items():
        index.add_buffer(name, content)
    index.create_archive_file(str(folder / manifest.builds[0].weights))
    msgspec.structs.replace(manifest, files=file_sizes(folder), checksums={}).write(folder)
    seal(folder)
    _random_matrix.cache_clear()


@cache
def _random_matrix(matrix: PackedMatrix, is_head: bool) -> np.ndarray:
    """Return a packed random matrix.

    Layers share it, and its rows repeat. A GPU gets a copy for each layer, so its caches gain nothing from that.
    The head's rows all differ, since ties among the logits would change the work of sampling.
    """
    random = np.random.default_rng(0)
    format = matrix.format
    rows = ceil_div(matrix.outputs, ROW_PADDING) * ROW_PADDING if is_head else ROW_PADDING
    size = matrix.inputs**-0.5 * (_HEAD_GAIN if is_head else 1)
    if format.is_quantized:
        middle = 2 ** (format.bits - 1)
        ones = np.ones((rows, matrix.groups), np.float32)
        code_limit = 2 * middle if format.is_integer else 8
        codes = random.integers(1, code_limit, (*ones.shape, format.group_size), np.uint8)
        weight = QuantizedWeight(codes, scale=ones * size / middle, zero_point=ones * middle)
        block = quantized_codec(format).pack(weight)
    else:
        block = FloatCodec(format).pack(random.normal(0, size, (rows, matrix.inputs)))
    return np.tile(block.view(np.uint8).ravel(), matrix.bytes // block.nbytes)


def _write_gguf(model: ModelInfo, path: Path) -> None:
    """Write a random GGUF file with the types that `llama-quantize` gives a Llama at Q4_0, and no vocabulary."""
    try:
        import gguf
    except ImportError as error:
        raise click.ClickException(f"llama.cpp's weights need gguf ({error}). Install requirements.txt") from error
    if model.architecture != "llama":
        raise click.ClickException(f"only a Llama's shape can be written for llama.cpp, not {model.architecture}")

    blocks = len(model.caches)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, blocks)
    layers = {names.get_name(layer.name, try_suffixes=[".weight"]): layer for layer in model.layers}
    head = "output.weight" if "output.weight" in layers else "token_embd.weight"
    width = layers[head].inputs
    head_size = model.caches[0].head_size

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(model.vocabulary)
    writer.add_context_length(model.context)
    writer.add_block_count(blocks)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(layers["blk.0.ffn_up.weight"].outputs)
    writer.add_head_count(layers["blk.0.attn_q.weight"].outputs // head_size)
    writer.add_head_count_kv(layers["blk.0.attn_k.weight"].outputs // head_size)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(1e-6)

    types = gguf.GGMLQuantizationType

    @cache
    def random_blocks(outputs: int, inputs: int, kind: int) -> np.ndarray:
        random = np.random.default_rng(0)
        if kind == types.Q6_K:  # gguf cannot quantize to it. Its block is codes and scales, and then one f16 scale.
            block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
            rows = random.integers(0, 256, (ROW_PADDING, inputs // block_size, block_bytes), np.uint8)
            rows[..., -2:] = np.float16([inputs**-0.5 / 1024]).view(np.uint8)
        else:
            rows = gguf.quantize(random.normal(0, inputs**-0.5, (ROW_PADDING, inputs)).astype(np.float32), kind)
        return np.resize(rows, (outputs, rows[0].size))

    head_type = types.Q8_0 if width % gguf.QK_K else types.Q6_K
    for name, layer in layers.items():
        kind = head_type if name == head else types.Q4_0
        writer.add_tensor(name, random_blocks(layer.outputs, layer.inputs, kind), raw_dtype=kind)
    norms = ["output_norm"]
    for block in range(blocks):
        norms += [f"blk.{block}.attn_norm", f"blk.{block}.ffn_norm"]
    for norm in norms:
        writer.add_tensor(f"{norm}.weight", np.ones(width, np.float32))

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
