"""Calls of a user's code that hang, exit or block."""

import asyncio
import contextvars
import inspect
import subprocess
import sys
import threading
import time

import pytest

from agentrl.errors import Interrupted
from agentrl.system.timeouts.faults import CallExited, CallFault, CallTimeout
from agentrl.system.timeouts.supervisor import Supervisor


async def call_once(function, timeout=300):
    supervisor = Supervisor(timeout)
    try:
        return await supervisor.call("step()", function)
    finally:
        supervisor.stop()


async def waits():
    await asyncio.Event().wait()  # here


async def blocks():
    time.sleep(999)  # here


async def spins_and_catches():
    while True:
        try:  # noqa: SIM105
            time.sleep(999)  # here
        except Exception:
            pass


async def ignores_cancellation():
    while True:
        try:  # noqa: SIM105
            await asyncio.sleep(999)  # here
        except asyncio.CancelledError:
            pass


def polls():
    while True:
        time.sleep(0.01)  # here


LOCK = threading.Lock()


def waits_in_c():
    with LOCK:  # here
        pass


def marked_line(function):
    lines, first = inspect.getsourcelines(function)
    return first + next(index for index, line in enumerate(lines) if "# here" in line)


@pytest.mark.parametrize("hang", [waits, blocks, spins_and_catches, ignores_cancellation, polls, waits_in_c])
def test_a_hang_times_out_says_where_it_stood_and_leaves_room_for_the_next_call(hang):
    async def main():
        supervisor = Supervisor(0.5)
        with pytest.raises(
            CallTimeout, match=rf"step\(\) did not return within 0.5 .*{__file__}:{marked_line(hang)}\."
        ):
            await supervisor.call("step()", hang)
        supervisor._timeout = 300
        assert await supervisor.call("close()", lambda: "closed") == "closed"
        supervisor.stop()

    with LOCK:
        asyncio.run(main())


async def spins():
    while True:
        time.sleep(0.01)  # here


@pytest.mark.parametrize("hang", [waits, spins, ignores_cancellation, polls])
def test_a_hang_times_out_when_the_loop_is_not_on_the_main_thread(hang):
    async def main():
        with pytest.raises(CallTimeout, match=rf"{__file__}:{marked_line(hang)}\."):
            await call_once(hang, timeout=0.5)
        await asyncio.sleep(0.3)  # in which no late interruption may strike the loop
        return await call_once(lambda: "next")

    outcome = []
    thread = threading.Thread(target=lambda: outcome.append(asyncio.run(main())), daemon=True)
    thread.start()
    thread.join(300)
    assert outcome == ["next"]


def exits():
    sys.exit(0)


async def exits_on_the_loop():
    sys.exit(0)


async def exits_in_a_task_of_its_own():
    await asyncio.gather(exits_on_the_loop())


@pytest.mark.parametrize("function", [exits, exits_on_the_loop, exits_in_a_task_of_its_own])
def test_an_exit_is_a_failure_of_the_call(function):
    with pytest.raises(CallExited, match=rf"step\(\) called sys.exit\(0\) at {__file__}"):
        asyncio.run(call_once(function))


def test_a_signal_still_ends_the_program():
    async def interrupted():
        raise Interrupted(130)

    with pytest.raises(SystemExit, match="130"):
        asyncio.run(call_once(interrupted))


def test_a_cancellation_of_its_own_is_a_failure_of_the_call():
    async def cancelled():
        raise asyncio.CancelledError

    with pytest.raises(CallFault, match="CancelledError"):
        asyncio.run(call_once(cancelled))


def test_stop_iteration_in_a_thread_is_an_error_and_no_hang():
    with pytest.raises(RuntimeError, match="StopIteration"):
        asyncio.run(call_once(lambda: next(iter(()))))


def test_its_own_time_limits_work():
    async def patient():
        try:
            async with asyncio.timeout(0.01):
                await asyncio.sleep(999)
        except TimeoutError:
            return "gave up"

    assert asyncio.run(call_once(patient)) == "gave up"


def test_a_blocked_loop_is_named_and_uses_up_no_other_calls_time(caplog):
    async def hog():
        await asyncio.sleep(0)
        for count in range(30_000):
            time.sleep(0.01)  # here
            if count > 120 and caplog.text:
                return

    async def innocent():
        for _ in range(3):
            await asyncio.sleep(0.01)
        return "done"

    async def main():
        return await asyncio.gather(call_once(innocent, timeout=0.5), call_once(hog))

    assert asyncio.run(main()) == ["done", None]
    assert caplog.text.count(f"step() blocks the event loop at {__file__}:{marked_line(hog)},") == 1


def test_calls_share_a_task_its_context_and_a_thread_even_after_a_hang():
    variable = contextvars.ContextVar("variable")

    async def first():
        variable.set("kept")
        return asyncio.current_task()

    async def second():
        return asyncio.current_task(), variable.get()

    async def main():
        supervisor = Supervisor(300)
        task = await supervisor.call("first", first)
        thread = await supervisor.call("thread", threading.current_thread)
        supervisor._timeout = 0.5
        for hang in (polls, waits):
            with pytest.raises(CallTimeout):
                await supervisor.call("hang", hang)

        supervisor._timeout = 300
        assert await supervisor.call("second", second) == (task, "kept")
        assert await supervisor.call("thread", threading.current_thread) is thread is not threading.main_thread()
        supervisor.stop()
        await task
        return thread

    thread = asyncio.run(main())
    thread.join(300)
    assert not thread.is_alive()


# It stands still for longer than the limit, which neither the call on the loop nor the worker's line has used up.
SUSPENDED = """
import asyncio, os, subprocess, time
from agentrl.system.processes import read_line
from agentrl.system.timeouts.supervisor import Supervisor

async def on_the_loop():
    script = f"sleep 0.1; kill -STOP {os.getpid()}; sleep 3; kill -CONT {os.getpid()}; sleep 0.2; echo back"
    with subprocess.Popen(script, shell=True, stdout=subprocess.PIPE) as child:
        return read_line(child.stdout, 2.5)

async def main():
    supervisor = Supervisor(2.5)
    try:
        print(await supervisor.call("step()", on_the_loop))
    finally:
        supervisor.stop()

asyncio.run(main())
"""


def test_the_time_for_which_a_run_is_suspended_is_not_held_against_a_call():
    assert subprocess.check_output([sys.executable, "-c", SUSPENDED], text=True) == "b'back\\n'\n"
