"""Saves what the runtime needs for text: the tokenizer, the chat templates and the generation defaults."""

import copy
import logging
import tempfile
from pathlib import Path

import sentencepiece
import transformers

from qcompile.compiler.sources.adapter import Adapter
from qcompile.compiler.sources.model_files import VOCABULARY_FILES, copy_tokenizer_files
from qcompile.compiler.sources.templates import by_name, parse_templates
from qcompile.compiler.sources.transformers_types import HfConfig, HfTokenizer
from qcompile.errors import ModelError, first_line
from qcompile.files import JsonObject, JsonValue, read_json_object, read_optional_json, read_text
from qcompile.runtime.artifact.manifest import CHAT_TEMPLATE, TOKENIZER, TextInfo
from qcompile.runtime.text.chat_template import TOOL_TEMPLATE

_log = logging.getLogger("qcompile")
_UNUSED_SETTINGS = ("split_special_tokens", "sanitize_control_tokens")


def save_text_assets(
    source: Path,
    config: HfConfig,
    chat_template: str | None,
    folder: Path,
    adapter: Adapter | None = None,
    model_name: str | None = None,
) -> TextInfo:
    """Write the tokenizer and the chat templates to `folder`, and return the rest for the manifest.

    An adapter's files take precedence over the model's in `source`, and `chat_template` over both.
    """
    folders = [adapter.folder, source] if adapter else [source]
    generation = _generation_settings(source)
    eos_ids = _as_list(generation.get("eos_token_id")) or _eos_ids_of(config)
    if adapter:
        adapter_generation = read_optional_json(adapter.folder / "generation_config.json")
        eos_ids += _as_list(adapter_generation.get("eos_token_id"))

    special_tokens = {}
    tokenizer = find_tokenizer(folders, config, model_name or str(source))
    if tokenizer:
        save_tokenizer(tokenizer, folder)
        eos_ids += _as_list(tokenizer.eos_token_id)  # A fine-tune often changes only this one.
        special_tokens = {name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)}
        _warn_of_limits(tokenizer, config)
    else:
        _log.warning("the model has no tokenizer: the artifact will take and give token ids only")

    templates = parse_templates(chat_template) if chat_template else _find_templates(folders)
    _save_templates(templates, folder)
    return TextInfo(
        eos_ids=list(dict.fromkeys(eos_ids)),
        special_tokens=special_tokens,
        sampling=_sampling_defaults(generation),
        stop_strings=[text for text in _as_list(generation.get("stop_strings")) if text],
        response_template=getattr(tokenizer, "response_template", None),
    )


def _as_list(value: JsonValue) -> list[JsonValue]:
    """Return the values of a setting that may be absent, one value or several."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _generation_settings(source: Path) -> JsonObject:
    """Read generation_config.json, or else config.json, where older checkpoints have these settings."""
    path = source / "generation_config.json"
    if not path.is_file():
        path = source / "config.json"
    return read_json_object(path)


def _eos_ids_of(config: HfConfig) -> list[int]:
    text_config = config.get_text_config(decoder=True)
    return _as_list(getattr(config, "eos_token_id", None)) or _as_list(getattr(text_config, "eos_token_id", None))


def find_tokenizer(folders: list[Path], config: HfConfig, model_name: str) -> HfTokenizer | None:
    """Load the tokenizer of the first folder that has a vocabulary, with the settings of any folder before it."""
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


def _load_tokenizer(folder: Path, config: HfConfig, origin: Path) -> HfTokenizer:
    """Load the fast tokenizer in `folder`. Messages name `origin`, the folder that its vocabulary came from."""
    try:
        if (folder / "tokenizer.model").is_file() and not (folder / "tokenizer.json").is_file():
            sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))  # transformers accepts half of one.
        if read_optional_json(folder / "tokenizer_config.json").get("from_gguf"):
            return transformers.TokenizersBackend.from_pretrained(folder)  # The model's own class may split otherwise.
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


def save_tokenizer(tokenizer: HfTokenizer, folder: Path) -> None:
    """Write the tokenizer as the runtime reads it, without truncation or padding."""
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    (folder / TOKENIZER).write_text(backend.to_str(), encoding="utf-8")


def _warn_of_limits(tokenizer: HfTokenizer, config: HfConfig) -> None:
    for setting in _UNUSED_SETTINGS:
        if getattr(tokenizer, setting, False):
            _log.warning("the tokenizer's %s is not applied: a special token's text always becomes that token", setting)
    vocabulary = getattr(config.get_text_config(decoder=True), "vocab_size", len(tokenizer))
    if len(tokenizer) > vocabulary:
        message = "the tokenizer has %d tokens and the model %d: a prompt with one of the others will be refused"
        _log.warning(message, len(tokenizer), vocabulary)


def _find_templates(folders: list[Path]) -> dict[str, str]:
    """Return the chat templates of the first folder that has any, by name.

    Within a folder the order is transformers': Jinja files, the tokenizer's config, the processor's.
    """
    for folder in folders:
        files = {path.stem: path for path in (folder / TOOL_TEMPLATE).parent.glob("*.jinja")}
        if (folder / CHAT_TEMPLATE).is_file():
            files.setdefault("default", folder / CHAT_TEMPLATE)
        templates = by_name({name: read_text(path) for name, path in files.items()})
        if templates:
            return templates
        for name in ("tokenizer_config.json", "chat_template.json", "processor_config.json"):
            templates = by_name(read_optional_json(folder / name).get("chat_template"))
            if templates:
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


def _sampling_defaults(generation: JsonObject) -> dict[str, int | float]:
    """Return the model's default sampling settings.

    As in transformers, a model is greedy unless it says `do_sample`, and then has a top-k of 50.
    """
    defaults: dict[str, int | float] = {}
    names = ["repetition_penalty"]
    if generation.get("do_sample"):
        defaults = {"temperature": 1.0, "top_k": 50}
        names += ["temperature", "top_k", "top_p", "min_p"]
    stated = {name: generation[name] for name in names if generation.get(name) is not None}
    return defaults | stated
