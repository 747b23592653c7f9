"""The operating system's limits on the server: its CPUs and its open files."""

import math
import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_MAX_DEFAULT_WORKERS = 4
_MAX_CONNECTIONS = 4096  # for each worker
_RESERVED_FILE_COUNT = 1024  # for store connections, metrics files and logs


def compute_default_worker_count(root: Path = Path("/")) -> int:
    """Return one worker for each CPU that the affinity mask and the cgroup quotas under `root` allow."""
    quotas = map(math.ceil, _read_cpu_quotas(root))
    return min(_MAX_DEFAULT_WORKERS, os.process_cpu_count() or 1, *quotas)


def raise_open_file_limit() -> int:
    """Raise the soft open-file limit as far as needed and permitted, and return the connections that fit."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    file_count = _MAX_CONNECTIONS + _RESERVED_FILE_COUNT
    if hard_limit != resource.RLIM_INFINITY:
        file_count = min(file_count, hard_limit)
    if soft_limit != resource.RLIM_INFINITY and soft_limit < file_count:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (file_count, hard_limit))
        except ValueError, OSError:  # macOS has a maximum below the hard limit
            file_count = soft_limit
    return max(file_count - _RESERVED_FILE_COUNT, file_count // 2)


def _read_cpu_quotas(root: Path) -> Iterator[float]:
    """Yield the quota, in CPUs, of each cgroup of this process and of each ancestor that has one."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, name = membership.split(":", 2)
        if not controllers:  # cgroup v2
            mount_point = root / "sys/fs/cgroup"
            file_names = ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount_point = root / "sys/fs/cgroup/cpu"
            file_names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # In a container, the cgroup may be mounted as the root although `name` is its path on the host.
        cgroup = PurePosixPath(name.lstrip("/"))
        for directory in (cgroup, *cgroup.parents):
            with suppress(OSError, ValueError):  # no quota is a missing file, "max" in v2, and -1 in v1
                text = " ".join((mount_point / directory / file_name).read_text() for file_name in file_names)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield quota / period
