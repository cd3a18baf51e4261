"""Describes an artifact, for `inspect` and for the summary after a compile."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from qcompile.files import JsonObject
from qcompile.runtime.artifact.manifest import (
    TENSOR_CORES_FROM,
    Build,
    Manifest,
    architectures_by_target,
    compute_capability,
)

Row = Sequence[object]


def table(rows: Sequence[Row]) -> str:
    """Lay rows out as text, with the columns aligned to the left."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def megabytes(size: float) -> str:
    return f"{size / 1e6:.1f} MB"


def artifact_names(folders: Sequence[Path]) -> list[str]:
    """Return a label for each artifact: its folder's name, or its path as given if any two names are alike."""
    names = [folder.resolve().name for folder in folders]
    if len(set(names)) < len(names):
        return [str(folder) for folder in folders]
    return names


def results_json(reports: Sequence[Mapping[str, object]]) -> str:
    """Print reports as JSON: one object for one artifact, or a list for several."""
    content = reports[0] if len(reports) == 1 else reports
    return json.dumps(content, indent=1) + "\n"


def sizes_of(manifest: Manifest) -> dict[str, float]:
    """Return the sizes of an artifact's files, and the bits that it spends on each weight."""
    weights_bytes = manifest.files[manifest.builds[0].weights]
    return {
        "total_bytes": sum(manifest.files.values()),
        "weights_bytes": weights_bytes,
        "vmfb_bytes": sum(manifest.files[build.vmfb] for build in manifest.builds),
        "bits_per_weight": round(8 * weights_bytes / max(manifest.model.parameters, 1), 3),
    }


def _describe_kernels(build: Build, manifest: Manifest) -> str:
    """Say how much of a build's work runs in tuned kernels."""
    kernels = list(build.layer_kernels.values())
    matmuls = len(kernels) - kernels.count("lookup")
    if not build.tuned_kernels:
        return f"reference linalg for {build.options.processor}, in all {matmuls} matmuls"

    tuned_matmuls = matmuls - kernels.count("reference")
    text = f"tuned for {build.options.processor}, in {tuned_matmuls} of {matmuls} matmuls"
    if "paged_attention" in build.generated_ops:
        text += " but not in attention"
    elif any(name.startswith("attend") for name in build.tuned_kernels):
        text += " and in attention"
    matrix_units = _describe_matrix_units(build, manifest)
    return f"{text}; {matrix_units}" if matrix_units else text


def _describe_matrix_units(build: Build, manifest: Manifest) -> str | None:
    """Say which matrix hardware a build uses, or why a CUDA build uses none."""
    kernels = build.prefill_kernels or build.tuned_kernels
    if any(name.startswith("mma") or "_mma" in name for name in kernels):
        return "on tensor cores"
    if any(name.startswith("coopmat") for name in kernels):
        return "on cooperative matrices"
    if build.options.target != "cuda":
        return None
    if compute_capability(build.options.architecture) >= TENSOR_CORES_FROM:
        return "no tensor cores (they need weights other than fp32, in groups of a multiple of 32)"
    newest_architecture = architectures_by_target(manifest.build_options)["cuda"][-1]
    if compute_capability(newest_architecture) >= TENSOR_CORES_FROM:
        return f"for cards before {newest_architecture}"
    return f"no tensor cores (they need --target-arch sm_{TENSOR_CORES_FROM} or later)"


def _describe_recipe(manifest: Manifest) -> str:
    recipe = manifest.recipe
    method = f"imported from {recipe.imported}" if recipe.imported else recipe.method
    if recipe.uses_smoothquant:
        method += " after SmoothQuant"

    formats: Counter[str] = Counter()
    for layer in manifest.model.layers:
        if layer.format.group_size >= layer.inputs:
            formats[f"{layer.format.precision}, a scale for each row"] += 1
        else:
            formats[str(layer.format)] += 1

    parts = [method]
    parts += [f"{count} x {format}" for format, count in formats.most_common()]
    if recipe.activations:
        parts.append(f"{recipe.activations} activations")
    if manifest.model.caches:
        parts.append(f"{recipe.kv_cache} KV cache")
    if manifest.adapter:
        parts.append(f"merged with {manifest.adapter}")
    if manifest.is_edited:
        parts.append("built from edited IR")
    return "; ".join(parts)


def _overview_rows(manifest: Manifest) -> list[Row]:
    sizes = sizes_of(manifest)
    rows: list[Row] = [
        ("recipe", _describe_recipe(manifest)),
        ("size", f"{megabytes(sizes['total_bytes'])}, of which weights {megabytes(sizes['weights_bytes'])}"),
        ("bits per weight", f"{sizes['bits_per_weight']:.2f} over {manifest.model.parameters:,} parameters"),
    ]
    for build in manifest.builds:
        rows.append(("kernels", _describe_kernels(build, manifest)))
        rows.append(("dispatches", f"{build.dispatches} a step"))
    return rows


def summary(manifest: Manifest, seconds: Mapping[str, float]) -> str:
    """Return the table that ends a compile. `seconds` has the time of each stage."""
    stages = ", ".join(f"{name} {time:.1f} s" for name, time in seconds.items())
    return table([*_overview_rows(manifest), ("time", stages)])


def as_json(manifest: Manifest, build: Build) -> JsonObject:
    """Return the manifest with its sizes, and with the kernel that `build` uses for each layer."""
    content: JsonObject = msgspec.to_builtins(manifest)
    layers = content["model"].pop("layers")
    for layer in layers:
        layer["precision"] = layer["format"]["precision"]
        layer["kernel"] = build.layer_kernels[layer["name"]]
    return content | {"sizes": sizes_of(manifest), "dispatches": build.dispatches, "layers": layers}


def as_text(manifest: Manifest, build: Build) -> str:
    """Return three tables: the artifact's facts, then the ops and the layers of `build`."""
    tables = [table(_fact_rows(manifest)), table(_op_rows(build)), table(_layer_rows(manifest, build))]
    return "\n\n".join(tables)


def _fact_rows(manifest: Manifest) -> list[Row]:
    source = manifest.source
    model = f"{source.model} at {source.revision}" if source.revision else source.model
    rows: list[Row] = [("model", model)]
    for options in manifest.build_options:
        rows.append(("target", f"{options.target}, {options.architecture}, IREE {options.iree_version}"))
    rows += _overview_rows(manifest)
    rows += [("note", note) for note in manifest.notes]
    return rows


def _op_rows(build: Build) -> list[Row]:
    device = build.options.target if build.options.cpu else build.options.processor
    rows: list[Row] = [(f"op on {device}", "per step", "code")]
    rows += [(name, count, "tuned") for name, count in build.tuned_kernels.items()]
    rows += [(name, count, "tuned, for many rows") for name, count in build.prefill_kernels.items()]
    rows += [(name, count, "generated by IREE") for name, count in build.generated_ops.items()]
    return rows


def _layer_rows(manifest: Manifest, build: Build) -> list[Row]:
    rows: list[Row] = [("layer", "shape", "precision", "size", "kernel")]
    for layer in manifest.model.layers:
        shape = " x ".join(str(size) for size in (layer.experts, layer.outputs, layer.inputs) if size)
        kernel = build.layer_kernels[layer.name]
        rows.append((layer.name, shape, layer.format.precision, megabytes(layer.bytes), kernel))
    return rows
