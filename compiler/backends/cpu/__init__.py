"""Tuned CPU kernels, generated as MLIR, and the pass that puts them in a model."""
