"""Rewrites of the exported graph that name the structures which the tuned kernels implement.

They match structure, never a model's or a module's name. What they miss stays as ATen ops, for which IREE
generates the code. A target's scheduler then decides which of the named ops share a dispatch.
"""

from qcompile.compiler.graph.skeleton import Skeleton
from qcompile.compiler.passes.fusion.activations import fuse_activation, fuse_gated_activation
from qcompile.compiler.passes.fusion.attention import fuse_dense_attention
from qcompile.compiler.passes.fusion.cleanup import (
    cancel_reshapes,
    drop_identities,
    share_prepared_inputs,
    sink_layouts,
)
from qcompile.compiler.passes.fusion.patterns import FIRST_PATTERNS, fuse_residual_add, fuse_rotary
from qcompile.compiler.passes.fusion.routers import fuse_router
from qcompile.compiler.passes.fusion.row_selection import hoist_row_selection
from qcompile.compiler.workspace.stages import Stages

_REWRITES = (
    fuse_dense_attention,
    drop_identities,
    *FIRST_PATTERNS,
    fuse_activation,
    fuse_gated_activation,
    sink_layouts,
    fuse_rotary,
    cancel_reshapes,
    fuse_router,
    fuse_residual_add,
    share_prepared_inputs,
    hoist_row_selection,
)
"""The rewrites, in the order in which they run."""


def fuse(skeleton: Skeleton, stages: Stages) -> None:
    """Run every rewrite in order, and offer the graph after each to `--dump-passes`."""
    stages.dump("pack_weights.txt", skeleton.text)
    for rewrite in _REWRITES:
        rewrite(skeleton.graph)
        skeleton.graph.eliminate_dead_code()
        stages.dump(f"{rewrite.__name__}.txt", skeleton.text)
    skeleton.prune()
    stages.dump("fuse.txt", skeleton.text)
