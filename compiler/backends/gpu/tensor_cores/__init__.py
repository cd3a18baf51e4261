"""Kernels for NVIDIA's tensor cores, from sm_80 on. docs/cuda.md describes them.

Start with `activations.py`, which defines runs, chunks and steps, and with `ptx.mma`, which has the operands' layout.
"""
