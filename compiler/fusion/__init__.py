"""Rewrites of the exported graph that name the structures which the tuned kernels implement.

They match structure, never a model's or a module's name. What they miss stays as ATen ops, for which IREE
generates the code. A target's scheduler then decides which of the named ops share a dispatch.
"""

from torch.fx import GraphModule

from qcompile.compiler.fusion.cleanup import cancel_reshapes, drop_identities, hoist_row_selection
from qcompile.compiler.fusion.patterns import fuse_gated_activation, fuse_residual_add, fuse_rms_norm, fuse_rotary

_REWRITES = (
    drop_identities,
    fuse_rms_norm,
    fuse_gated_activation,
    fuse_rotary,
    cancel_reshapes,
    fuse_residual_add,
    hoist_row_selection,
)


def fuse(module: GraphModule) -> None:
    for rewrite in _REWRITES:
        rewrite(module.graph)
        module.graph.eliminate_dead_code()
    module.recompile()
