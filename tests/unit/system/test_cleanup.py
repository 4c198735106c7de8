"""What a run leaves in the user's process."""

import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from agentrl.system.cleanup import cleaning_up
from agentrl.system.timeouts.supervisor import Supervisor
from agentrl.tools import patterns


def traces():
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    return set(threading.enumerate()), set(psutil.Process().children()), handlers


async def use_all_that_is_shared(text):
    async def on_the_loop():
        return patterns.matches("^a", text)

    supervisor = Supervisor(60)
    assert await supervisor.call("step()", on_the_loop)
    assert await supervisor.call("close()", lambda: "closed") == "closed"
    supervisor.stop()


def assert_nothing_is_left(before):
    """A thread or a process of an earlier test may have ended meanwhile."""
    threads, children, handlers = traces()
    assert (threads - before[0], children - before[1], handlers) == (set(), set(), before[2])


@pytest.fixture
def before():
    with cleaning_up():  # of what earlier tests have started
        pass
    return traces()


@pytest.mark.parametrize("on_main_thread", [True, False])
def test_two_runs_in_turn_leave_no_thread_process_handler_or_task_factory(before, on_main_thread):
    async def run(text):
        with cleaning_up():
            await use_all_that_is_shared(text)
            assert len(traces()[1] - before[1]) == 1
        assert asyncio.get_running_loop().get_task_factory() is None

    for text in (f"a{on_main_thread}", f"again{on_main_thread}"):
        if on_main_thread:
            asyncio.run(run(text))
        else:
            with ThreadPoolExecutor(1) as thread:
                thread.submit(asyncio.run, run(text)).result()
        assert_nothing_is_left(before)


def test_a_run_that_ends_takes_nothing_from_one_on_another_thread(before):
    has_begun, may_end = threading.Event(), threading.Event()

    def longer_run():
        with cleaning_up():
            has_begun.set()
            may_end.wait(300)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(longer_run)
        has_begun.wait(300)
        with cleaning_up(), cleaning_up():
            asyncio.run(use_all_that_is_shared("an overlap"))
        children = traces()[1]
        may_end.set()

    assert len(children - before[1]) == 1
    assert_nothing_is_left(before)
