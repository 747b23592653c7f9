"""The grouping of concurrent commands."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from explorank.service.errors import UnavailableError
from explorank.service.stores.coalescing import CommandCoalescer


@pytest.mark.parametrize("is_serial", [False, True])
def test_each_thread_gets_the_replies_to_its_own_commands(is_serial):
    sent_commands = []

    def negate_commands(commands):
        sent_commands.extend(commands)
        return [-command for command in commands]

    coalescer = CommandCoalescer(negate_commands, is_serial=is_serial)
    submissions = [range(5 * index, 5 * index + index % 5) for index in range(1000)]
    with ThreadPoolExecutor(16) as executor:
        replies = list(executor.map(coalescer.submit_commands, submissions))
    assert replies == [[-command for command in commands] for commands in submissions]
    assert sorted(sent_commands) == [command for commands in submissions for command in commands]


def test_a_group_that_waited_for_a_failed_one_fails_unsent_and_a_later_one_is_sent():
    is_sending, is_queued = threading.Event(), threading.Event()
    groups = []

    def send_commands(commands):
        groups.append(commands)
        if len(groups) == 1:
            is_sending.set()
            assert is_queued.wait(60)
            raise UnavailableError("timeout")
        return commands

    class ObservedCommands(list):
        def __iter__(self):
            is_queued.set()
            return super().__iter__()

    coalescer = CommandCoalescer(send_commands, is_serial=True)
    with ThreadPoolExecutor(2) as executor:
        first = executor.submit(coalescer.submit_commands, ["first"])
        assert is_sending.wait(60)
        queued = executor.submit(coalescer.submit_commands, ObservedCommands(["queued"]))
        assert [str(future.exception()) for future in (first, queued)] == ["timeout", "timeout"]
    assert coalescer.submit_commands(["later"]) == ["later"]
    assert groups == [["first"], ["later"]]
