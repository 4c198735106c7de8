"""Training that samples ahead of its updates (`rollout.staleness`)."""

import pytest

from agentrl.algorithms.trainer import Trainer
from agentrl.engines.remote.identity import ModelIdentity
from agentrl.errors import RunError
from agentrl.training.guard import Guard
from tests.helpers.files import read_lines, write_rows
from tests.helpers.models import make_policy
from tests.helpers.processes import wait_until
from tests.helpers.runs import episodes_by_step, record, resumable_flags, stop_after, toy_flags
from tests.helpers.sglang_stand_in import running_stand_in, skip_backoff

STEPS = 6
EPISODES_PER_STEP = 8

# On every third task all episodes get the same reward, so that the batch is refilled.
EQUAL_REWARDS = """
def equal(episodes):
    return [index * (int(episode.task.id) % 3) / 99 for index, episode in enumerate(episodes)]
"""


def task_ids_by_step(run):
    task_ids = []
    for episodes in episodes_by_step(run):
        task_ids.append([episode.task.id for episode in episodes])
    return task_ids


@pytest.fixture
def flags(tiny, tmp_path):
    """Those of a toy run on 40 tasks, without `--out`."""
    flags = [flag for flag in toy_flags(tmp_path, tiny(), STEPS) if not flag.startswith("--out")]
    write_rows(tmp_path / "tasks.jsonl", [{"prompt": f"Say {number}"} for number in range(40)])
    return [*flags, "--eval.every=0", "--checkpoint.every=1"]


def test_a_batch_keeps_the_version_and_log_probs_that_sampled_it(cli, flags, tmp_path):
    runs = {"default": [], "zero": ["--rollout.staleness=0"], "ahead": ["--rollout.staleness=2"]}
    for name, extra_flags in runs.items():
        status, _, err = cli(*flags, *extra_flags, "--out", tmp_path / name)
        assert status == 0, err
        assert "logprob_gap is" not in err
    assert record(tmp_path / "zero") == record(tmp_path / "default")

    batches = episodes_by_step(tmp_path / "ahead")
    for batch, version in zip(batches, [0, 0, 0, 1, 2, 3], strict=True):
        assert {episode.turns[0].policy_version for episode in batch} == {version}

    lines = read_lines(tmp_path / "ahead/metrics.jsonl")
    assert [line["staleness"] for line in lines] == [0, 1, 2, 2, 2, 2]
    assert lines[0]["logprob_gap"] is not None
    assert all(line["logprob_gap"] is None for line in lines[1:])

    # The third batch came from the initial weights, so it equals that of a run that never changes them.
    status, _, err = cli(*flags, "--optim.lr=0", "--out", tmp_path / "frozen")
    assert status == 0, err
    frozen_batches = episodes_by_step(tmp_path / "frozen")
    for episode, frozen in zip(batches[2], frozen_batches[2], strict=True):
        assert episode.logprobs == pytest.approx(frozen.logprobs, abs=1e-5)


@pytest.mark.parametrize("refill", [False, True], ids=["plain", "refill"])
def test_resuming_loses_no_task_and_repeats_none(cli, flags, tmp_path, monkeypatch, refill):
    if refill:
        rewards = tmp_path / "equal.py"
        rewards.write_text(EQUAL_REWARDS)
        flags += ["--curriculum.refill=1", f"--reward.functions={rewards}:equal", "--reward.weights.low_ids=0"]
    status, _, err = cli(*flags, "--out", tmp_path / "unbroken")
    assert status == 0, err

    with monkeypatch.context() as patch:
        stop_after(patch, "train", 4)
        status, _, err = cli(*flags, "--rollout.staleness=2", "--out", tmp_path / "run")
        assert status == 9, err
    status, _, err = cli("train", "--resume", "--out", tmp_path / "run")
    assert status == 0, err

    assert task_ids_by_step(tmp_path / "run") == task_ids_by_step(tmp_path / "unbroken")


