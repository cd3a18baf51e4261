"""The smallest tokenizer of each kind: a token for each character, and a few added ones."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

ASCII = [chr(code) for code in range(33, 127)]


def with_added_tokens(tokenizer):
    tokenizer.add_special_tokens(["</s>", "<|pause|>", "[TOOL]"])
    tokenizer.add_tokens(["<think>", "café"])
    return tokenizer


def byte_level(normalizer=None, add_prefix_space=False):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(alphabet)}, []))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    tokenizer.decoder = decoders.ByteLevel()
    return with_added_tokens(tokenizer)


def sentencepiece(has_bytes=True):
    pieces = ["<unk>", "\u2581", "\u2581a", *ASCII, *(f"<0x{byte:02X}>" for byte in range(256 * has_bytes))]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0, has_bytes))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps) if has_bytes else decoders.Metaspace()
    tokenizer.add_special_tokens(["<unk>"])
    return with_added_tokens(tokenizer)
