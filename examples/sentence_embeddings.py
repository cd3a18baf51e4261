"""Compiles a sentence encoder to int8, for any batch and length."""

import torch
import transformers

import qcompile

NAME = "sentence-transformers/all-MiniLM-L6-v2"
tokenizer, encoder = transformers.AutoTokenizer.from_pretrained(NAME), transformers.AutoModel.from_pretrained(NAME)

example = tokenizer(["An example.", "And a somewhat longer one."], padding=True, return_tensors="pt")
sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=512)}
compiled = qcompile.compile_module(encoder, example, "int8", dynamic_shapes=dict.fromkeys(example, sizes))


@torch.no_grad()
def embed(model, sentences):
    inputs = tokenizer(sentences, padding=True, return_tensors="pt")
    return (model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(1)


for sentences in (
    ["Hello."],
    ["The cat sleeps.", "A compiler turns a program into code that a machine runs. " * 9, "Rain"],
):
    cosine = torch.cosine_similarity(embed(compiled, sentences), embed(encoder, sentences)).min()
    print(f"least cosine to the float embeddings: {cosine:.4f}")
