"""Rebuilds a tokenizer's files from a GGUF file's metadata, so that text gives the tokens that llama.cpp's does."""

import json
import logging
import re

from gguf import TokenType
from tokenizers import Tokenizer, pre_tokenizers, processors
from transformers.integrations.gguf import GGUF_TOKENIZER_MAPPING, convert_gguf_tokenizer
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from qcompile.compiler.sources.gguf.reader import GgufFile
from qcompile.errors import ModelError, first_line
from qcompile.files import JsonObject

# The names of pre-tokenizers, by what llama.cpp's `llama-vocab.cpp` does for them and transformers does not.
_SPLIT_AS_GPT2 = ("gpt-2", "phi-2", "olmo", "mpt", "granite-docling")
_SPLIT_DIGITS_FIRST = ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b")
_TAKE_WHOLE_WORDS = ("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "pixtral", "lfm2", "tekken")
"""These look a word up before they merge its bytes, and start a text with BOS unless the file says otherwise."""
_ENDS_OF_TURNS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<end_of_turn>", "<eos>"),
)
"""A file names one token that ends a text, and llama.cpp knows these by their text."""
_PHI3_KEEPS_SPACE_AFTER = ("<unk>", "<s>", "<|endoftext|>")
_SPECIAL_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_WHOLE_TYPES = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)


def tokenizer_files(file: GgufFile) -> dict[str, str]:
    """Return the text of each of the files in which transformers would have saved the tokenizer, if there is one."""
    settings = {key.removeprefix("tokenizer.ggml."): value for key, value in file.metadata.items()}
    if settings.get("model") in (None, "none", "no_vocab"):
        return {}
    try:
        tokens = settings["tokens"]
        special = {
            name: tokens[settings[f"{key}_token_id"]]
            for name, key in _SPECIAL_TOKENS.items()
            if f"{key}_token_id" in settings
        }
        tokenizer = _tokenizer(file, settings)
        ends = _ends(settings)
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        raise ModelError(
            f"cannot build the tokenizer of {file.path} ({first_line(error)}). Use the original model"
        ) from error
    return {
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": json.dumps(special | {"from_gguf": True, "chat_template": _templates(file)}),
        "generation_config.json": json.dumps({"eos_token_id": ends} | _sampling(file)),
    }


def _tokenizer(file: GgufFile, settings: JsonObject) -> Tokenizer:
    names = GGUF_TOKENIZER_MAPPING["tokenizer"]
    described = {
        name: file.metadata[f"tokenizer.{key}"] for key, name in names.items() if f"tokenizer.{key}" in file.metadata
    }
    # transformers has llama.cpp's two ways with a sentencepiece vocabulary under these architectures.
    built, _ = convert_gguf_tokenizer("phi3" if settings.get("add_space_prefix", True) else "gemma3", described)
    pre_tokenizer = settings.get("pre")
    saved = json.loads(built.to_str())
    saved["model"]["ignore_merges"] = pre_tokenizer in _TAKE_WHOLE_WORDS
    saved["added_tokens"] = _added_tokens(saved, settings)
    tokenizer = Tokenizer.from_str(json.dumps(saved))

    if pre_tokenizer in _SPLIT_DIGITS_FIRST:
        steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    elif settings["model"] == "gpt2" and pre_tokenizer not in (*_SPLIT_AS_GPT2, *GGUF_PRE_TOKENIZER_SPLITS):
        message = "the pre-tokenizer %r is not known, so text is split as for GPT-2, which may give wrong tokens"
        logging.getLogger("qcompile").warning(message, pre_tokenizer)

    tokenizer.post_processor = None
    starts_with_bos = settings.get("add_bos_token", settings["model"] == "llama" or pre_tokenizer in _TAKE_WHOLE_WORDS)
    if starts_with_bos and "bos_token_id" in settings:
        bos = {"id": "BOS", "ids": [settings["bos_token_id"]], "tokens": [settings["tokens"][settings["bos_token_id"]]]}
        tokenizer.post_processor = processors.TemplateProcessing(single="BOS $A", special_tokens=[bos])
    return tokenizer


def _added_tokens(saved: JsonObject, settings: JsonObject) -> list[JsonObject]:
    """Return the tokens that are found whole in a text: the file's own, without any that transformers' class adds."""
    vocabulary = saved["model"]["vocab"]
    plain = {"single_word": False, "lstrip": False, "normalized": False}
    is_phi3 = bool(re.search("phi-?3", settings.get("general.name", "").lower()))
    return [
        {"id": token, "content": text, "special": type != TokenType.USER_DEFINED}
        | {"rstrip": is_phi3 and text not in _PHI3_KEEPS_SPACE_AFTER}
        | plain
        for token, (text, type) in enumerate(zip(settings["tokens"], settings.get("token_type", ()), strict=False))
        if type in _WHOLE_TYPES and vocabulary.get(text) == token
    ]


def _ends(settings: JsonObject) -> list[int]:
    """Return the tokens that end an answer. In gpt-oss's harmony, <|end|> ends only one of its messages."""
    ends = [settings[key] for key in ("eos_token_id", "eot_token_id", "eom_token_id") if key in settings]
    known = {text: token for token, text in enumerate(settings["tokens"]) if text in _ENDS_OF_TURNS}
    if "<|return|>" in known:
        known.pop("<|end|>", None)
    return list(dict.fromkeys([*ends, *known.values()]))


def _templates(file: GgufFile) -> list[JsonObject]:
    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    return [{"name": name, "template": file.metadata[key]} for name, key in keys.items() if key in file.metadata]


def _sampling(file: GgufFile) -> JsonObject:
    """Return the sampling settings that the converter copied from the model's generation_config.json."""
    keys = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
    stated = {name: file.metadata.get(f"general.sampling.{key}") for name, key in keys.items()}
    settings = {name: round(value, 6) for name, value in stated.items() if value is not None}
    return settings | {"do_sample": bool(settings)}
