"""Embedding models and cross-encoders: transformers' model, as a module over the texts of one step."""
