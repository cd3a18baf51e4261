"""Loads an artifact and generates text. Never imports torch, transformers or a compiler."""
