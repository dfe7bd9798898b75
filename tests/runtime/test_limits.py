"""The cores and memory that a process may use, under made-up control groups."""

import math
import os
from pathlib import Path

import pytest
import torch

from paceline.runtime import cgroups, machine

V1 = {"cpu,cpuacct/cpu.cfs_quota_us": "300000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}


@pytest.fixture
def limit(monkeypatch):
    """Pretends to have 64 cores. It gives a function that writes the groups' files."""
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", Path("membership"))
    monkeypatch.setattr(cgroups, "_ROOT", Path("groups"))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    def write(membership, files):
        Path("membership").write_text(membership + "\n")
        for name, text in files.items():
            Path("groups", name).parent.mkdir(parents=True, exist_ok=True)
            Path("groups", name).write_text(text + "\n")

    return write


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/jobs/7", {"jobs/cpu.max": "400000 100000", "jobs/7/cpu.max": "800000 100000"}, 4),
        ("4:memory:/\n2:cpu,cpuacct:/docker/hidden\n0::/", V1, 3),
        ("2:cpu,cpuacct:/", V1 | {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, 64),
    ],
)
def test_the_tightest_quota_counts(limit, membership, files, cores):
    limit(membership, files)
    assert machine.usable_cores() == cores


@pytest.mark.parametrize(("variable", "cores"), [("3", 3), (" 2,1", 2), ("99", 5), ("0", 5), ("many", 5)])
def test_affinity_and_omp_num_threads_count(limit, monkeypatch, variable, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 2, 4, 6, 8})
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    assert machine.usable_cores() == cores


def test_a_run_has_torchs_threads_within_the_quota(limit, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 32)
    assert machine.cores_for_a_run() == 32
    limit("2:cpu,cpuacct:/", V1)
    assert machine.cores_for_a_run() == 3


@pytest.mark.parametrize(
    ("membership", "files", "free"),
    [
        ("0::/", {"memory.max": "max", "memory.stat": "anon 300"}, math.inf),
        ("0::/a", {"memory.max": "1000", "memory.stat": "anon 300\nfile 600", "a/memory.max": "max"}, 700),
        ("4:memory:/", {"memory/memory.limit_in_bytes": "900", "memory/memory.stat": "total_rss 100"}, 800),
    ],
)
def test_free_memory_is_what_the_limit_leaves(limit, membership, files, free):
    limit(membership, files)
    assert cgroups.free_memory() == free
