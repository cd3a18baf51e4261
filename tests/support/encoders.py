"""Small random embedding models and cross-encoders, written by sentence-transformers."""

import tokenizers
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.sentence_transformer.modules import Pooling

from tiny import PROSE

SIZES = {
    "vocab_size": 400,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 160,
    "initializer_range": 0.15,
    "pad_token_id": 0,
}
TEXTS = ["Why?", PROSE[:150], PROSE[:3000], "An Object has a type.", PROSE[400:700]]
"""Of mixed lengths: one spans two pages, and one is too long."""


def save_transformer(folder, auto_class, model_type, **settings):
    tokenizer = tokenizers.BertWordPieceTokenizer(lowercase=False)
    tokenizer.train_from_iterator([PROSE], vocab_size=SIZES["vocab_size"], show_progress=False)
    transformers.BertTokenizer(vocab=tokenizer.get_vocab(), do_lower_case=False).save_pretrained(folder)
    torch.manual_seed(0)
    auto_class.from_config(transformers.AutoConfig.for_model(model_type, **SIZES | settings)).save_pretrained(folder)
    return str(folder)


def save_embedder(folder, model_type="bert", pooling="mean", *, is_plain=True, **settings):
    """Return the model too. Unless it `is_plain`, it lowercases, has prompts that it does not pool, and a Dense."""
    transformer = save_transformer(folder.with_name("transformer"), transformers.AutoModel, model_type, **settings)
    pooler = Pooling(SIZES["hidden_size"], pooling, include_prompt=is_plain)
    modules = [Transformer(transformer, max_seq_length=150, do_lower_case=not is_plain), pooler]
    prompts = {}
    if not is_plain:
        modules.append(Dense(pooler.get_embedding_dimension(), 48))
        prompts = {"prompts": {"query": "The name: ", "document": "A value is "}, "default_prompt_name": "document"}
    model = SentenceTransformer(modules=[*modules, Normalize()], **prompts)
    model.save(str(folder), create_model_card=False)
    return model


def save_cross_encoder(folder, model_type="bert", **settings):
    auto_class = transformers.AutoModelForSequenceClassification
    model = CrossEncoder(save_transformer(folder.with_name("head"), auto_class, model_type, num_labels=1, **settings))
    model.max_seq_length = 150
    model.save(str(folder), create_model_card=False)
    return model
