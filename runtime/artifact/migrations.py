"""Brings the manifests of released formats up to date as they are read. The files themselves stay as they are.

The names and numbers here are facts about old artifacts. So they are spelt out, and do not follow today's constants.
"""

import msgspec

from qcompile.runtime.artifact.paging import CacheShape
from qcompile.runtime.artifact.step import OutputSpec, StepDescription, TensorSpec, kv_cache_spec

_ANY_ROWS = 2**31 - 1


class _Format1Model(msgspec.Struct):
    vocabulary: int
    caches: list[CacheShape]


class _Format1Build(msgspec.Struct):
    generated_ops: dict[str, int]
    prefill_kernels: dict[str, int] = {}


class _Format1Manifest(msgspec.Struct):
    """The part of a format 1 manifest from which the rest is inferred."""

    model: _Format1Model
    builds: list[_Format1Build]
    signature: object = None


def migrate(manifest: bytes, version: int) -> bytes:
    """Return the JSON of a manifest of format `version` in the current format. Damage raises `msgspec.DecodeError`."""
    if version < 2:
        manifest = _from_format_1(manifest)
    return manifest


def _from_format_1(manifest: bytes) -> bytes:
    """Add what format 1 left to be understood: each build's entry points, and a language model's step."""
    old = msgspec.json.decode(manifest, type=_Format1Manifest)
    content = msgspec.json.decode(manifest)
    content["format_version"] = 2
    for build, old_build in zip(content["builds"], old.builds, strict=True):
        build["entry_points"] = _format_1_entry_points(old_build)
    if old.signature is None:
        content["step"] = _format_1_step(old.model)
    return msgspec.json.encode(content)


def _format_1_entry_points(build: _Format1Build) -> dict[str, int]:
    if not build.prefill_kernels:
        return {"step": _ANY_ROWS}
    if any(kind.endswith("paged_attention") for kind in build.generated_ops):
        return {"step": 16, "prefill": _ANY_ROWS}
    return {"decode": 1, "step": 16, "prefill": _ANY_ROWS}


def _format_1_step(model: _Format1Model) -> StepDescription:
    inputs = [
        TensorSpec("tokens", "int32", ("rows",)),
        TensorSpec("positions", "int32", ("rows",)),
        TensorSpec("sequences", "int32", ("rows",)),
        TensorSpec("page_table", "int32", ("sequences", "table_width")),
        TensorSpec("logit_rows", "int32", ("logit_rows",)),
        TensorSpec("context", "int32", (1,)),
    ]
    state = [kv_cache_spec(f"cache{number}", cache, replaced_by=number) for number, cache in enumerate(model.caches, 1)]
    logits = OutputSpec(name="logits", dtype="float32", shape=(1, "logit_rows", model.vocabulary), result=0)
    return StepDescription(inputs=inputs, state=state, outputs=[logits])
