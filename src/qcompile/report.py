"""Describes an artifact, for `inspect` and for the summary after a compile."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from qcompile.runtime.artifact.manifest import (
    TENSOR_CORES_FROM,
    Build,
    Manifest,
    architectures_by_target,
    compute_capability,
)


def table(rows: Sequence[Sequence[object]]) -> str:
    """Columns aligned to the left."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    lines = ("  ".join(str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)) for row in rows)
    return "\n".join(line.rstrip() for line in lines)


def megabytes(size: float) -> str:
    return f"{size / 1e6:.1f} MB"


def artifact_names(folders: Sequence[Path]) -> list[str]:
    """The folders' own names, unless two are alike."""
    names = [folder.resolve().name for folder in folders]
    return names if len(set(names)) == len(names) else list(map(str, folders))


def results_json(reports: Sequence[Mapping[str, Any]]) -> str:
    """One object for one artifact, or a list."""
    return json.dumps(reports[0] if len(reports) == 1 else reports, indent=1) + "\n"


def sizes_of(manifest: Manifest) -> dict[str, Any]:
    weights = manifest.files[manifest.builds[0].weights]
    return {
        "total_bytes": sum(manifest.files.values()),
        "weights_bytes": weights,
        "vmfb_bytes": sum(manifest.files[build.vmfb] for build in manifest.builds),
        "bits_per_weight": round(8 * weights / max(manifest.model.parameters, 1), 3),
    }


def _kernels(build: Build, manifest: Manifest) -> str:
    kernels = list(build.layer_kernels.values())
    slow, matmuls = kernels.count("reference"), len(kernels) - kernels.count("lookup")
    if not build.tuned_kernels:
        return f"reference linalg for {build.options.processor}, in all {matmuls} matmuls"
    attention = "but not" if "paged_attention" in build.generated_ops else "and"
    found = f"tuned for {build.options.processor}, in {matmuls - slow} of {matmuls} matmuls"
    if attention != "and" or any(name.startswith("attend") for name in build.tuned_kernels):
        found += f" {attention} in attention"
    if any(name.startswith("mma") or "_mma" in name for name in build.prefill_kernels or build.tuned_kernels):
        return f"{found}; on tensor cores"
    if any(name.startswith("coopmat") for name in build.prefill_kernels or build.tuned_kernels):
        return f"{found}; on cooperative matrices"
    if build.options.target != "cuda":
        return found
    cuda = architectures_by_target(manifest.build_options)["cuda"]
    if compute_capability(build.options.architecture) >= TENSOR_CORES_FROM:
        return f"{found}; no tensor cores (they need weights other than fp32, in groups of a multiple of 32)"
    if compute_capability(cuda[-1]) >= TENSOR_CORES_FROM:
        return f"{found}; for cards before {cuda[-1]}"
    return f"{found}; no tensor cores (they need --target-arch sm_{TENSOR_CORES_FROM} or later)"


def _recipe(manifest: Manifest) -> str:
    recipe = manifest.recipe
    formats = Counter(
        f"{each.format.precision}, a scale for each row" if each.format.group_size >= each.inputs else str(each.format)
        for each in manifest.model.layers
    )
    method = f"imported from {recipe.imported}" if recipe.imported else recipe.method
    smoothed = recipe.precision == "w8a8" and recipe.calibrates_blocks and recipe.method != "awq"
    parts = [
        method + " after SmoothQuant" * smoothed,
        *(f"{count} x {format}" for format, count in formats.most_common()),
        recipe.activations and f"{recipe.activations} activations",
        manifest.model.caches and f"{recipe.kv_cache} KV cache",
        manifest.adapter and f"merged with {manifest.adapter}",
        manifest.is_edited and "built from edited IR",
    ]
    return "; ".join(part for part in parts if isinstance(part, str))


def _overview(manifest: Manifest) -> list[tuple[str, object]]:
    sizes = sizes_of(manifest)
    return [
        ("recipe", _recipe(manifest)),
        ("size", f"{megabytes(sizes['total_bytes'])}, of which weights {megabytes(sizes['weights_bytes'])}"),
        ("bits per weight", f"{sizes['bits_per_weight']:.2f} over {manifest.model.parameters:,} parameters"),
        *(
            row
            for build in manifest.builds
            for row in (("kernels", _kernels(build, manifest)), ("dispatches", f"{build.dispatches} a step"))
        ),
    ]


def summary(manifest: Manifest, seconds: Mapping[str, float]) -> str:
    stages = ", ".join(f"{name} {time:.1f} s" for name, time in seconds.items())
    return table([*_overview(manifest), ("time", stages)])


def as_json(manifest: Manifest, build: Build) -> dict[str, Any]:
    content: dict[str, Any] = msgspec.to_builtins(manifest)
    layers = [
        {**layer, "precision": layer["format"]["precision"], "kernel": build.layer_kernels[layer["name"]]}
        for layer in content["model"].pop("layers")
    ]
    return content | {"sizes": sizes_of(manifest), "dispatches": build.dispatches, "layers": layers}


def as_text(manifest: Manifest, build: Build) -> str:
    """The tables of ops and layers are those of `build`."""
    source = manifest.source
    facts = [
        ("model", source.model + (f" at {source.revision}" if source.revision else "")),
        *(
            ("target", f"{each.target}, {each.architecture}, IREE {each.iree_version}")
            for each in manifest.build_options
        ),
        *_overview(manifest),
        *(("note", note) for note in manifest.notes),
    ]
    work = [
        *((name, count, "tuned") for name, count in build.tuned_kernels.items()),
        *((name, count, "tuned, for many rows") for name, count in build.prefill_kernels.items()),
        *((name, count, "generated by IREE") for name, count in build.generated_ops.items()),
    ]
    layers = [
        (
            each.name,
            " x ".join(str(size) for size in (each.experts, each.outputs, each.inputs) if size),
            each.format.precision,
            megabytes(each.bytes),
            build.layer_kernels[each.name],
        )
        for each in manifest.model.layers
    ]
    device = build.options.target if build.options.cpu else build.options.processor
    sections: tuple[Sequence[Sequence[object]], ...] = (
        facts,
        [(f"op on {device}", "per step", "code"), *work],
        [("layer", "shape", "precision", "size", "kernel"), *layers],
    )
    return "\n\n".join(map(table, sections))
