"""`qcompile devices`."""

import json
from dataclasses import asdict, dataclass

import click

from qcompile.errors import DeviceError


@dataclass(frozen=True)
class _ListedDevice:
    name: str
    target: str
    model: str
    memory_bytes: int
    kernels: str
    """Which kernels it can run, in words."""
    features: list[str]


@click.command("devices")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def devices_command(as_json: bool) -> None:
    """List the devices that can run an artifact, and say why a kind of GPU has none."""
    from qcompile.report import table
    from qcompile.runtime.artifact.manifest import GPU_TARGETS

    cpu = _cpu()
    devices = [cpu]
    unavailable = {}
    for target in GPU_TARGETS:
        try:
            devices += _gpus(target)
        except DeviceError as error:
            unavailable[target] = str(error)

    if as_json:
        listing = {"devices": [asdict(device) for device in devices], "unavailable": unavailable}
        click.echo(json.dumps(listing, indent=1))
        return
    rows = [("device", "model", "memory", "kernels")]
    for device in devices:
        rows.append((device.name, device.model, f"{device.memory_bytes / 1e9:.1f} GB", device.kernels))
    click.echo(table(rows))
    features = " ".join(cpu.features) or "none that the kernels use"
    click.echo(f"\nCPU features: {features}")
    for target, cause in unavailable.items():
        click.echo(f"{target}: {cause}")


def _cpu() -> _ListedDevice:
    from qcompile.compiler.backends.cpu.targets import CPU_LEVELS, cpu_level
    from qcompile.runtime.artifact.manifest import CPU_TARGET
    from qcompile.runtime.devices import host

    level = cpu_level("host")
    kernels = f"tuned for {level.name}" if level.features else "reference only: tuned ones need AVX2 or Arm dot-product"
    used_features = {feature for each in CPU_LEVELS.values() for feature in each.features}
    return _ListedDevice(
        name="cpu",
        target=CPU_TARGET,
        model=host.model(),
        memory_bytes=host.memory_bytes(),
        kernels=kernels,
        features=sorted(used_features & host.cpu_features()),
    )


def _gpus(target: str) -> list[_ListedDevice]:
    from qcompile.runtime.artifact.manifest import TENSOR_CORES_FROM, compute_capability
    from qcompile.runtime.artifact.vulkan_levels import best_level
    from qcompile.runtime.devices.gpus import find_gpus

    devices = []
    for gpu in find_gpus(target):
        kernels = "tuned, on a software device" if gpu.is_software else "tuned"
        if gpu.architecture and compute_capability(gpu.architecture) >= TENSOR_CORES_FROM:
            kernels += ", on tensor cores"
        if target == "vulkan":
            kernels += f", in builds up to {best_level(gpu.features)}"
        device = _ListedDevice(
            name=gpu.name,
            target=target,
            model=gpu.model,
            memory_bytes=gpu.memory_bytes,
            kernels=kernels,
            features=[name for name, is_there in gpu.features.items() if is_there],
        )
        devices.append(device)
    return devices
