"""Steps that go on without their slowest groups (`rollout.partial`)."""

import itertools
from collections import Counter

import pytest

from agentrl.config.parsing import parse_config
from agentrl.errors import InputError
from tests.helpers.files import read_lines, write_rows
from tests.helpers.runs import TOY_ENV, episodes_by_step, stop_after, toy_flags

STEPS = 5
PARTIAL = ("--rollout.partial=0.34", "--rollout.staleness=2")

# The slow task starts only once `until` steps are recorded, so no clock decides the order of events.
ENV = (
    TOY_ENV
    + """
import asyncio, pathlib

class Straggling(Toy):
    now_open = 0

    def __init__(self, tools=(), *, run: pathlib.Path, slow: str = "", until: int = 0, max_open: int = 99):
        super().__init__(tools)
        self.run, self.slow, self.until, self.max_open = run, slow, until, max_open

    async def reset(self, task):
        Straggling.now_open += 1
        assert Straggling.now_open <= self.max_open
        if task.id == self.slow and (self.run / "run.json").exists():
            while len(list(self.run.glob("episodes/train-*"))) < self.until:
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.5)
        return await super().reset(task)

    async def close(self):
        Straggling.now_open -= 1
"""
)


def task_counts(run):
    return Counter(episode.task.id for episode in itertools.chain(*episodes_by_step(run)))


@pytest.fixture
def train(cli, tiny, tmp_path):
    flags = [*toy_flags(tmp_path, tiny(), STEPS), "--eval.every=0", "--checkpoint.every=1", "--batch=3"]
    flags.append("--config=cispo")  # whose groups have one size
    (tmp_path / "toy.py").write_text(ENV)
    write_rows(tmp_path / "tasks.jsonl", [{"prompt": f"Say {number}", "id": f"t{number}"} for number in range(30)])

    def run(name, *more, status=0):
        out = tmp_path / name
        result = cli(*flags, f"--env={tmp_path}/toy.py:Straggling", f"--out={out}", f"--env_args.run={out}", *more)
        assert result[0] == status, result[2]
        assert "logprob_gap is" not in result[2]
        assert "Dropped" not in result[2]
        return out

    return run


@pytest.fixture
def whole(train):
    """A run that waits for every group."""
    return train("whole")


def slow_flags(whole, step, until):
    """Makes the first task of that step slow."""
    return [f"--env_args.slow={episodes_by_step(whole)[step - 1][0].task.id}", f"--env_args.until={until}"]


def test_a_slow_group_joins_a_later_step_and_no_task_is_lost(train, whole):
    run = train("partial", *PARTIAL, *slow_flags(whole, step=1, until=2))

    slow_task = episodes_by_step(whole)[0][0].task.id
    found = [[episode for episode in batch if episode.task.id == slow_task] for batch in episodes_by_step(run)]
    assert [len(episodes) for episodes in found] == [0, 0, 4, 0, 0]  # step 3 had to wait for it
    assert {episode.turns[0].policy_version for episode in found[2]} == {2}
    assert task_counts(run) == task_counts(whole)

    lines = read_lines(run / "metrics.jsonl")
    assert min(line["carried_groups"] for line in lines[:2]) >= 1
    assert max(line["staleness_max"] for line in lines) <= 2


def test_the_last_step_waits_for_all(train, whole):
    run = train("partial", *PARTIAL, *slow_flags(whole, step=STEPS, until=0))
    assert task_counts(run) == task_counts(whole)


def test_a_resumed_run_plays_the_groups_that_were_left(train, whole, monkeypatch):
    with monkeypatch.context() as patch:
        stop_after(patch, "train", 3)
        train("partial", *PARTIAL, *slow_flags(whole, step=1, until=99), status=9)
    assert task_counts(train("partial", "--resume", "--env_args.until=0")) == task_counts(whole)


def test_the_limit_on_open_environments_holds_over_steps_and_evaluations(train, whole):
    flags = ["--rollout.concurrency=6", "--env_args.max_open=6", "--eval.every=1", "--eval.limit=8"]
    run = train("partial", *PARTIAL, *slow_flags(whole, step=1, until=2), *flags)
    assert task_counts(run) == task_counts(whole)


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--rollout.partial=0.5"], "needs a rollout.staleness"), ([*PARTIAL, "--curriculum.refill=1"], "every group")],
)
def test_settings_that_cant_work_are_refused(flags, message):
    with pytest.raises(InputError, match=message):
        parse_config(flags)
