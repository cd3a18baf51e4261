"""`qcompile devices`."""

import json
from typing import Any

import click


@click.command("devices")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def devices_command(as_json: bool) -> None:
    """List the devices that can run an artifact, and say why a kind of GPU has none."""
    from qcompile.report import table

    devices, absent = _survey()
    if as_json:
        click.echo(json.dumps({"devices": devices, "unavailable": absent}, indent=1))
        return
    rows = [(each["name"], each["model"], f"{each['memory_bytes'] / 1e9:.1f} GB", each["kernels"]) for each in devices]
    click.echo(table([("device", "model", "memory", "kernels"), *rows]))
    click.echo(f"\nCPU features: {' '.join(devices[0]['features']) or 'none that the kernels use'}")
    for target, cause in absent.items():
        click.echo(f"{target}: {cause}")


def _survey() -> tuple[list[dict[str, Any]], dict[str, str]]:
    from qcompile.compiler.backends.cpu.targets import CPU_LEVELS, cpu_level
    from qcompile.errors import DeviceError
    from qcompile.runtime.artifact.manifest import CPU_TARGET, GPU_TARGETS, TENSOR_CORES_FROM, compute_capability
    from qcompile.runtime.artifact.vulkan_levels import best_level
    from qcompile.runtime.devices import host
    from qcompile.runtime.devices.gpus import find_gpus

    level, used = cpu_level("host"), {feature for level in CPU_LEVELS.values() for feature in level.features}
    kernels = f"tuned for {level.name}" if level.features else "reference only: tuned ones need AVX2 or Arm dot-product"
    rows = [("cpu", CPU_TARGET, host.model(), host.memory_bytes(), kernels, sorted(used & host.cpu_features()))]
    absent = {}
    for target in GPU_TARGETS:
        try:
            gpus = find_gpus(target)
        except DeviceError as error:
            absent[target] = str(error)
            continue
        for gpu in gpus:
            kernels = "tuned, on a software device" if gpu.is_software else "tuned"
            if gpu.architecture and compute_capability(gpu.architecture) >= TENSOR_CORES_FROM:
                kernels += ", on tensor cores"
            if target == "vulkan":
                kernels += f", in builds up to {best_level(gpu.features)}"
            features = [name for name, is_there in gpu.features.items() if is_there]
            rows.append((gpu.name, target, gpu.model, gpu.memory_bytes, kernels, features))
    keys = "name", "target", "model", "memory_bytes", "kernels", "features"
    return [dict(zip(keys, row, strict=True)) for row in rows], absent
