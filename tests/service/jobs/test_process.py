"""The background process, under real servers."""

import os
import re
import signal
import subprocess

from explorank.service.client import Client, Item
from tests.servers import ExplorankServer, wait_until


def list_leader_pids(server):
    return [*map(int, re.findall(r"\(pid (\d+)\) runs this deployment's jobs", server.log_path.read_text()))]


def is_running(pid):
    state = subprocess.run(
        ["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True
    ).stdout.strip()
    return bool(state) and not state.startswith("Z")


def test_one_background_process_leads_is_restarted_and_ends_with_its_server(tmp_path, redis_url):
    options = ("--redis-url", redis_url, "--store-timeout", 10)
    with ExplorankServer(tmp_path / "first", *options, workers=1) as first, Client(first.url) as client:
        (leader_pid,) = wait_until(lambda: list_leader_pids(first))
        assert first.list_job_pids() == [leader_pid]
        assert os.getpriority(os.PRIO_PROCESS, leader_pid) > os.getpriority(
            os.PRIO_PROCESS, first.process.pid
        )
        with ExplorankServer(tmp_path / "second", *options, workers=1) as second:
            worker_pids = first.list_worker_pids()
            os.kill(leader_pid, signal.SIGKILL)
            for price in (1, 2, 3):
                client.put_items([Item("a", {"price": price})])
            assert client.compact_store(older_than_seconds=3600).item_versions_removed == 0
            assert client.compact_store(older_than_seconds=0).item_versions_removed == 2
            assert first.list_worker_pids() == worker_pids
            (_, restarted_pid) = list_leader_pids(first)
            assert list_leader_pids(second) == []

            first.process.terminate()
            assert first.process.wait(60) == 0
            assert not is_running(restarted_pid)
            (successor_pid,) = wait_until(lambda: list_leader_pids(second))
            second.process.kill()
            wait_until(lambda: not is_running(successor_pid))
