"""Saves what the runtime needs for text: the tokenizer, the chat templates and the generation defaults."""

import copy
import logging
import tempfile
from pathlib import Path
from typing import Any

import sentencepiece
import transformers

from qcompile.compiler.sources.adapter import Adapter
from qcompile.compiler.sources.model_source import VOCABULARY_FILES, copy_tokenizer_files
from qcompile.compiler.sources.templates import by_name, parse_templates
from qcompile.errors import ModelError, first_line
from qcompile.files import read_json_object, read_text
from qcompile.runtime.artifact.manifest import CHAT_TEMPLATE, TOKENIZER, TextInfo
from qcompile.runtime.text.chat_template import TOOL_TEMPLATE

_log = logging.getLogger("qcompile")
_UNUSED_SETTINGS = ("split_special_tokens", "sanitize_control_tokens")


def save_text_assets(
    source: Path,
    config: Any,
    chat_template: str | None,
    folder: Path,
    adapter: Adapter | None = None,
    model_name: str | None = None,
) -> TextInfo:
    """Write them to `folder`. An adapter's files come before the model's, and `chat_template` before both."""
    folders = [adapter.folder, source] if adapter else [source]
    generation = _generation_settings(source)
    eos_ids = _as_list(generation.get("eos_token_id")) or _eos_ids_of(config)
    if adapter:
        eos_ids += _as_list(_optional_json(adapter.folder / "generation_config.json").get("eos_token_id"))

    special_tokens = {}
    if tokenizer := _find_tokenizer(folders, config, model_name or str(source)):
        backend = tokenizer.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        (folder / TOKENIZER).write_text(backend.to_str(), encoding="utf-8")
        eos_ids += _as_list(tokenizer.eos_token_id)  # A fine-tune often changes only this one.
        special_tokens = {name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)}
        _warn_of_limits(tokenizer, config)
    else:
        _log.warning("the model has no tokenizer: the artifact will take and give token ids only")

    _save_templates(parse_templates(chat_template) if chat_template else _find_templates(folders), folder)
    return TextInfo(
        eos_ids=list(dict.fromkeys(eos_ids)),
        special_tokens=special_tokens,
        sampling=_sampling_defaults(generation),
        stop_strings=[text for text in _as_list(generation.get("stop_strings")) if text],
    )


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.is_file() else {}


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _generation_settings(source: Path) -> dict[str, Any]:
    """Older checkpoints have them in config.json."""
    own_file = source / "generation_config.json"
    return read_json_object(own_file if own_file.is_file() else source / "config.json")


def _eos_ids_of(config: Any) -> list[int]:
    text = config.get_text_config(decoder=True)
    return _as_list(getattr(config, "eos_token_id", None)) or _as_list(getattr(text, "eos_token_id", None))


def _find_tokenizer(folders: list[Path], config: Any, model_name: str) -> Any:
    """Load the first vocabulary, with the settings of any folder before it. None if there is no vocabulary."""
    config = copy.copy(config)
    config._name_or_path = model_name  # transformers knows some hub models whose files name the wrong class.
    for index, folder in enumerate(folders):
        if not any((folder / name).is_file() for name in VOCABULARY_FILES):
            continue
        if index == 0:
            return _load_tokenizer(folder, config, origin=folder)
        with tempfile.TemporaryDirectory(prefix="qcompile-") as overlay:
            for layer in reversed(folders[: index + 1]):
                copy_tokenizer_files(layer, Path(overlay))
            return _load_tokenizer(Path(overlay), config, origin=folder)
    return None


def _load_tokenizer(folder: Path, config: Any, origin: Path) -> Any:
    try:
        if (folder / "tokenizer.model").is_file() and not (folder / "tokenizer.json").is_file():
            sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))  # transformers accepts half of one.
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=False, mistral_format=False
        )
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ValueError(f"{type(tokenizer).__name__} exists only in Python")
        return tokenizer
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        raise ModelError(
            f"cannot load the tokenizer in {origin} ({first_line(error)}). "
            "It needs an intact tokenizer.json, tokenizer.model or tekken.json"
        ) from error


def _warn_of_limits(tokenizer: Any, config: Any) -> None:
    for setting in _UNUSED_SETTINGS:
        if getattr(tokenizer, setting, False):
            _log.warning("the tokenizer's %s is not applied: a special token's text always becomes that token", setting)
    rows = getattr(config.get_text_config(decoder=True), "vocab_size", len(tokenizer))
    if len(tokenizer) > rows:
        message = "the tokenizer has %d tokens and the model %d: a prompt with one of the others will be refused"
        _log.warning(message, len(tokenizer), rows)


def _find_templates(folders: list[Path]) -> dict[str, str]:
    """Take the first folder's that has any, in transformers' order: Jinja files, the tokenizer's, the processor's."""
    for folder in folders:
        files = {path.stem: path for path in (folder / TOOL_TEMPLATE).parent.glob("*.jinja")}
        if (folder / CHAT_TEMPLATE).is_file():
            files.setdefault("default", folder / CHAT_TEMPLATE)
        if templates := by_name({name: read_text(path) for name, path in files.items()}):
            return templates
        for name in ("tokenizer_config.json", "chat_template.json", "processor_config.json"):
            if templates := by_name(_optional_json(folder / name).get("chat_template")):
                return templates
    return {}


def _save_templates(templates: dict[str, str], folder: Path) -> None:
    if templates and "default" not in templates:
        message = "none of the model's chat templates (%s) is the default. To chat, give one with --chat-template"
        _log.warning(message, ", ".join(map(str, templates)))
        return
    for name, file in (("default", CHAT_TEMPLATE), ("tool_use", TOOL_TEMPLATE)):
        if name in templates:
            (folder / file).parent.mkdir(exist_ok=True)
            (folder / file).write_text(templates[name], encoding="utf-8")


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, int | float]:
    """As in transformers, a model is greedy unless it says `do_sample`, and then has a top-k of 50."""
    defaults: dict[str, int | float] = {}
    names = ["repetition_penalty"]
    if generation.get("do_sample"):
        defaults = {"temperature": 1.0, "top_k": 50}
        names += ["temperature", "top_k", "top_p", "min_p"]
    return defaults | {name: generation[name] for name in names if generation.get(name) is not None}
