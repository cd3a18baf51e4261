"""The custom ops: the structures of a model that have tuned kernels. `op.py` says what a definition holds.

Rows of activations are `[..., width]`, with all heads side by side in the last dimension.
"""

from qcompile.compiler.ops import attention, experts, matrices, recurrent, rows

__all__ = ["attention", "experts", "matrices", "recurrent", "rows"]  # Importing these registers their ops.
