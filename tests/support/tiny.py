"""Small random models and tokenizers, written by their own libraries, and transformers' logits for them."""

import json
from pydoc_data.topics import topics

import iree.runtime as rt
import numpy as np
import sentencepiece
import torch
import transformers
from safetensors.torch import load_file, save_file

from qcompile.evaluation.layers import StoredMatrices
from qcompile.runtime.artifact.manifest import read_manifest

PROSE = topics["objects"] + topics["naming"] + topics["exceptions"]
"""Real English text that every Python has."""

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}[{{ message.role }}] {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 6},
        "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "minItems": 1, "maxItems": 3},
        "unit": {"enum": ["°C", "°F"]},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"day": {"type": "integer", "minimum": 1, "maximum": 31}},
}
"""A JSON schema whose answers are short, even a random model's."""
SIZES = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}


def random_llama(**settings):
    """Return a Llama whose weights are large enough for positions to matter. Its norms and biases are random too."""
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | settings)).eval()
    for name, tensor in model.named_parameters():
        if "norm" in name:
            tensor.data.uniform_(0.5, 1.5)
        elif tensor.ndim == 1:
            tensor.data.normal_(0, 0.3)
        else:
            tensor.data.normal_(0, 1.2 / tensor.shape[1] ** 0.5)
    return model


def save_llama(folder, **settings):
    random_llama(**settings).save_pretrained(folder)
    return folder


def save_sentencepiece(folder):
    """Save a tokenizer like LLaMA's: it falls back to bytes, starts each word with a space, and adds a BOS."""
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(PROSE.splitlines()),
            model_writer=file,
            model_type="bpe",
            vocab_size=SIZES["vocab_size"],
            byte_fallback=True,
            normalization_rule_name="identity",
            minloglevel=2,
        )
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def edit_weights(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def dequantize(weight):
    scale, point = (each[..., None].astype(np.float32) for each in (weight.scale, weight.zero_point))
    return ((weight.codes - point) * scale).reshape(len(weight.codes), -1)


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(8, SIZES["vocab_size"], count).tolist()


def load_transformers(folder):
    is_causal = type(transformers.AutoConfig.from_pretrained(folder)) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    builder = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForMultimodalLM
    return builder.from_pretrained(folder, dtype=torch.float32)


def with_stored_weights(folder, artifact, limit=0.2):
    """Load transformers' model with the artifact's rounded matrices, which must be near its own."""
    model = load_transformers(folder)
    stored = StoredMatrices(artifact, read_manifest(artifact))
    for name, layer in stored.layers.items():
        whole, _, rows = name.partition("[:,")  # The gates of a stack of experts, or its up projections.
        weight = model.get_parameter(whole).data
        weight = weight.mT if layer.is_transposed else weight
        if rows:
            weight = weight[:, slice(*map(int, rows.removesuffix("]").split(":")))]
        allowed = limit if layer.format.bits == 4 else limit / 5
        assert (stored[name] - weight).norm() < allowed * weight.norm(), name
        weight.copy_(stored[name])
    return model


def offsets(artifact):
    """Return where each tensor starts in the weights file."""
    index = rt.ParameterIndex()
    index.load(str(artifact / "weights.irpa"))
    return {name: entry.file_storage[1] for name, entry in index.items()}


@torch.no_grad()
def expected_logits(model, tokens):
    model = model if isinstance(model, torch.nn.Module) else load_transformers(model)
    return model(torch.tensor([tokens])).logits[0].numpy()


def logits_in_chunks(model, tokens, rows):
    """Return the logits, computed `rows` tokens to a step. With 1, every earlier position is read from the KV cache."""
    engine = model._instance.engine
    usual = engine.rows_per_step
    engine.rows_per_step = rows
    try:
        return model.logits(tokens)
    finally:
        engine.rows_per_step = usual


def worst_error(found, expected):
    """Return the largest relative L2 error of any row."""
    assert found.shape == expected.shape
    return (np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()
