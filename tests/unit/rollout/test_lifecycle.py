"""An environment from its constructor to `close`, and the faults in between."""

import asyncio
import itertools
import sqlite3
import sys
import threading

import pytest

from agentrl import Environment, Observation, Step, Task, Tool
from agentrl.config.settings import RewardSettings
from agentrl.errors import InputError, RunError
from agentrl.rollout.tool_errors import tool_error_rate
from tests.helpers.episodes import Script, ask, call, make_runner, play
from tests.helpers.processes import wait_until


def tasks(*names):
    return [Task(name, ask().messages) for name in names]


def sample(runner, names, group_size=1):
    return asyncio.run(runner.sample(Script(runner.chat, itertools.repeat("Hi.")), tasks(*names), group_size, "seed"))


def tracked(events):
    """An environment that fails as its task's id says, such as "step hangs"."""

    class Tracked(Environment):
        is_hanging = False

        async def strike(self, place):
            if self.task.id == f"{place} raises":
                raise KeyError("broken")
            if self.task.id == f"{place} exits":
                sys.exit(0)
            if self.task.id == f"{place} hangs":
                self.is_hanging = True
                await asyncio.Event().wait()

        async def reset(self, task):
            self.task = task
            events.append(("open", self))
            await self.strike("reset")
            return Observation(task.messages)

        async def step(self, reply):
            await asyncio.sleep(0.001)
            await self.strike("step")
            return Step(done=True)

        async def succeeded(self, episode):
            await self.strike("succeeded")
            return True

        async def close(self):
            events.append(("close", self))
            await self.strike("close")

    return Tracked


def limit_for(fault):
    return 0.5 if fault == "hangs" else 300


def assert_closed_once(events):
    opened = [env for event, env in events if event == "open"]
    assert opened
    assert sorted(id(env) for event, env in events if event == "close") == sorted(map(id, opened))


@pytest.mark.parametrize("place", ["reset", "step", "succeeded"])
@pytest.mark.parametrize(
    ("fault", "reason", "tries"),
    [("raises", "KeyError: 'broken'", 2), ("exits", "called sys.exit(0)", 2), ("hangs", "did not return within", 1)],
)
def test_a_fault_drops_one_episode_and_all_are_closed(caplog, place, fault, reason, tries):
    events = []
    groups = sample(make_runner(env=tracked(events), timeout=limit_for(fault)), ["a", f"{place} {fault}", "b"])

    assert [[episode.success for episode in group] for group in groups] == [[True], [], [True]]
    [warning] = [message for message in caplog.messages if message.startswith("Dropped 1 of 3 episodes")]
    assert reason in warning
    assert __file__ in warning
    assert f"(task {place} {fault})" in warning
    assert len(events) == 2 * (2 + tries)
    assert_closed_once(events)


@pytest.mark.parametrize("fault", ["raises", "exits", "hangs"])
def test_a_fault_in_close_is_told_and_keeps_the_episode(caplog, fault):
    events = []
    [[episode]] = sample(make_runner(env=tracked(events), timeout=limit_for(fault)), [f"close {fault}"])

    assert episode.success
    assert "An environment failed to close" in caplog.text
    assert_closed_once(events)


def test_only_the_first_traceback_is_shown(caplog):
    runner = make_runner(env=tracked([]))
    for _ in range(2):
        sample(runner, ["a", "b", "step raises"])

    assert caplog.text.count("Traceback") == 1
    assert 'raise KeyError("broken")' in caplog.text
    assert "supervis" not in caplog.text


def test_a_cancelled_batch_closes_every_environment():
    events = []
    runner = make_runner(env=tracked(events))

    async def main():
        engine = Script(runner.chat, itertools.repeat("Hi."))
        batch = asyncio.create_task(runner.sample(engine, tasks("reset hangs", "step hangs"), 3, "seed"))
        await asyncio.to_thread(wait_until, lambda: sum(env.is_hanging for _, env in events) == 6)
        batch.cancel()
        await batch

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())
    assert len(events) == 12
    assert_closed_once(events)


