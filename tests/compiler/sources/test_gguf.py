"""GGUF files that llama.cpp wrote, against the gguf package's decoding and llama.cpp's own results."""

import json
import shutil
from pathlib import Path

import gguf
import huggingface_hub
import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax

import qcompile
from qcompile.compiler.sources.gguf import names
from qcompile.compiler.sources.gguf.blocks import BLOCK_TYPES
from qcompile.compiler.sources.gguf.reader import GgufFile
from qcompile.compiler.sources.gguf.tokenizer import tokenizer_files
from qcompile.compiler.sources.model_source import locate
from qcompile.compiler.weights.codecs import quantized_codec
from qcompile.compiler.weights.layout import PackedMatrix
from qcompile.evaluation.layers import StoredMatrices
from qcompile.runtime.artifact.manifest import read_manifest
from tiers import exhaustive, slow

FILES = Path(__file__).parents[2] / "gguf_files"
MODELS = sorted(path.stem for path in FILES.glob("*.gguf"))


pytestmark = pytest.mark.usefixtures("own_cache")


def assert_gives_llama_cpps_results(model, name):
    """Both engines round activations to int8, each in its own way."""
    saved = np.load(FILES / f"{name}.npz")
    expected = saved["log_probabilities"].astype(np.float64)
    found = log_softmax(model.logits(saved["tokens"].tolist())[-len(expected) - 1 : -1], axis=1)
    errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected - expected.mean(1)[:, None], axis=1)
    assert np.median(errors) < 0.1


@pytest.mark.parametrize("type", BLOCK_TYPES, ids=lambda type: type.name)
def test_each_type_keeps_its_values_in_little_more_room(type):
    [tensor, *_] = (each for each in gguf.GGUFReader(FILES / "llama.gguf").tensors if each.tensor_type == type)
    expected = gguf.dequantize(tensor.data, type)
    blocks = BLOCK_TYPES[type]
    codec = quantized_codec(blocks.format)
    matrix = PackedMatrix(blocks.format, *expected.shape)
    found = codec.to_numpy(codec.pack(blocks.read(tensor.data)), matrix)
    has_offset = type.name.endswith("_1")  # It becomes a zero point in f16.
    np.testing.assert_allclose(
        found, expected, rtol=1e-6, atol=np.abs(expected).max() * (2**-10 if has_offset else 1e-7)
    )
    if type.name != "MXFP4":  # Its scales shrink to a byte once they have all been read.
        assert PackedMatrix(blocks.format, 64, expected.shape[1]).bytes / 64 <= 1.05 * tensor.data.shape[1]


def test_a_block_of_equal_weights_keeps_them():
    rows = np.repeat(np.float32([[0.0, -0.5, 3.0, 1000.0]]), 32, axis=1)
    rows[0, -1] = 1000.001
    blocks = BLOCK_TYPES[gguf.GGMLQuantizationType.Q4_1]
    codec = quantized_codec(blocks.format)
    packed = codec.pack(blocks.read(gguf.quantize(rows, blocks.type)))
    np.testing.assert_allclose(codec.to_numpy(packed, PackedMatrix(blocks.format, 1, 128)), rows, rtol=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_awkward_text_gives_llama_cpps_tokens(name):
    tokenizer = tokenizers.Tokenizer.from_str(tokenizer_files(GgufFile([FILES / f"{name}.gguf"]))["tokenizer.json"])
    for text, tokens in json.loads(str(np.load(FILES / f"{name}.npz")["tokenized"])).items():
        assert tokenizer.encode(text).ids == tokens, text


@pytest.mark.parametrize("name", [slow(name) if name == "llama" else exhaustive(name) for name in MODELS])
def test_a_model_gives_llama_cpps_results_on_the_tuned_kernels(tmp_path, caplog, name):
    file = FILES / f"{name}.gguf"
    artifact = qcompile.compile(file, "fp32" if name == "smollm" else None, output=tmp_path / "out")
    assert_gives_llama_cpps_results(qcompile.load(artifact, threads=1), name)
    manifest = read_manifest(artifact)
    assert "reference" not in manifest.builds[0].layer_kernels.values()
    assert "has no use" not in caplog.text
    assert ("1 tensors of the type IQ3_S" in caplog.text) == (name == "llama")

    written = tokenizers.Tokenizer.from_file(str(artifact / "tokenizer.json"))
    for text, tokens in json.loads(str(np.load(FILES / f"{name}.npz")["tokenized"])).items():
        assert written.encode(text).ids == tokens, text

    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    stored = StoredMatrices(artifact, manifest)
    for ours, theirs in (
        ("embed_tokens.weight", "token_embd"),
        ("layers.0.mlp.experts.down_proj", "blk.0.ffn_down_exps"),
    ):
        if f"model.{ours}" in stored.layers:
            tensor = tensors[f"{theirs}.weight"]
            np.testing.assert_allclose(
                stored[f"model.{ours}"], gguf.dequantize(tensor.data, tensor.tensor_type), atol=1e-6
            )

    with caplog.at_level("INFO", "qcompile"):
        qcompile.compile(file, "fp32" if name == "smollm" else None, output=artifact)
    assert "is up to date" in caplog.text


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "target"), [("llama", "vulkan"), ("llama", "cuda"), ("qwen3moe", "cuda")])
def test_on_gpus(tmp_path, gpu_of, cuda_arch, name, target):
    architecture = cuda_arch if target == "cuda" else "generic"
    artifact = qcompile.compile(FILES / f"{name}.gguf", None, target, tmp_path / "out", target_arch=architecture)
    assert not read_manifest(artifact).builds[0].notes
    assert_gives_llama_cpps_results(qcompile.load(artifact, device=gpu_of(target).name), name)


