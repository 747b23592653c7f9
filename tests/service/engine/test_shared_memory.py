"""The other process is a real one, which inherits the file's descriptor."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

from explorank.service.engine.shared_memory import SharedMemory, create_memory_file

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the memory is shared only on Linux")

SIZE = 1 << 20
PROGRAM = """
import sys
from explorank.service.engine.shared_memory import SharedMemory
memory = SharedMemory(int(sys.argv[1]))
for line in sys.stdin:
    exec(line)
    print(flush=True)
"""


@pytest.fixture
def descriptor():
    descriptor = create_memory_file()
    yield descriptor
    os.close(descriptor)


@contextmanager
def start_process(descriptor):
    """Yields a function that runs a statement in another process, which is killed at the end."""
    command = [sys.executable, "-c", PROGRAM, str(descriptor)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, pass_fds=[descriptor], text=True, **pipes) as process:

        def run_statement(statement):
            print(statement, file=process.stdin, flush=True)
            assert process.stdout.readline() == "\n"

        try:
            yield run_statement
        finally:
            process.kill()


def count_buffers(descriptor):
    return os.fstat(descriptor).st_blocks * 512 // SIZE


def test_buffer_is_freed_only_after_every_process_has_dropped_it_or_died(descriptor):
    memory = SharedMemory(descriptor)
    for name, value in ("dropped", 1), ("held", 2), ("retained", 3), ("unused", 4):
        memory.get_buffer(name, SIZE)[:] = value
    memory.write_root(b"root", ["retained"])
    with start_process(descriptor) as run_statement:
        run_statement(f"views = [memory.get_buffer(name, {SIZE})[5:] for name in ('held', 'dropped')]")
        memory.release_buffers()
        assert count_buffers(descriptor) == 3
        run_statement("assert [set(view) for view in views] == [{2}, {1}] and memory.read_root() == b'root'")
        run_statement("views.pop(); memory.release_buffers()")
        assert count_buffers(descriptor) == 2
        run_statement("lock = memory.acquire_lock(); lock.__enter__()")
    assert not memory.get_buffer("unused", SIZE).any()
    memory.release_buffers()
    assert count_buffers(descriptor) == 1
    assert (memory.get_buffer("retained", SIZE) == 3).all()


def test_file_has_no_name_and_is_private(descriptor):
    status = os.fstat(descriptor)
    assert (status.st_nlink, status.st_mode & 0o777, os.get_inheritable(descriptor)) == (0, 0o600, False)
