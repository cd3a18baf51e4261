"""Runs transformers' own `generate`, with its KV cache, on a forward pass that qcompile has compiled."""

import torch
import transformers

sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
torch.manual_seed(0)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=512, num_key_value_heads=2, **sizes)).eval()
prompt = torch.tensor([[5, 17, 300, 41]])
print("eager:   ", model.generate(prompt, max_new_tokens=20)[0].tolist())

model.forward = torch.compile(model.forward, backend="qcompile", options={"precision": "fp32"})
print("qcompile:", model.generate(prompt, max_new_tokens=20)[0].tolist())