def write_split(source, folder):
    """Write a model again in three parts, with gguf's own writer, and return those."""
    reader = gguf.GGUFReader(source)
    folder.mkdir(parents=True)
    architecture = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(folder / "tiny-Q4_K_M.gguf", architecture, split_max_tensors=len(reader.tensors) // 3 + 1)
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, field.contents(), field.types[0], sub_type=field.types[-1])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(folder.iterdir())


def test_any_part_of_a_split_file_stands_for_all(tmp_path, refusal):
    parts = write_split(FILES / "qwen3.gguf", tmp_path / "split")
    source = locate(parts[1], None)
    assert source.name == "tiny-Q4_K_M"
    whole = GgufFile([FILES / "qwen3.gguf"]).tensors
    split = GgufFile(source.fetch_shards(source.fetch())).tensors
    assert split.keys() == whole.keys()
    for name, tensor in whole.items():
        np.testing.assert_array_equal(split[name].bytes(), tensor.bytes())

    shutil.copy(parts[0], tmp_path / "renamed.gguf")
    assert "is one of 3 parts" in refusal(tmp_path / "renamed.gguf")
    parts[2].unlink()
    assert f"lacks the part {parts[2].name}" in refusal(parts[0])


def test_a_tag_picks_its_files_from_the_hub_and_then_from_its_cache(tmp_path, monkeypatch):
    parts = write_split(FILES / "qwen3.gguf", tmp_path / "served" / "Q4_K_M")
    files = [f"Q4_K_M/{part.name}" for part in parts] + ["tiny-Q4_K_S.gguf", "mmproj-Q4_K_M.gguf", "README.md"]
    cached = tmp_path / "hub" / "models--someone--tiny-GGUF"

    def download(repository, revision, allow_patterns):
        assert allow_patterns == files[:3]
        (cached / "refs").mkdir(parents=True)
        (cached / "refs" / "main").write_text("c0ffee")
        return shutil.copytree(tmp_path / "served", cached / "snapshots" / "c0ffee")

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: files)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    source = locate("someone/tiny-GGUF:q4_k_m", None)
    assert source.at_hand() is None
    folder = source.fetch()
    assert json.loads((folder / "config.json").read_text())["model_type"] == "qwen3"
    with pytest.raises(qcompile.ModelError, match=r"has no GGUF files for Q8_0.*one of tiny-Q4_K_M, tiny-Q4_K_S$"):
        locate("someone/tiny-GGUF:Q8_0", None).fetch()

    monkeypatch.setattr(huggingface_hub, "list_repo_files", None)
    assert source.at_hand() == folder
    assert [part.name for part in source.fetch_shards(folder)] == [part.name for part in parts]
    described = source.describe(folder)
    assert described.revision == "c0ffee" and source.change_since(described) is None
    assert "model changed" in locate("someone/tiny-GGUF:Q4_K_S", None).change_since(described)


@pytest.mark.parametrize(
    ("tag", "expected"),
    [("Q4_0", ["m-Q4_0.gguf"]), ("f16", ["m.F16.gguf"]), ("Q4_K", []), ("UD-Q4_K_XL", ["m-UD-Q4_K_XL.gguf"])],
)
def test_a_tag_is_a_whole_part_of_a_name(tag, expected):
    files = ["m-Q4_0.gguf", "m-Q4_0_4_4.gguf", "m.F16.gguf", "m-BF16.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf"]
    assert names.with_tag(files, tag) == expected


@settings(max_examples=40, deadline=None, derandomize=True)
@given(share=st.floats(0, 0.999), in_header=st.booleans())
def test_a_truncated_file_is_refused(tmp_path_factory, share, in_header):
    content = (FILES / "qwen2.gguf").read_bytes()
    file = tmp_path_factory.getbasetemp() / "truncated.gguf"
    file.write_bytes(content[: int(share * (9000 if in_header else len(content) - 32))])
    with pytest.raises(qcompile.ModelError, match=r"truncated or damaged|is no GGUF file"):
        GgufFile([file])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda content: b"<!DOCTYPE html>", "is no GGUF file"),
        (lambda content: content[:4] + b"\x07" + content[5:], "version 7"),
        (lambda content: content.replace(b"qwen2", b"t5xxl"), "has the architecture t5xxl"),
        (lambda content: content.replace(b"block_count", b"block_cnunt"), "lacks the setting qwen2.block_count"),
        (
            lambda content: content.replace(b"blk.1.ffn_up.", b"blk.1.ffn_xx."),
            "no tensor for model.layers.1.mlp.up_proj",
        ),
    ],
)
def test_a_foreign_file_is_refused(tmp_path, refusal, change, cause):
    file = tmp_path / "model.GGUF"
    file.write_bytes(change((FILES / "qwen2.gguf").read_bytes()))
    assert cause in refusal(file, "-o", tmp_path / "out")


def test_what_is_no_file_or_would_quantize_again_is_refused(tmp_path, refusal):
    assert "there is no file" in refusal("models/missing.gguf")
    assert "Give one of its GGUF files" in refusal(FILES)
    assert "already quantized (gguf, q4_k)" in refusal(FILES / "qwen3.gguf", "--method", "awq", "-o", tmp_path / "out")
