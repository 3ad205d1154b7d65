import os

import pytest

from quantwire_kernels import container
from quantwire_kernels.backends.cpu.backend import CpuBackend
from quantwire_service.settings import Settings

GIB = 1 << 30
VERSIONS = {
    "0::/pod/app": {"pod/memory.max": 2 * GIB, "pod/app/memory.max": "max", "pod/app/cpu.max": "50000 100000"},
    "4:memory:/docker/a\n3:cpu,cpuacct:/docker/a": {
        "memory/memory.limit_in_bytes": 2 * GIB,
        "cpu,cpuacct/cpu.cfs_quota_us": 100_000,
        "cpu,cpuacct/cpu.cfs_period_us": 100_000,
    },
}


@pytest.mark.parametrize("membership", VERSIONS, ids=["v2", "v1"])
def test_the_defaults_follow_the_containers_limits(tmp_path, monkeypatch, membership):
    monkeypatch.setattr(container, "CGROUPS", tmp_path)
    monkeypatch.setattr(container, "MEMBERSHIP", tmp_path / "membership")
    assert container.cores() == len(os.sched_getaffinity(0))
    for name, text in (VERSIONS[membership] | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert Settings().max_inflight_bytes == 3 * GIB // 4
    assert CpuBackend().threads == 1
