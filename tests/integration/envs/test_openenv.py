"""Real OpenEnv servers, on loopback."""

import contextlib
import json
import os
import random
import socket
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from agentrl import Call, Reply
from agentrl.errors import Failure
from tests.helpers.episodes import ask
from tests.helpers.files import ROOT
from tests.helpers.launching import free_port
from tests.helpers.other_envs import play_one, play_together, tasks_of, train_one_step
from tests.helpers.processes import require, wait_until
from tests.helpers.recipes import refusal_before_loading

PYTHON = ROOT / ".venv-openenv/bin/python"
NO_TELEMETRY = {"GRADIO_ANALYTICS_ENABLED": "False", "HF_HUB_OFFLINE": "1", "FASTMCP_CHECK_FOR_UPDATES": "off"}
COUNT_TO_FIVE = ask(extra={"reset": {"target": 5}})


@contextlib.contextmanager
def serving(script):
    require(PYTHON.exists(), "needs the openenv package: run make others")
    port = free_port()

    def is_listening():
        assert server.poll() is None
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([PYTHON, script, "--port", str(port)], env=os.environ | NO_TELEMETRY) as server:
        try:
            wait_until(is_listening, seconds=900)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.fixture(scope="module")
def example():
    with serving(ROOT / "examples/openenv/server.py") as url:
        yield url


@pytest.fixture(scope="module")
def counter():
    with serving(Path(__file__).with_name("counter_server.py")) as url:
        yield url


def act(*amounts):
    return Reply(calls=tuple(Call("act", {"amount": amount}) for amount in amounts))


def test_replies_are_actions_and_each_episode_has_its_own_session(example):
    task = tasks_of("openenv", "heldout", url=example)[0]
    rng = random.Random(task.extra["reset"]["seed"])
    answers = [str(sum(rng.sample(range(1, 10), 2))) for _ in range(3)]
    scripts = [(task, answers), (task, [answers[0], "1", "1"])]
    right, partly = play_together("openenv", scripts, url=example, success_reward=1.0)

    assert (right.success, right.reward) == (True, pytest.approx(1))
    assert (partly.success, partly.reward) == (False, pytest.approx(1 / 3))
    assert right.messages[2]["content"].startswith("Right. ")
    assert play_one("openenv", task, answers, url=example).success is None


def test_other_actions_are_tool_calls_and_an_invalid_one_is_told(counter):
    episode = play_one("openenv", COUNT_TO_FIVE, [act("two"), act(2, 3, 1)], url=counter, success_reward=1.0)

    assert list(episode.tools[0]["function"]["parameters"]["properties"]) == ["amount"]
    invalid, *results = (json.loads(message["content"]) for message in episode.messages if message["role"] == "tool")
    assert invalid["error"].startswith("amount: ")
    assert results == [{"count": 2, "target": 5}, {"count": 5, "target": 5}, {"error": "the episode is over"}]
    assert (episode.success, episode.reward) == (True, 1)


def test_a_reply_without_an_action_neither_ends_the_episode_nor_succeeds(counter):
    late = play_one("openenv", COUNT_TO_FIVE, ["No.", act(5)], url=counter, success_reward=1.0)
    assert late.messages[2] == {"role": "user", "content": "Call act to take an action."}
    assert (late.success, late.reward) == (True, 1)

    never = play_one("openenv", COUNT_TO_FIVE, ["No."] * 100, url=counter, success_reward=0.0)
    lost = play_one("openenv", COUNT_TO_FIVE, [act(6)], url=counter)
    assert never.success is False
    assert never.reward < lost.reward


def test_a_row_without_a_seed_gives_all_its_rollouts_one_puzzle(example):
    def questions(task):
        episodes = play_together("openenv", [(task, ["0"] * 3)] * 4, url=example)
        return {tuple(message["content"] for message in episode.messages) for episode in episodes}

    first, second = (questions(replace(ask(extra={"reset": {"level": 3}}), id=name)) for name in "ab")
    assert len(first) == len(second) == 1
    assert first != second


def test_a_failure_of_the_server_is_not_scored(counter):
    failure = play_one("openenv", COUNT_TO_FIVE, [act(-1)], url=counter)
    assert "the OpenEnv server failed in step: the counter broke" in failure.reason


def test_a_full_server_names_the_setting_and_closed_sessions_make_room(counter):
    script = (COUNT_TO_FIVE, [act(0)] * 20)
    failures = [outcome for outcome in play_together("openenv", [script] * 4, url=counter) if type(outcome) is Failure]
    assert failures
    assert all("Set --rollout.concurrency to at most 2" in failure.reason for failure in failures)

    for _ in range(5):
        episodes = play_together("openenv", [(COUNT_TO_FIVE, [act(5)])] * 2, url=counter)
        assert [episode.reward for episode in episodes] == [1, 1]


def test_a_missing_server_is_refused(cli, monkeypatch, tiny, tmp_path):
    flags = "--env openenv --env_args.url http://127.0.0.1:0"
    assert "no OpenEnv server answers at" in refusal_before_loading(cli, monkeypatch, tiny(), tmp_path, flags)


def test_the_recipe_trains(cli, terse, example, tmp_path):
    flags = [f"--env_args.url={example}", "--env_args.train_tasks=8"]
    line, episodes = train_one_step(cli, tmp_path, terse, "openenv", *flags)
    assert "reward/server" in line
    assert any(len(episode.turns) == 3 for episode in episodes)
