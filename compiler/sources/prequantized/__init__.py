"""Checkpoints that were quantized elsewhere. Their codes and scales are kept as they are."""
