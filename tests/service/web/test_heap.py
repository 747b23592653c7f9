import platform
import subprocess
import sys

import pytest

from tests.servers import ROOT

# Every tenth block stays in use, so the allocator cannot release the others by shrinking the heap.
PROGRAM = """
from gevent import monkey
monkey.patch_all()
import gevent, os
from explorank.service.web import heap
from tests.process_memory import read_memory_usage
from tests.servers import wait_until

heap.TRIM_INTERVAL_SECONDS = 0.01
heap.use_single_arena()
gevent.spawn(heap.maintain_heap)
gevent.sleep(0.001)
limit = read_memory_usage(os.getpid()).private + (40 << 20)
blocks = gevent.get_hub().threadpool.apply(lambda: [b"x" * (100_000 + n) for n in range(1001)][::10])
wait_until(lambda: read_memory_usage(os.getpid()).private < limit)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has `malloc_trim`")
def test_memory_of_a_finished_computation_returns_to_the_system():
    subprocess.run([sys.executable, "-c", PROGRAM], cwd=ROOT, check=True)
