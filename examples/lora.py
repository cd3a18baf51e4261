"""Merges a LoRA adapter into a model that is in memory. It needs `pip install peft`."""

import copy

import peft
import torch
import transformers

import qcompile

config = transformers.GPT2Config(vocab_size=512, n_embd=128, n_layer=1, n_head=4, bos_token_id=0, eos_token_id=0)
base = transformers.GPT2LMHeadModel(config).eval()
settings = peft.LoraConfig(target_modules=["c_attn", "c_proj"], fan_in_fan_out=True, init_lora_weights=False)
tuned = peft.get_peft_model(copy.deepcopy(base), settings)
tuned.save_pretrained("adapter")

model = qcompile.load(qcompile.compile(base, precision="fp32", lora="adapter"))

tokens = [5, 17, 300, 41]
with torch.no_grad():
    for name, other in (("the base model", base), ("PEFT's merged model", tuned.merge_and_unload())):
        difference = abs(model.logits(tokens) - other(torch.tensor([tokens])).logits[0].numpy()).max()
        print(f"largest difference from {name}: {difference:.5f}")
