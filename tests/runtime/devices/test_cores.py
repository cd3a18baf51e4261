"""Which cores are used, from files laid out as Linux has them, and where IREE's workers really run."""

import os

import psutil
import pytest

from qcompile.runtime.devices import cores
from qcompile.runtime.runners.cpu import CpuMemory

SIBLINGS = "topology/thread_siblings_list"
FREQUENCY = "cpufreq/cpuinfo_max_freq"
TWO_THREADS_A_CORE = {SIBLINGS: ["0,4", "1,5", "2,6", "3,7"] * 2}
BIG_AND_LITTLE = {SIBLINGS: range(8), "cpu_capacity": [414] * 4 + [1024] * 4}
THREE_KINDS = {
    SIBLINGS: ["0-1", "0-1", "2-3", "2-3", 4, 5, 6, 7],
    "cpu_capacity": [1024] * 8,
    FREQUENCY: [5100000] * 4 + [3800000] * 2 + [2500000] * 2,
}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def lay_out(files, allowed=range(8)):
        for name, values in files.items():
            for cpu, value in enumerate(values):
                path = tmp_path / f"cpu{cpu}" / name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(f"{value}\n")
        monkeypatch.setattr(cores, "_CPUS", tmp_path)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))

    return lay_out


@pytest.mark.parametrize(
    ("files", "allowed", "expected"),
    [
        (TWO_THREADS_A_CORE, range(8), [{0, 4}, {1, 5}, {2, 6}, {3, 7}]),
        (TWO_THREADS_A_CORE, [0, 1, 4], [{0, 4}, {1}]),
        (BIG_AND_LITTLE, range(8), [{4}, {5}, {6}, {7}]),
        (BIG_AND_LITTLE, [0, 1], [{0}, {1}]),
        (THREE_KINDS, range(8), [{0, 1}, {2, 3}, {4}, {5}]),
        ({}, [2, 3], [{2}, {3}]),
    ],
)
def test_hyper_threads_and_slow_cores_are_left_out(machine, files, allowed, expected):
    machine(files, allowed)
    assert cores.fast_cores() == expected


def test_workers_are_pinned_only_if_each_core_gets_one(machine):
    machine(BIG_AND_LITTLE)
    assert cores.worker_cpus(4) == [{4}, {5}, {6}, {7}]
    assert cores.worker_cpus(2) == [{4, 5, 6, 7}] * 2
    assert cores.worker_cpus(5) == [set(range(8))] * 5


def cpus_of_new_workers(threads):
    earlier = {thread.id for thread in psutil.Process().threads()}
    memory = CpuMemory(threads)
    started = sorted({thread.id for thread in psutil.Process().threads()} - earlier)
    workers = [thread for thread in started if "worker" in psutil.Process(thread).name()]
    found = [os.sched_getaffinity(worker) for worker in workers]
    del memory
    return found


def test_real_workers_get_a_core_each_and_obey_taskset():
    own_cores = cores.fast_cores()[:4]
    allowed = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, set().union(*own_cores))
        assert cpus_of_new_workers(len(own_cores)) == own_cores
        os.sched_setaffinity(0, {max(allowed)})
        assert cpus_of_new_workers(3) == [{max(allowed)}] * 3
    finally:
        os.sched_setaffinity(0, allowed)


def test_a_waiting_thread_cannot_preempt_and_gets_its_policy_back():
    with pytest.raises(KeyboardInterrupt), cores.giving_way_to_workers():
        assert os.sched_getscheduler(0) == os.SCHED_BATCH
        with cores.giving_way_to_workers():
            pass
        assert os.sched_getscheduler(0) == os.SCHED_BATCH  # A policy that it did not set stays.
        raise KeyboardInterrupt
    assert os.sched_getscheduler(0) == os.SCHED_OTHER
