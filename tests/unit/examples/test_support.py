"""The support environment: its tasks, its checker, and what it does not pay for."""

import asyncio
import dataclasses
import re

import pytest

from agentrl.chat.template import Chat
from agentrl.config.parsing import parse_config
from agentrl.config.settings import Source
from agentrl.rollout.runner import RolloutRunner
from agentrl.system.files.modules import load_module
from agentrl.training.setup.env_tasks import demonstrable
from agentrl.training.setup.environments import open_env_specs
from agentrl.training.setup.tasks import load_tasks
from tests.helpers.episodes import call, play
from tests.helpers.files import ROOT, read_lines
from tests.helpers.models import tiny_tokenizer

SPLITS = ("train", "dev", "heldout")


def rows_of(name):
    return read_lines(ROOT / f"datasets/support/{name}.jsonl")


@pytest.fixture(scope="module")
def runner():
    config = parse_config(["--config=support", "--rollout.max_new_tokens=600", "--rollout.max_tokens=4000"])
    with open_env_specs(config) as env_specs:
        yield RolloutRunner(env_specs, Chat(tiny_tokenizer()), config.rollout)


def task_of(kind):
    return next(task for task in load_tasks("support", "heldout", "") if task.extra["kind"] == kind)


def test_the_files_are_what_the_generator_writes():
    generated = load_module(ROOT / "datasets/generate_support.py").generate(0)
    for name in (*SPLITS, "demonstrations"):
        assert rows_of(name) == generated[name]


def test_only_32_training_tasks_come_with_a_solution():
    train = {row["id"]: row for row in rows_of("train")}
    demonstrations = rows_of("demonstrations")
    assert len(train) == 3000
    assert len(demonstrations) == 32
    assert all(row.items() > train[row["id"]].items() for row in demonstrations)
    assert demonstrable(Source("support"), load_tasks("support", "train", "")) == []


def test_the_splits_share_no_entity_and_no_wording():
    pools = load_module(ROOT / "datasets/generate_support.py").WORDINGS
    names = "|".join([*pools["names"], *pools["items"], *pools["cities"]])

    def features(row):
        state = row["state"]
        wording = re.sub(rf"\b(order [A-Z]\d\d|((my|the) )?({names}))\b", "_", row["messages"][0]["content"])
        records = state["orders"].values()
        return {wording, state["customer"], *state["orders"], *state["stock"], *(record["item"] for record in records)}

    train, dev, held_out = [set().union(*map(features, rows_of(split))) for split in SPLITS]
    assert not train & dev
    assert not train & held_out
    assert not dev & held_out


def test_every_demonstration_succeeds_in_two_to_four_calls(runner):
    async def solve(tasks):
        return [await runner.demonstrate(task) for task in tasks]

    episodes = asyncio.run(solve(load_tasks("support", "demonstrations", "")))

    assert all(episode.success for episode in episodes)
    assert {len(episode.calls) for episode in episodes} == {2, 3, 4}


def test_only_the_right_action_on_the_right_order_is_paid(runner):
    task = task_of("unwanted/cancel")
    [order] = task.extra["goal"]
    other = next(number for number in task.extra["state"]["orders"] if number != order)
    right = call("cancel", order=order)

    assert play(runner, [call("get_order", order="none"), call("get_order", order=order), right], task).reward == 1
    for wrong in (call("refund", order=order), call("cancel", order=other), right + call("refund", order=order), "No."):
        assert play(runner, [wrong, right], task).reward == 0


def test_a_new_address_must_be_the_one_that_was_asked_for(runner):
    task = task_of("address/reroute")
    [(order, changes)] = task.extra["goal"].items()
    assert play(runner, [call("reroute", order=order, **changes)], task).success
    assert not play(runner, [call("reroute", order=order, city="Atlantis")], task).success


def test_the_goal_is_hidden_from_the_model(runner):
    task = task_of("damaged/replace")
    [order] = task.extra["goal"]
    replies = [call("get_order", order=order), "Done."]
    other_goal = dataclasses.replace(task, extra={**task.extra, "goal": {order: {"refunded": True}}, "kind": "other"})
    assert play(runner, replies, task).ids == play(runner, replies, other_goal).ids


def test_fixed_policies_score_low():
    successes = load_module(ROOT / "benchmarks/fixed_policies.py").successes()
    assert successes["say nothing"] == successes["call every tool"] == successes["every action at once"] == 0
    assert 0 < successes["always decline"] < 0.25
    assert 0.25 < successes["the first record"] < 0.4
    assert max(successes.values()) < 0.55
