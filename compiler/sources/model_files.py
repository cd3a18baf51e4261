"""The files in a model's folder: their names, and which of them hold the weights."""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from qcompile.errors import ModelError
from qcompile.files import read_json_object

VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
)
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "chat_template.json",
    "processor_config.json",
)
"""The names and glob patterns of a tokenizer's files, chat templates included."""
SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "quantize_config.json",
    "quant_config.json",
    "adapter_config.json",
    *TOKENIZER_FILES,
    "preprocessor_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "*_Pooling/config.json",
    "*_Dense/*",
    "model.safetensors.index.json",
    "pytorch_model.bin.index.json",
)
"""Everything that a compile reads besides the weights."""

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
"""The names of unsharded weights, the preferred one first. The names of shards and their index follow from these."""
_AUTOGPTQ_CONFIG = "quantize_config.json"
_AUTOGPTQ_WEIGHTS = "gptq_model-*"
"""AutoGPTQ names its file after the settings."""
_TRAINING_STATES = {
    "*.distcp": "FSDP's sharded state. Merge it with `accelerate merge-weights`",
    "pytorch_model_fsdp_0": "FSDP's sharded state. Merge it with `accelerate merge-weights`",
    "pytorch_model_fsdp.bin": "FSDP's full state. Rename it to pytorch_model.bin",
    "global_step*": "DeepSpeed's state. Convert it with the zero_to_fp32.py that DeepSpeed saves",
    "adapter_model.*": "only an adapter. Name its model, and add --lora",
}
"""What a training run may leave in place of weights, and the advice for each."""


def files_in(folder: Path, patterns: Iterable[str]) -> list[Path]:
    """Return the files that match the glob patterns, in the order of the patterns."""
    files: list[Path] = []
    for pattern in patterns:
        files += [path for path in sorted(folder.glob(pattern)) if path.is_file()]
    return files


def copy_tokenizer_files(source: Path, target: Path) -> None:
    for path in files_in(source, TOKENIZER_FILES):
        copied = target / path.relative_to(source)
        copied.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copied)


def find_shards(folder: Path) -> list[Path]:
    """Return the files that hold the weights, or raise a `ModelError` that says what is missing."""
    for weight_file in _WEIGHT_FILES:
        shards = _shards_of(folder, weight_file)
        for shard in shards:
            if not shard.is_file():
                raise ModelError(f"{folder} lacks the shard {shard.name}. Download or copy it again")
        if shards:
            return shards
    if (folder / _AUTOGPTQ_CONFIG).is_file():
        shards = files_in(folder, [_AUTOGPTQ_WEIGHTS])
        if len(shards) == 1:
            return shards
    raise _missing_weights(folder)


def weight_patterns(folder: Path) -> Iterator[list[str]]:
    """Yield the sets of names under which the weights may be found, in the order that `find_shards` prefers them."""
    for weight_file in _WEIGHT_FILES:
        yield [weight_file]
        if indexed := _indexed_shards(folder, weight_file):
            yield indexed
        yield [_shard_pattern(weight_file)]
    if (folder / _AUTOGPTQ_CONFIG).is_file():
        yield [_AUTOGPTQ_WEIGHTS]


def _shards_of(folder: Path, weight_file: str) -> list[Path]:
    """Find the whole file, or else the index's shards, or else the one full set of numbered shards.

    An index that names no file of the folder is left over from an earlier save.
    """
    if (folder / weight_file).is_file():
        return [folder / weight_file]
    indexed = [folder / name for name in _indexed_shards(folder, weight_file)]
    if any(shard.is_file() for shard in indexed):
        return indexed
    numbered = files_in(folder, [_shard_pattern(weight_file)])
    stated_totals = {shard.stem.rpartition("-")[2].lstrip("0") for shard in numbered}
    if numbered and stated_totals != {str(len(numbered))}:
        raise ModelError(
            f"{folder} has shards such as {numbered[0].name}, but neither one full set of them nor an index that "
            "names them. Download or copy it again"
        )
    return numbered


def _indexed_shards(folder: Path, weight_file: str) -> list[str]:
    """Return the file names that the index of `weight_file` lists, if there is an index."""
    index = folder / f"{weight_file}.index.json"
    if not index.is_file():
        return []
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise ModelError(f"{index} has no usable weight_map. Download or copy it again")
    return sorted(set(weight_map.values()))


def _shard_pattern(weight_file: str) -> str:
    """Turn `model.safetensors` into `model-*-of-*.safetensors`."""
    return weight_file.replace(".", "-*-of-*.")


def _missing_weights(folder: Path) -> ModelError:
    for weight_file in _WEIGHT_FILES:
        if indexed := _indexed_shards(folder, weight_file):
            return ModelError(f"{folder} lacks the shard {indexed[0]}. Download or copy it again")
    for pattern, advice in _TRAINING_STATES.items():
        if any(folder.glob(pattern)):
            return ModelError(f"{folder} has no weights that transformers loads: it holds {advice}")
    return ModelError(f"{folder} has no weights. It needs {' or '.join(_WEIGHT_FILES)}, whole or sharded")
