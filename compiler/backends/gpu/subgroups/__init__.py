"""Kernels for GPUs whose threads can exchange values, and for those with cooperative matrices."""
