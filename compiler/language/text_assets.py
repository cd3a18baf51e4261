"""Saves what the runtime needs for text: the tokenizer, the chat template and the generation defaults."""

import logging
from pathlib import Path
from typing import Any

import sentencepiece
import transformers

from qcompile.errors import ModelError
from qcompile.files import read_json_object
from qcompile.runtime.manifest import CHAT_TEMPLATE, TOKENIZER, TextInfo

_log = logging.getLogger("qcompile")
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def save_text_assets(source: Path, config: Any, chat_template: str | None, folder: Path) -> TextInfo:
    generation_file = source / "generation_config.json"
    generation = read_json_object(generation_file) if generation_file.is_file() else {}
    eos_ids = [*_as_list(generation.get("eos_token_id")), *_as_list(getattr(config, "eos_token_id", None))]
    special_tokens = {}

    if any((source / name).is_file() for name in _VOCABULARY_FILES):
        tokenizer, backend = _load_tokenizer(source, config)
        backend.no_truncation()
        backend.no_padding()
        (folder / TOKENIZER).write_text(backend.to_str(), encoding="utf-8")
        eos_ids += _as_list(tokenizer.eos_token_id)
        special_tokens = {name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)}
        own = tokenizer.chat_template
        chat_template = chat_template or (own.get("default") if isinstance(own, dict) else own)
    else:
        _log.warning("the model has no tokenizer: the artifact will take and give token ids only")
    if chat_template:
        (folder / CHAT_TEMPLATE).write_text(chat_template, encoding="utf-8")
    return TextInfo(list(dict.fromkeys(eos_ids)), special_tokens, _sampling_defaults(generation))


def _load_tokenizer(source: Path, config: Any) -> tuple[Any, Any]:
    try:
        if (source / "tokenizer.model").is_file() and not (source / "tokenizer.json").is_file():
            sentencepiece.SentencePieceProcessor(str(source / "tokenizer.model"))  # transformers accepts half of one.
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, config=config, trust_remote_code=False)
        return tokenizer, tokenizer.backend_tokenizer
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        cause = str(error).strip().partition("\n")[0][:160]
        raise ModelError(
            f"cannot load the tokenizer in {source} ({cause}). It needs an intact tokenizer.json or tokenizer.model"
        ) from error


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [] if ids is None else ids if isinstance(ids, list) else [ids]


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, int | float]:
    """As in transformers, a model is greedy unless it says `do_sample`, and then has a top-k of 50."""
    defaults: dict[str, int | float] = {}
    names = ["repetition_penalty"]
    if generation.get("do_sample"):
        defaults = {"temperature": 1.0, "top_k": 50}
        names += ["temperature", "top_k", "top_p", "min_p"]
    return defaults | {name: generation[name] for name in names if generation.get(name) is not None}
