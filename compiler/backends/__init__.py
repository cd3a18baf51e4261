"""Puts each target's tuned kernels into the linalg IR, and has IREE build it."""
