"""Kernels for NVIDIA's tensor cores, from sm_80 on. docs/gpu.md describes them."""
