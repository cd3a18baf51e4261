"""Reads what sentence-transformers saves beside a model: its pooling, its last layers, its prompts and its length."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

import msgspec

from qcompile.errors import ModelError, unsupported
from qcompile.files import JsonObject, JsonValue, read_optional_json, read_text
from qcompile.runtime.artifact.encoding import Activation, Dense, EncoderInfo, Normalize, Pooling
from qcompile.runtime.artifact.recipe import Task

_MODULES = "modules.json"
_OLD_POOLING_NAMES: dict[str, Pooling] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


class _Module(msgspec.Struct):
    """An entry of modules.json."""

    path: str
    type: str


@dataclass
class SentenceModel:
    """What surrounds transformers' model."""

    info: EncoderInfo
    longest_text: int | None
    lowercases: bool
    dense_folders: dict[int, Path] = field(default_factory=dict)
    """Where the weights of each `Dense` layer are, by its index."""


def _is_saved_as(config: JsonObject, suffix: str) -> bool:
    return any(str(name).endswith(suffix) for name in config.get("architectures") or ())


def own_task(folder: Path) -> Task:
    """Return what the files in a model's folder say that it is for."""
    config = read_optional_json(folder / "config.json")
    labels = len(config.get("id2label") or ()) or config.get("num_labels")
    if _is_saved_as(config, "ForSequenceClassification") and labels == 1:
        return "rerank"
    return "embed" if (folder / _MODULES).is_file() else "generate"


def read_sentence_model(folder: Path, task: Task) -> SentenceModel:
    """Read the model's modules. One without any gets sentence-transformers' defaults."""
    config = read_optional_json(folder / "config.json")
    general = read_optional_json(folder / "config_sentence_transformers.json")
    of_transformer = read_optional_json(folder / "sentence_bert_config.json")
    fields: JsonObject = {
        "prompts": {name: text or "" for name, text in (general.get("prompts") or {}).items()},
        "default_prompt": general.get("default_prompt_name"),
    }
    modules = _modules_after_transformer(folder)
    dense_folders = {}
    if task == "rerank":
        if modules:
            raise unsupported(f"its scores come from sentence-transformers' {modules[0][0]} module")
        fields["pooling"] = ["cls"]  # Every row has the score.
        fields["activation"] = _score_activation(config, general)
    elif modules:
        (first_kind, first_folder), *layers = modules
        if first_kind != "Pooling":
            raise unsupported(f"it has sentence-transformers' {first_kind} module in place of pooling")
        fields |= _pooling(first_folder)
        fields["layers"] = [msgspec.to_builtins(_layer(*module)) for module in layers]
        dense_folders = {index: path for index, (kind, path) in enumerate(layers) if kind == "Dense"}
    else:
        fields["pooling"] = ["lasttoken" if _is_saved_as(config, "ForCausalLM") else "mean"]
    try:
        info = msgspec.convert(fields, EncoderInfo)
        longest_text = msgspec.convert(of_transformer.get("max_seq_length"), int | None)
    except msgspec.ValidationError as error:
        raise ModelError(f"sentence-transformers' settings in {folder} are wrong ({error}). Correct them") from error
    return SentenceModel(info, longest_text, bool(of_transformer.get("do_lower_case")), dense_folders)


def _modules_after_transformer(folder: Path) -> list[tuple[str, Path]]:
    """Return the class name and the folder of each."""
    if not (folder / _MODULES).is_file():
        return []
    try:
        listed = msgspec.json.decode(read_text(folder / _MODULES), type=list[_Module])
    except msgspec.DecodeError as error:
        raise ModelError(f"{folder / _MODULES} is damaged ({error}). Download or copy it again") from error
    modules = [(module.type.rpartition(".")[2], folder / module.path) for module in listed]
    if modules[:1] != [("Transformer", folder)]:
        raise unsupported("the first of its modules is not the Transformer in its own folder")
    return modules[1:]


def _pooling(folder: Path) -> JsonObject:
    if not (folder / "config.json").is_file():
        raise ModelError(f"{folder} lacks config.json, which says how the model pools. Download or copy it again")
    config = read_optional_json(folder / "config.json")
    modes = config.get("pooling_mode") or [mode for name, mode in _OLD_POOLING_NAMES.items() if config.get(name)]
    return {
        "pooling": [modes] if isinstance(modes, str) else modes or ["mean"],
        "pools_prompt": config.get("include_prompt", True),
    }


def _layer(kind: str, folder: Path) -> Dense | Normalize:
    config = read_optional_json(folder / "config.json")
    takes_pooled_vector = config.get("module_input_name", "sentence_embedding") == "sentence_embedding"
    if kind not in ("Dense", "Normalize") or config.get("use_residual") or not takes_pooled_vector:
        raise unsupported(f"its {kind} module is no plain linear layer or normalization of the pooled vector")
    return Normalize() if kind == "Normalize" else Dense(_activation(config.get("activation_function", "Tanh")))


def _score_activation(config: JsonObject, general: JsonObject) -> Activation:
    """Return a cross-encoder's activation, from wherever the version that saved it keeps that."""
    stated = (
        general.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    return _activation(stated or "Sigmoid")


def _activation(torch_class: JsonValue) -> Activation:
    by_name: dict[str, Activation] = {name: name for name in get_args(Activation)}
    name = str(torch_class).rpartition(".")[2].lower()
    if name not in by_name:
        raise unsupported(f"its vectors or scores pass through {torch_class}")
    return by_name[name]
