"""A Ray cluster of a head and workers on this machine's loopback address, for benchmarks and tests."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

from ray.cluster_utils import Cluster

_NODE = {"node_ip_address": "127.0.0.1", "object_store_memory": 2**27}
_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # This keeps every process on the loopback address.
    "RAY_worker_niceness": "0",  # At Ray's default, other work on the machine leaves its workers next to no time.
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
}


@contextmanager
def local_cluster(workers: int) -> Iterator[Cluster]:
    """Start a head without cores, and that many workers of one core each. Each node has its own processes."""
    with mock.patch.dict(os.environ, _ENVIRONMENT):
        cluster = Cluster()
        try:
            cluster.add_node(num_cpus=0, include_dashboard=False, **_NODE)
            for _ in range(workers):
                cluster.add_node(num_cpus=1, **_NODE)
            yield cluster
        finally:
            cluster.shutdown()
