"""`agentrl export`: a run's episodes as SFT and DPO data, and its policy as a plain model."""

import asyncio
import json

import pytest
import transformers

from agentrl.config.parsing import parse_config
from agentrl.data.tasks import read_tasks
from agentrl.runs.episodes import encode, read_stored
from agentrl.runs.records import episode_file
from agentrl.system.files.atomic import write_lines
from tests.helpers.episodes import ask, call, make_runner, play
from tests.helpers.models import plain_logprobs
from tests.helpers.recipes import pair_texts, trained_text
from tests.helpers.runs import toy_flags

TASK = ask(answers=("42",))
RIGHT = [call("calculate_math", expression="6 * 7"), "It is 42."]
WRONG = [call("calculate_math", expression="6 * 8"), "It is 48."]
BROKEN = ['<tool_call>\n{"name": oops}\n</tool_call>', "I give up."]


@pytest.fixture
def rollouts(builtin_tools):
    return make_runner(builtin_tools)


@pytest.fixture
def groups(rollouts):
    played = []
    for scripts in ([WRONG, RIGHT, BROKEN], [WRONG, WRONG], [RIGHT, WRONG]):
        played.append([play(rollouts, replies, TASK) for replies in scripts])
    return played


@pytest.fixture
def run(tmp_path, rollouts, groups):
    """A run folder with the groups as its training episodes, and one evaluation episode."""
    folder = tmp_path / "run"
    write_lines(folder / "run.json", [{"version": 2, "finished": None}])
    write_lines(episode_file(folder, "train", 1), encode(groups, None, "train-1"))
    held_out = play(rollouts, ["42"], TASK)
    write_lines(episode_file(folder, "eval", 1), encode([[held_out]], None, "eval-1"))
    return folder


def test_exported_rows_give_back_the_sampled_tokens(cli, rollouts, groups, run, tmp_path):
    wrong, right, broken = groups[0]
    status, _, err = cli("export", run, "--sft", tmp_path / "sft.jsonl", "--dpo", tmp_path / "dpo.jsonl")
    assert status == 0, err

    [best] = read_tasks(tmp_path / "sft.jsonl")
    demonstration = asyncio.run(rollouts.demonstrate(best))
    assert demonstration.ids == right.ids
    assert demonstration.mask == right.mask

    first, second = [pair_texts(rollouts, pair) for pair in read_tasks(tmp_path / "dpo.jsonl")]
    assert [task.answers for task in (best, *read_tasks(tmp_path / "dpo.jsonl"))] == [TASK.answers] * 3
    assert first.chosen == trained_text(rollouts, right)
    assert first.rejected == trained_text(rollouts, broken)
    assert second.chosen == trained_text(rollouts, right)
    assert second.rejected == trained_text(rollouts, wrong)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "say what to write"),
        ("--sft run/run.json", "already exists"),
        ("--model run", "already exists"),
        ("--model m", "no checkpoint"),
        ("--dpo p --step 7", "no training episodes of step 7"),
        ("--dpo p --min-gap 9", "no pairs"),
        ("--sft p --min-reward 9", "no conversations"),
    ],
)
def test_export_refuses_and_leaves_nothing(cli, run, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    status, _, err = cli("export", "run", *flags.split())
    assert status == 2, err
    assert message in err
    assert list(tmp_path.iterdir()) == [run]


OWN_ENV = """
from agentrl import Environment, Observation, Step

def same(episode):
    return episode.turns[0].output_ids[0] % 5 + episode.task.extra["label"]

class Own(Environment):
    rewards = (same,)

    def reset(self, task):
        return Observation([{"role": "user", "content": task.extra["goal"] + task.answers[0] + task.extra["reward"]}])

    def step(self, reply):
        return Step(done=True)
"""


def test_an_export_trains_in_the_environment_that_it_came_from(cli, terse, tmp_path, monkeypatch):
    """The task's own "label" and "reward" must not be taken for those of the exported row."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(OWN_ENV)
    rows = [{"question": "Q", "answer": "7", "goal": goal, "label": 0, "reward": "!"} for goal in "ab"]
    write_lines(tmp_path / "tasks.jsonl", rows)
    flags = ["train", "--env=own.py", "--model", terse, "--steps=1", "--batch=2", "--group=4", "--eval.every=0"]
    assert cli(*flags, "--data=tasks.jsonl", "--out=first")[0] == 0
    assert cli("export", "first", "--sft=sft.jsonl", "--min-reward=0")[0] == 0

    warm_start = ["--warm_start.data=sft.jsonl", "--warm_start.steps=1"]
    status, _, err = cli(*flags, "--data=tasks.jsonl", *warm_start, "--out=second")
    assert status == 0, err
    assert "Skipping the warm start" not in err
    status, _, err = cli(*flags, "--config=sft", "--data=sft.jsonl", "--out=third")
    assert status == 0, err


def export_plain_model(cli, run, target, *flags):
    status, _, err = cli("export", run, "--model", target, *flags)
    assert status == 0, err
    assert not list(target.glob("adapter*"))
    assert json.loads((target / "config.json").read_text())["model_type"]
    assert transformers.AutoTokenizer.from_pretrained(target).chat_template
    return transformers.AutoModelForCausalLM.from_pretrained(target)


def assert_sampled_by(model, episodes_path, temperature):
    episode = next(read_stored(episodes_path)).episode
    logprobs = plain_logprobs(model, episode.ids, episode.positions, temperature)
    assert logprobs.tolist() == pytest.approx(episode.logprobs, abs=1e-4)


def test_the_exported_model_is_plain_and_is_the_policy(cli, tiny, tmp_path):
    run = tmp_path / "run"
    status, _, err = cli(*toy_flags(tmp_path, tiny()), "--checkpoint.every=1")
    assert status == 0, err

    final_model = export_plain_model(cli, run, tmp_path / "final")
    assert_sampled_by(final_model, episode_file(run, "eval", 3), temperature=1.0)

    # The weights after step 2 are those that sampled step 3.
    earlier_model = export_plain_model(cli, run, tmp_path / "earlier", "--step=2")
    assert_sampled_by(earlier_model, episode_file(run, "train", 3), parse_config([]).rollout.temperature)
