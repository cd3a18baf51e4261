"""Rewrites of the exported graph that name the structures which the tuned kernels implement.

They match structure, never a model's or a module's name. What they miss stays as ATen ops, for which IREE
generates the code. A target's scheduler then decides which of the named ops share a dispatch.
"""

from collections.abc import Callable

from torch.export import ExportedProgram

from qcompile.compiler.fusion.cleanup import (
    cancel_reshapes,
    drop_identities,
    hoist_row_selection,
    share_prepared_inputs,
)
from qcompile.compiler.fusion.matching import STORED_NAME
from qcompile.compiler.fusion.patterns import fuse_gated_activation, fuse_residual_add, fuse_rms_norm, fuse_rotary

_REWRITES = (
    drop_identities,
    fuse_rms_norm,
    fuse_gated_activation,
    fuse_rotary,
    cancel_reshapes,
    fuse_residual_add,
    share_prepared_inputs,
    hoist_row_selection,
)


def fuse(program: ExportedProgram, stored_name: Callable[[str], str]) -> None:
    module = program.graph_module
    for node, spec in zip(module.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True):
        node.meta[STORED_NAME] = spec.target and stored_name(spec.target)
    for rewrite in _REWRITES:
        rewrite(module.graph)
        module.graph.eliminate_dead_code()
    module.recompile()
