"""Kernels that run on any GPU. They use no subgroup operations and no tensor cores."""
