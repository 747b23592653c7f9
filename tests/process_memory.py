"""Inspects the processes of a server through /proc, on Linux."""

import os
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import httpx

from tests.servers import wait_until


class MemoryUsage(NamedTuple):
    """In bytes."""

    private: int
    proportional: int
    resident: int


def read_memory_usage(pid):
    rows = map(str.split, Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()[1:])
    sizes = {name: int(kilobytes) * 1024 for name, kilobytes, _ in rows}
    return MemoryUsage(sizes["Private_Clean:"] + sizes["Private_Dirty:"], sizes["Pss:"], sizes["Rss:"])


def list_open_files(pid):
    """Returns the path under /proc of each open file, by the name of that file."""
    paths = {}
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            paths[os.readlink(path)] = path
    return paths


def measure_shared_bytes(pid):
    """Returns the allocated size of the catalogue's shared memory."""
    return 512 * list_open_files(pid)["/memfd:explorank-catalogue (deleted)"].stat().st_blocks


@contextmanager
def connect_to_worker(server, pid):
    """Yields a client whose one connection is to the worker `pid`."""

    def try_connection():
        limits = httpx.Limits(keepalive_expiry=None)
        client = httpx.Client(base_url=server.url, timeout=120, trust_env=False, verify=False, limits=limits)
        stream = client.get("/healthz").extensions["network_stream"]
        ports = f":{server.port:04X}", f":{stream.get_extra_info('client_addr')[1]:04X}"
        rows = map(str.split, Path("/proc/net/tcp").read_text().splitlines())
        (inode,) = {row[9] for row in rows if (row[1][-5:], row[2][-5:], row[3]) == (*ports, "01")}
        return client if f"socket:[{inode}]" in list_open_files(pid) else client.close()

    client = wait_until(try_connection)
    try:
        yield client
    finally:
        client.close()
