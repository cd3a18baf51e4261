"""Connects to a Ray cluster, and works out how many copies of a model fit on it."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import ray

from qcompile.errors import InputError, first_line
from qcompile.runtime.artifact.manifest import GPU_TARGETS, read_manifest
from qcompile.runtime.devices.host import choose_threads


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Join the cluster at `address`, or start one on this machine if that is "local"."""
    options = {"include_dashboard": False, "num_cpus": choose_threads(None)} if address == "local" else {}
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    except (OSError, ValueError, RuntimeError) as error:
        remedy = "Give the address that `ray start --head` printed, or local"
        raise InputError(f"cannot reach Ray at {address} ({first_line(error)}). {remedy}") from error
    try:
        yield
    finally:
        ray.shutdown()


@dataclass(frozen=True)
class Replicas:
    """How many copies of a model run, and what Ray reserves for each."""

    count: int
    threads: int
    gpus: int

    @property
    def resources(self) -> dict[str, int]:
        return {"num_cpus": self.threads, "num_gpus": self.gpus}


def plan_replicas(artifacts: Sequence[Path], count: int | None, threads: int | None, device: str | None) -> Replicas:
    """Fill in what was not given, and refuse more than the cluster has. By default each node or GPU gets one."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    targets = {build.target for artifact in artifacts for build in read_manifest(artifact).build_options}
    can_use_gpu = not targets.isdisjoint(GPU_TARGETS) and any(node.get("GPU") for node in nodes)
    gpus = int(can_use_gpu if device is None else device.lower().startswith(GPU_TARGETS))

    def room_for(threads: int) -> int:
        by_cores = [(int(node["CPU"] // threads), int(node.get("GPU", 0))) for node in nodes]
        return sum(min(fitting, cards) if gpus else fitting for fitting, cards in by_cores)

    if threads is None:
        wanted = count or sum(int(node.get("GPU", 0)) if gpus else 1 for node in nodes)
        most_cores = int(max((node["CPU"] for node in nodes), default=1))
        threads = next((cores for cores in range(most_cores, 0, -1) if room_for(cores) >= wanted), 1)
    room = room_for(choose_threads(threads))
    if room < (count or 1):
        each = f"{threads} CPUs and a GPU" if gpus else f"{threads} CPUs"
        cause = f"the cluster has room for {room} replicas with {each} each, and not for {count or 1}"
        raise InputError(f"{cause}. Lower --replicas or --threads, or add nodes")
    return Replicas(count or room, threads, gpus)


def on_this_node(error: Exception) -> str:
    """Return the message for a model that a worker could not load."""
    return f"on the node {ray.util.get_node_ip_address()}: {error}. Every node must see the artifact at that path"