@pytest.mark.parametrize(
    "more_flags",
    [
        "--rollout.staleness=2",
        "--rollout.staleness=1 --curriculum.refill=1 --optim.lr=auto --eval.every=3",
        "--rollout.staleness=3 --loss.name=ppo",
    ],
)
def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(cli, terse, tmp_path, monkeypatch, more_flags):
    flags = [*resumable_flags(tmp_path, terse), "--warm_start.steps=0", *more_flags.split()]
    assert cli(*flags, "--out", tmp_path / "unbroken")[0] == 0

    for step in (4, 6):  # the second kill comes after a checkpoint that the resumed run wrote
        with monkeypatch.context() as patch:
            stop_after(patch, "train", step)
            assert cli(*flags, "--resume", "--out", tmp_path / "run")[0] == 9
    status, _, err = cli("train", "--resume", "--out", tmp_path / "run")

    assert status == 0, err
    assert record(tmp_path / "run") == record(tmp_path / "unbroken")


def test_a_run_that_stops_between_sampling_and_its_update_resumes_exactly(cli, tiny, tmp_path, monkeypatch):
    flags = [*resumable_flags(tmp_path, tiny()), "--warm_start.steps=0", "--eval.every=0", "--rollout.staleness=2"]
    assert cli(*flags, "--out", tmp_path / "unbroken")[0] == 0
    see = Guard.see

    def fail_at_step_4(guard, batch, step):
        if step == 4:
            raise RunError("stopped")
        see(guard, batch, step)

    with monkeypatch.context() as patch:
        patch.setattr(Guard, "see", fail_at_step_4)
        assert cli(*flags, "--out", tmp_path / "run")[0] == 1
    status, _, err = cli("train", "--resume", "--out", tmp_path / "run")

    assert status == 0, err
    assert "Resuming after step 3" in err
    assert record(tmp_path / "run") == record(tmp_path / "unbroken")


def test_after_a_change_of_settings_the_batches_ahead_are_sampled_again(cli, flags, tmp_path, monkeypatch):
    for more_flags in (["--rollout.staleness=2"], ["--rollout.staleness=2", "--rollout.max_new_tokens=2"]):
        with monkeypatch.context() as patch:
            stop_after(patch, "train", 4)
            assert cli(*flags, *more_flags, "--resume", "--out", tmp_path / "run")[0] == 9
    assert cli("train", "--resume", "--out", tmp_path / "run")[0] == 0

    longest = [max(len(episode.positions) for episode in batch) for batch in episodes_by_step(tmp_path / "run")]
    assert longest == [6, 6, 6, 2, 2, 2]


@pytest.fixture
def server(tiny, monkeypatch):
    skip_backoff(monkeypatch)
    monkeypatch.setattr(ModelIdentity, "check", lambda *_: None)  # the stand-in's adapters are not zero
    with running_stand_in(make_policy(tiny()), [[7, 2], [8, 9, 2]] * 200) as stand_in:
        yield stand_in


def test_the_next_batch_is_sampled_while_the_update_runs(cli, flags, server, tmp_path, monkeypatch):
    real_learn = Trainer.learn

    def learn_once_the_next_batch_is_sampled(trainer, batch, step):
        expected = EPISODES_PER_STEP * min(step + 1, STEPS)
        wait_until(lambda: len(server.sampled_prompts()) == expected)
        return real_learn(trainer, batch, step)

    monkeypatch.setattr(Trainer, "learn", learn_once_the_next_batch_is_sampled)
    flags += ["--engine=sglang", f"--sglang.url={server.url}", "--rollout.staleness=1"]

    status, _, err = cli(*flags, "--out", tmp_path / "run")

    assert status == 0, err
    lines = read_lines(tmp_path / "run/metrics.jsonl")
    assert [line["staleness"] for line in lines] == [0, 1, 1, 1, 1, 1]
