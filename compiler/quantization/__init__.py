"""Chooses codes and scales. docs/quantization.md describes the methods."""
