"""What is particular to causal language models: from transformers' code to a checked graph of one step."""
