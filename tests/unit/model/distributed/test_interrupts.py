import subprocess
import sys

import pytest

# The signal comes as the loop is about to run its Nth callback, and a second follows as `timeout` would send it.
SCRIPT = """
import asyncio, itertools, os, signal, sys
from agentrl.model.distributed import interrupts

interrupts.ECHO_SECONDS = 600
interrupts.install()
run, count = asyncio.Handle._run, itertools.count()

def hooked(handle):
    if next(count) == int(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGTERM)
    run(handle)

async def episode():
    while True:
        await asyncio.sleep(0.001)

async def main():
    try:
        await asyncio.gather(episode(), episode())
    finally:
        os.kill(os.getpid(), signal.SIGTERM)
        print("saved")

asyncio.Handle._run = hooked
asyncio.run(main())
"""


@pytest.mark.parametrize("callback", range(3, 9))
def test_a_signal_inside_the_event_loop_neither_hangs_nor_cuts_the_save_short(callback):
    done = subprocess.run([sys.executable, "-c", SCRIPT, str(callback)], capture_output=True, text=True, timeout=120)
    assert done.returncode == 143
    assert done.stdout == "saved\n"
    assert done.stderr == ""
