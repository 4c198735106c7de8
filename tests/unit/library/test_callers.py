"""Wherever a call comes from, and however it ends, the process is afterwards as it was."""

import asyncio
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import agentrl
from tests.helpers.files import ROOT
from tests.helpers.library import ROWS, Toy, toy_keywords, trained_steps
from tests.helpers.runs import TOY_ENV, record


@pytest.fixture(scope="module")
def plain_run(tiny, tmp_path_factory):
    return record(agentrl.train(**toy_keywords(tiny(), tmp_path_factory.mktemp("plain") / "run")).folder)


def test_in_a_running_loop_in_a_thread_and_two_at_once(tiny, tmp_path, plain_run):
    def keywords(name):
        return toy_keywords(tiny(), tmp_path / name)

    async def main():
        both = await asyncio.gather(agentrl.train_async(**keywords("a")), agentrl.train_async(**keywords("b")))
        return [*both, agentrl.train(**keywords("blocking"))]

    with ThreadPoolExecutor() as threads:
        runs = [*asyncio.run(main()), threads.submit(agentrl.train, **keywords("thread")).result()]
    assert [record(run.folder) for run in runs] == [plain_run] * 4


def test_async_functions_run_in_the_callers_loop(tiny):
    async def main():
        loop, queue = asyncio.get_running_loop(), asyncio.Queue()

        async def answer():
            while True:
                (await queue.get()).set_result(0.25)

        async def asks_the_caller(episode):
            assert asyncio.get_running_loop() is loop
            queue.put_nowait(score := loop.create_future())
            return await score

        answering = asyncio.create_task(answer())
        reward = {"functions": [asks_the_caller], "terms": []}
        scores = await agentrl.evaluate_async(
            model=tiny(), env=Toy, data=ROWS, reward=reward, rollout={"max_new_tokens": 2}
        )
        answering.cancel()
        return scores

    assert asyncio.run(main())["reward"] == 0.25


def test_a_cancelled_run_is_saved_and_resumes_to_the_same_end(tiny, tmp_path, plain_run):
    has_stopped = threading.Event()

    class Stalling(Toy):
        async def reset(self, task):
            if (tmp_path / "run/episodes/train-000002.jsonl").exists():
                has_stopped.set()
                await asyncio.sleep(600)
            return await super().reset(task)

    async def main():
        training = asyncio.create_task(agentrl.train_async(**toy_keywords(tiny(), tmp_path / "run", env=Stalling)))
        assert await asyncio.to_thread(has_stopped.wait, 600)
        training.cancel()
        with pytest.raises(asyncio.CancelledError):
            await training

    asyncio.run(main())
    assert max(path.name for path in (tmp_path / "run/checkpoints").iterdir()) == "000002"
    assert record(agentrl.train(resume=True, out=tmp_path / "run", env=Toy).folder) == plain_run


def test_a_run_within_a_run_is_refused_and_does_not_hang(tiny, tmp_path):
    def nested(episode):
        return agentrl.evaluate(model=tiny(), env=Toy, data=ROWS)["reward"]

    with pytest.raises(agentrl.RunError, match="can't start a run or an evaluation within its own"):
        agentrl.train(**toy_keywords(tiny(), tmp_path / "run", reward={"functions": [nested]}))


def test_a_file_that_was_edited_between_two_calls_is_loaded_anew(tiny, tmp_path):
    (tmp_path / "edited.py").write_text("import edited_value\n" + TOY_ENV.replace("/ 6", "* 0 + edited_value.VALUE"))
    rewards = []
    for value in (1, 20):
        (tmp_path / "edited_value.py").write_text(f"VALUE = {value}")
        limits = {"max_new_tokens": 2}
        rewards.append(agentrl.evaluate(model=tiny(), env=tmp_path / "edited.py", data=ROWS, rollout=limits)["reward"])
    assert rewards == [1, 20]


def test_a_dry_run_prints_its_estimate_and_writes_nothing(tiny, tmp_path, capsys):
    assert agentrl.train(**toy_keywords(tiny(), tmp_path / "run"), dry_run=True) is None
    assert "Estimated time" in capsys.readouterr().out
    assert not (tmp_path / "run").exists()


# In a process of its own, where nothing of an earlier test can hide what is left.
SCRIPT = """
import gc, json, logging, os, pathlib, random, signal, sys, threading
import numpy, psutil, torch, transformers, peft
import agentrl
import agentrl.library
from agentrl.model.distributed import interrupts as stops
from tests.helpers.library import toy_keywords
from tests.helpers.processes import wait_until

LOGGERS = [logging.getLogger(name) for name in ("", "agentrl", "asyncio")]

def state():
    return {
        "threads": [thread.name for thread in threading.enumerate()],
        "children": [child.cmdline() for child in psutil.Process().children(recursive=True)],
        "signals": [str(signal.getsignal(number)) for number in signal.valid_signals()],
        "variables": dict(os.environ),
        "path": list(sys.path),
        "generators": [hash(random.getstate()), str(numpy.random.get_state()), hash(bytes(torch.get_rng_state()))],
        "logging": [(log.level, log.disabled, len(log.handlers)) for log in LOGGERS],
        "torch": [torch.get_num_threads(), str(torch.get_default_dtype()), torch.is_grad_enabled()],
        "others": [gc.get_freeze_count(), os.getcwd(), str(sys.stdout), str(sys.stderr)],
    }

signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
model, folder = sys.argv[1], pathlib.Path(sys.argv[2])
states, endings = [state()], []

rows = [{"prompt": "Halve x.", "answer": r"\\\\frac{x}{2}"}]
agentrl.train(model=model, data=rows, eval={"data": rows}, steps=1, batch=1, rollout={"max_new_tokens": 4},
              curriculum={"search": 0}, template="chatml", out=folder / "tools")
states.append(state())

for number in (signal.SIGINT, signal.SIGTERM):
    def interrupts(inputs, calls=[]):
        calls.append(1)
        if len(calls) == 2:
            os.kill(os.getpid(), number)
            wait_until(stops.requested)
        return -inputs.advantages * inputs.logprobs
    try:
        agentrl.train(**toy_keywords(model, folder / number.name, loss={"name": interrupts}, steps=50))
    except (KeyboardInterrupt, SystemExit) as error:
        endings.append([isinstance(error, KeyboardInterrupt), getattr(error, "code", None)])
    states.append(state())
print(json.dumps([states, endings]))
"""


def test_nothing_is_left_behind_and_a_signal_saves_the_step_that_it_strikes(terse, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HUB_DISABLE_PROGRESS_BARS")
    done = subprocess.run([sys.executable, "-c", SCRIPT, terse, tmp_path], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (first, *later), endings = json.loads(done.stdout)

    for state in later:
        assert state == first
    assert endings == [[True, None], [False, 143]]
    assert "Traceback" not in done.stderr
    for name in ("SIGINT", "SIGTERM"):
        assert trained_steps(agentrl.Run(tmp_path / name)) == [1, 2]
        assert (tmp_path / name / "checkpoints/000002").is_dir()
