"""Users' reward functions: named parts, threads, and faults that cost one episode."""

import asyncio
import random
import signal
import sqlite3
import sys
import threading
import time

import pytest

from agentrl import Episode, StopReason, Task
from agentrl.config.settings import RewardSettings
from agentrl.errors import Failure, InputError
from agentrl.rollout.rewards.scorer import Scorer, check_weights, unused_weight

EPISODES = [Episode(Task(str(number), ()), (), (), StopReason.DONE) for number in range(4)]


def score(*rewards, timeout=300, **weights):
    return asyncio.run(Scorer(rewards, RewardSettings(weights=weights, clip=100), timeout=timeout)(EPISODES))


def hang():
    while True:
        time.sleep(0.01)


FAULTS = [
    (lambda: 1 / 0, "ZeroDivisionError"),
    (lambda: sys.exit(0), "sys.exit(0)"),
    (hang, "did not return"),
    (lambda: float("nan"), "finite"),
]


@pytest.mark.parametrize(("fault", "reason"), FAULTS)
def test_a_fault_on_one_episode_drops_only_that_one(fault, reason):
    def one(episode):
        return fault() if episode.task.id == "2" else 1.0

    def batch_size(episodes):
        return [one(episode) * len(episodes) for episode in episodes]

    for reward, expected in [(one, 1), (batch_size, 3)]:  # the sound episodes are still compared with each other
        outcomes = score(reward, timeout=0.5 if fault is hang else 300)
        failure = outcomes.pop(2)
        assert isinstance(failure, Failure)
        assert failure.task_id == "2"
        assert reason in failure.reason
        assert [episode.reward for episode in outcomes] == [expected] * 3


def test_parts_are_named_and_weighed():
    def quality(episode):
        return {"right": 1, "short": 0.5, "absent": None}

    def batch(episodes):
        return [{"polite": 1}] * len(episodes)

    episode = score(quality, batch, quality=2, short=3)[0]
    assert episode.rewards == {"right": 2, "short": 3, "polite": 1}
    assert episode.reward == 6


def test_an_unknown_weight_is_refused_at_once_unless_it_may_name_a_part():
    def plain(episode) -> float | None:
        return 1.0

    def parts(episode):
        return {"short": 1}

    with pytest.raises(InputError, match="there is no term short"):
        check_weights([Scorer([plain], RewardSettings(weights={"short": 2}))])

    for name, is_known in [("short", True), ("shrot", False)]:
        scorer = Scorer([parts], RewardSettings(weights={name: 2}))
        check_weights([scorer])
        asyncio.run(scorer(EPISODES))
        assert (unused_weight([scorer]) is None) == is_known


def test_slow_sync_calls_overlap():
    everyone = threading.Barrier(len(EPISODES), timeout=120)

    def meet(episode):
        return everyone.wait()

    assert sorted(episode.reward for episode in score(meet)) == [0, 1, 2, 3]


def test_quick_sync_calls_are_made_in_order(monkeypatch):
    monkeypatch.setattr("agentrl.rollout.rewards.functions.QUICK_SECONDS", 300)
    generator = random.Random(0)
    rewards = [episode.reward for episode in score(lambda episode: generator.random())]

    generator.seed(0)
    assert rewards == [generator.random() for _ in EPISODES]


def test_an_async_function_runs_on_the_loops_thread():
    connection = sqlite3.connect(":memory:")

    async def queries(episode):
        return connection.execute("SELECT 1").fetchone()[0]

    async def sets_an_alarm(episodes):
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        return [1] * len(episodes)

    assert [episode.reward for episode in score(queries, sets_an_alarm)] == [2] * 4
