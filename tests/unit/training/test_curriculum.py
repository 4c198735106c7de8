"""Refilling a batch, growing a group, and retiring tasks."""

from collections import Counter, defaultdict

import pytest

from agentrl.config.parsing import parse_config
from agentrl.errors import InputError
from agentrl.runs.episodes import read_episodes
from tests.helpers.files import read_lines
from tests.helpers.runs import TOY_ENV, episodes_by_step, toy_flags

# Task 1 is always solved and task 2 never, so only tasks 3 and 4 have a signal.
ENV = TOY_ENV.replace("[sum(", '[{"1": 2, "2": -2}.get(e.task.id) or sum(')


@pytest.fixture
def train(cli, tiny, tmp_path):
    def run(name, *more):
        flags = [
            *toy_flags(tmp_path, tiny(), 8),
            "--config=cispo",
            "--eval.every=0",
            "--optim.final_lr_ratio=1",
            f"--out={tmp_path / name}",
        ]
        (tmp_path / "toy.py").write_text(ENV)
        status, _, err = cli(*flags, *more)
        tasks = [[e.task.id for e in read_episodes(file)][::4] for file in sorted((tmp_path / name).glob("episodes/*"))]
        return status, err, tasks, read_lines(tmp_path / name / "metrics.jsonl")

    return run


def test_a_refill_replaces_groups_without_a_signal(train):
    assert {task for step in train("plain")[2] for task in step} == set("1234")
    status, _, tasks, lines = train("refilled", "--curriculum.refill=6")
    assert status == 0
    assert {len(step) for step in tasks} == {2}
    assert {task for step in tasks for task in step} == set("34")
    assert sum(line["episodes"] for line in lines) > 8 * 2 * 4 * 1.5


def test_a_solved_task_is_never_drawn_again_also_after_a_resume(train):
    flags = ["--curriculum.retire=0.9", "--curriculum.solved_reward=1.5"]
    status, _, tasks, lines = train("unbroken", *flags)
    assert status == 0
    assert sum(step.count("1") for step in tasks) == 1
    assert lines[-1]["retired"] == 1
    assert sum(step.count("2") for step in tasks) > 3
    train("broken", *flags, "--steps=3")
    assert train("broken", *flags, "--resume")[2] == tasks


def test_a_run_that_has_solved_everything_stops_with_a_checkpoint(train):
    status, err, _, lines = train("run", "--curriculum.retire=1", "--curriculum.solved_reward=-9")
    assert status == 1
    assert "every task is solved" in err
    assert "checkpoints/000002" in err
    assert len(lines) == 2


def test_a_group_grows_until_it_has_a_success(train, tmp_path):
    flags = ["--curriculum.solved_reward=1.5", "--steps=2", "--optim.lr=0"]
    _, _, _, plain_lines = train("plain", *flags)
    status, _, _, lines = train("grown", *flags, "--curriculum.max_group=20")
    assert status == 0

    groups = defaultdict(list)
    for file in (tmp_path / "grown").glob("episodes/*"):
        for episode in read_episodes(file):
            groups[episode.task.id].append(episode.ids)
    assert {task: len(set(group)) for task, group in groups.items()} == {"1": 4, "2": 20, "3": 20, "4": 20}
    assert sum(line["episodes"] for line in lines) == 64
    assert sum(line["unsolved_groups"] for line in lines) == 3 / 2
    assert [line["reward"] for line in lines] == [line["reward"] for line in plain_lines]


def test_a_run_warns_when_most_groups_grow_in_vain(train):
    flags = ["--curriculum.max_group=5", "--steps=3"]
    assert "has succeeded or outscored" in train("hard", *flags, "--curriculum.solved_reward=9")[1]
    assert "succe" not in train("easy", *flags, "--curriculum.solved_reward=-9")[1]


def test_without_a_criterion_a_group_grows_if_it_is_below_the_batchs_best_and_none_stands_out(train, tmp_path):
    assert train("run", "--curriculum.max_group=20", "--steps=1", "--batch=4")[0] == 0
    sizes = Counter(episode.task.id for episode in episodes_by_step(tmp_path / "run")[0])
    assert (sizes["1"], sizes["2"]) == (4, 20)


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--group=32"], "at least group"), (["--judge.model=m", "--judge.rubric=r", "--judge.mode=rank"], "in parts")],
)
def test_a_max_group_that_cant_work_is_refused(flags, message):
    with pytest.raises(InputError, match=message):
        parse_config(["--curriculum.max_group=16", *flags])
