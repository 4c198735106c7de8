"""The two tasks on which the defaults were chosen: their checkers pay for the task, and for nothing easier."""

import dataclasses
from statistics import fmean

import pytest

from agentrl.config.config import Config
from agentrl.training.setup.environments import open_env_specs
from agentrl.training.setup.tasks import load_split
from tests.helpers.episodes import call, make_runner, play


def mean_success(env, policy):
    config = Config(env=env)
    tasks = load_split(config, config.sources()[""], "dev", "data")
    with open_env_specs(config) as env_specs:
        runner = dataclasses.replace(make_runner(turns=10, max_tokens=4096), env_specs=env_specs)
        return fmean(play(runner, [*policy(task.extra), "Done."], task).success for task in tasks[:12])


def act(row, *actions):
    look_up = call("list_orders", customer=row["state"]["customer"])
    return [look_up, "".join(call(action, **row["goal"][1]) for action in actions)]


@pytest.mark.parametrize(
    ("policy", "success"),
    [
        (lambda row: act(row, row["goal"][0]), 1),
        (lambda row: act(row, "refund_order"), 0.5),
        (lambda row: act(row, "refund_order", "cancel_order"), 0),
        (lambda row: [call(row["goal"][0], order_id="A1")], 0),
        (lambda row: [], 0),
    ],
)
def test_orders(policy, success):
    assert mean_success("orders", policy) == success


def book(row, *days):
    return ["".join(call("book_room", room=row["state"]["room"], day=day) for day in days)]


@pytest.mark.parametrize(
    ("policy", "success"),
    [
        (lambda row: [call("find_team", person=row["state"]["person"]), *book(row, row["day"])], 1),
        (lambda row: book(row, "Sunday", row["day"]), 0),
        (lambda row: [call("book_room", room="booked", day=row["day"])], 0),
        (lambda row: [], 0),
    ],
)
def test_rooms(policy, success):
    assert mean_success("rooms", policy) == success


@pytest.mark.parametrize("env", ["orders", "rooms"])
def test_no_split_shares_a_request_with_another(env):
    config = Config(env=env)
    splits = [load_split(config, config.sources()[""], name, "data") for name in ("train", "dev", "heldout")]
    requests = [{task.messages[-1]["content"] for task in tasks} for tasks in splits]
    assert len(set.union(*requests)) == sum(map(len, requests))