def test_concurrency_bounds_the_open_environments():
    events = []
    groups = sample(make_runner(env=tracked(events), concurrency=3), "abcd", group_size=4)

    assert [len(group) for group in groups] == [4] * 4
    assert max(itertools.accumulate(1 if event == "open" else -1 for event, _ in events)) == 3


def test_the_trial_before_a_run_refuses_only_a_task_that_always_raises(caplog):
    events = []
    runner = make_runner(env=tracked(events), timeout=limit_for("hangs"))

    asyncio.run(runner.check(tasks("a", "b", "reset hangs", "reset exits")))
    assert "2 of 4 tasks failed to start" in caplog.text
    with pytest.raises(InputError, match="task reset raises can't start: KeyError"):
        asyncio.run(runner.check(tasks("a", "reset raises")))
    with pytest.raises(RunError, match="1 of 1 tasks failed to start"):
        asyncio.run(runner.check(tasks("reset exits")))
    assert_closed_once(events)


class SyncDatabase(Environment):
    def reset(self, task):
        self.connection = sqlite3.connect(":memory:")
        return Observation(task.messages)

    def step(self, reply):
        return Step(done=True)

    def succeeded(self, episode):
        return self.connection.execute("SELECT 1").fetchone() == (1,)

    def close(self):
        self.connection.close()


class AsyncDatabase(SyncDatabase):
    async def reset(self, task):
        return super().reset(task)

    async def step(self, reply):
        return Step(done=True)


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("env", [SyncDatabase, AsyncDatabase])
def test_a_connection_is_used_and_closed_on_the_thread_that_opened_it(caplog, env):
    assert play(make_runner(env=env), ["Hi."]).success is True
    assert warnings_in(caplog) == []


def test_sync_steps_run_side_by_side():
    everyone = threading.Barrier(4, timeout=120)

    class Meeting(SyncDatabase):
        def step(self, reply):
            everyone.wait()
            return Step(done=True)

    assert len(sample(make_runner(env=Meeting), "a", group_size=4)[0]) == 4


@pytest.mark.parametrize(
    ("succeeded", "message"),
    [
        (lambda self, episode: episode.reward > 0, "runs before the rewards"),
        (lambda self, episode: "yes", "must return True, False or None"),
    ],
)
def test_a_slip_in_succeeded_is_named(succeeded, message):
    env = type("Slip", (SyncDatabase,), {"succeeded": succeeded})
    with pytest.raises(RunError, match=message):
        sample(make_runner(env=env), "a")


def test_a_steps_reward_is_weighted_wherever_it_is_seen():
    seen = []

    class Paying(AsyncDatabase):
        step_rewards = ("paid",)
        rewards = (lambda episode: seen.append((episode.rewards, episode.turn_rewards)),)

        async def step(self, reply):
            return Step(done=True, rewards={"paid": 2})

    episode = play(make_runner(env=Paying, reward=RewardSettings(weights={"paid": 3})), ["Hi."])
    assert seen == [(episode.rewards, episode.turn_rewards)] == [({"paid": 6}, ({"paid": 6},))]


def test_a_tool_that_always_fails_is_named_once_but_not_for_the_models_mistakes(caplog):
    async def broken(arguments):
        raise ConnectionError("the database is down")

    async def sound(arguments):
        return 1

    parameters = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}
    runner = make_runner([Tool("broken", "", parameters, broken), Tool("sound", "", parameters, sound)])
    reply = call("broken", x=1) + call("sound", x="one") + call("unknown") + call("sound", x=1)
    episodes = [play(runner, [reply, "Done."]) for _ in range(8)]

    assert tool_error_rate(episodes) == 0.5
    assert warnings_in(caplog) == ["The tool broken failed on 4 of 4 calls. Its commonest error: the database is down"]
