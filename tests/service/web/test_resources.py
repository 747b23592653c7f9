import os

import pytest

from explorank.service.web.resources import compute_default_worker_count

V1_PERIOD = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "cpu_count", "expected_count"),
    [
        (None, {}, 64, 4),
        (None, {}, 3, 3),
        ("0::/", {"cpu.max": "max 100000\n"}, 64, 4),
        ("0::/", {"cpu.max": "150000 100000\n"}, 64, 2),
        ("0::/", {"cpu.max": "300000 100000\n"}, 1, 1),
        ("0::/a/b", {"a/cpu.max": "10000 100000\n", "a/b/cpu.max": "300000 100000\n"}, 64, 1),
        ("2:cpu,cpuacct:/docker/id\n0::/", {"cpu/cpu.cfs_quota_us": "200000\n", **V1_PERIOD}, 64, 2),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", **V1_PERIOD}, 64, 4),
    ],
)
def test_default_workers_follow_affinity_and_quota(
    tmp_path, monkeypatch, membership, files, cpu_count, expected_count
):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    if membership:
        contents["proc/self/cgroup"] = membership
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(os, "process_cpu_count", lambda: cpu_count)
    assert compute_default_worker_count(tmp_path) == expected_count
