"""The remote engine with a pool of stand-in SGLang servers."""

import asyncio
import threading

import pytest

from agentrl.engines.engine import SamplingParams
from agentrl.errors import RunError
from tests.helpers.episodes import ask, make_runner
from tests.helpers.models import make_policy
from tests.helpers.sglang_stand_in import engine_on, let_time_out, never_answer, running_stand_in, skip_backoff

REPLIES = [[7, 2], [8, 9, 2]] * 200


@pytest.fixture
def policy(tiny):
    return make_policy(tiny())


@pytest.fixture
def servers(policy, monkeypatch):
    skip_backoff(monkeypatch)
    with running_stand_in(policy, REPLIES) as first, running_stand_in(policy, REPLIES) as second:
        yield first, second


def sample_groups(engine):
    """Four groups of three episodes. Each group has a prompt of its own."""
    tasks = [ask("?" * length) for length in (1, 2, 3, 4)]
    return asyncio.run(make_runner().sample(engine, tasks, 3, "seed"))


def test_a_group_keeps_to_one_server(servers, policy, tmp_path):
    with engine_on(servers, policy, tmp_path) as engine:
        sample_groups(engine)

    first_prompts = set(map(tuple, servers[0].sampled_prompts()))
    second_prompts = set(map(tuple, servers[1].sampled_prompts()))
    assert len(first_prompts) == 2
    assert len(second_prompts) == 2
    assert first_prompts.isdisjoint(second_prompts)


@pytest.mark.parametrize("fault", ["down", "silent"])
def test_a_lost_servers_work_moves_and_it_rejoins_only_with_the_current_weights(servers, policy, tmp_path, fault):
    first, second = servers
    real_answer = first.answer

    def stay_silent(route, body):
        if route != "/generate":
            return real_answer(route, body)
        waiting.wait()
        first.closing.wait()

    with engine_on(servers, policy, tmp_path, retries=0) as engine:
        waiting = threading.Barrier(6, action=lambda: let_time_out(engine))  # once all its requests have arrived
        first.answer = stay_silent if fault == "silent" else never_answer
        assert [len(group) for group in sample_groups(engine)] == [3] * 4

        # It answers again, but has no weights of ours.
        first.answer = real_answer
        first.forget_weights()
        first.received.clear()
        sample_groups(engine)
        assert len(first.sampled_prompts()) == 0
        assert len(second.sampled_prompts()) == 24

        asyncio.run(engine.update_weights(policy, 1))
        for group in sample_groups(engine):
            assert {episode.turns[0].policy_version for episode in group} == {1}

    assert len(first.sampled_prompts()) == 6
    assert first.weight_version == second.weight_version


def test_new_weights_wait_for_the_replies_under_way(servers, policy, tmp_path):
    server = servers[0]
    real_answer = server.answer
    request_arrived = threading.Event()
    may_reply = threading.Event()

    def hold_replies(route, body):
        if route == "/generate":
            request_arrived.set()
            may_reply.wait(300)
        return real_answer(route, body)

    async def update_between_two_requests(engine):
        sampling = SamplingParams(1.0, 9, frozenset([2]))
        early = asyncio.create_task(engine.generate((5,), sampling))
        await asyncio.to_thread(request_arrived.wait, 300)

        update = asyncio.create_task(engine.update_weights(policy, 1))
        late = asyncio.create_task(engine.generate((5,), sampling))
        await asyncio.sleep(0.1)
        may_reply.set()

        turns = await asyncio.gather(early, late)
        await update
        return turns

    with engine_on([server], policy, tmp_path) as engine:
        server.answer = hold_replies
        turns = asyncio.run(update_between_two_requests(engine))

    assert [turn.policy_version for turn in turns] == [0, 1]
    assert len(server.sampled_prompts()) == 2


def test_when_all_servers_stay_away_the_run_fails(servers, policy, tmp_path):
    with engine_on(servers, policy, tmp_path, patience=0.1) as engine:
        for server in servers:
            server.answer = never_answer

        with pytest.raises(RunError, match="12 of 12 episodes failed: cannot reach"):
            sample_groups(engine)


def test_a_server_that_has_not_finished_dying_is_started_again(servers, policy, tmp_path):
    server = servers[0]

    class Dying:
        state = "dying"

        def is_running(self):
            return self.state != "dead"

        def wait_until_ready(self):
            if self.state == "dying":
                self.state = "dead"
                raise RunError("the server exited")

        def start(self):
            self.state = "started"
            del server.answer

    with engine_on([server], policy, tmp_path) as engine:
        engine._pool.servers[0].process = process = Dying()
        server.answer = never_answer
        assert all(sample_groups(engine))
    assert process.state == "started"
