import asyncio
import dataclasses

import pytest

from agentrl import Call, Environment, Observation, Step, StopReason, Tool
from agentrl.errors import InputError, RunError
from tests.helpers.episodes import MINIMIND, Script, ask, call, make_runner, play


def tool(result, name="f"):
    async def run(arguments):
        return result(arguments) if callable(result) else result

    return Tool(name, "", {}, run)


def test_a_broken_call_is_counted_and_never_run_and_the_episode_stays():
    ran = []
    replies = [call("add", a=1) + '<tool_call>{"name":"add","arguments":{"a":', "Done."]
    episode = play(
        make_runner([tool(ran.append, "add")], reward=MINIMIND), replies, ask(calls=(Call("add", {"a": 1}),))
    )
    assert ran == [{"a": 1}]
    assert "malformed call" in episode.messages[3]["content"]
    assert episode.stop == StopReason.DONE
    assert episode.rewards["format"] == -0.5
    assert episode.rewards["calls"] == -0.5


def test_arguments_that_are_no_object_give_an_error_observation():
    episode = play(make_runner([tool(1)]), ['<tool_call>{"name":"f","arguments":[1]}</tool_call>', "Sorry."])
    assert episode.messages[2]["content"] == '{"error": "malformed call: arguments must be an object"}'


def test_a_long_result_is_cut_and_marked():
    episode = play(make_runner([tool("x" * 3000)], max_tokens=4000), [call("f"), "ok"])
    assert episode.messages[2]["content"] == "x" * 2048 + "\n[cut: 952 more characters]"


def test_a_flood_from_a_tool_leaves_the_episode_within_its_budget():
    runner = make_runner([tool("§ " * 10_000)], max_tokens=256, observation_chars=100_000)
    episode = play(runner, [call("f")])
    assert episode.stop is StopReason.CONTEXT
    assert len(episode.ids) == len(episode.mask) <= 256
    assert sum(episode.mask) == len(episode.logprobs)


@pytest.mark.parametrize(("room", "stop"), [(-6, StopReason.CONTEXT), (0, StopReason.CONTEXT), (1, StopReason.LENGTH)])
def test_running_out_of_context_on_an_observation_is_not_finishing(room, stop):
    needed = len(play(make_runner([tool(42)]), [call("f"), "42"]).turns[1].prompt_ids)
    runner = make_runner([tool(42)], max_tokens=needed + room)
    engine = Script(runner.chat, [call("f"), "42"])
    [[episode]] = asyncio.run(runner.sample(engine, [ask(answers=("42",))], 1, "seed"))
    assert episode.stop == stop
    assert episode.rewards["unfinished"] == -0.5
    assert episode.rewards["progress"] == 0
    assert all(0 < sampling.max_new_tokens <= needed + room - len(ids) for ids, sampling in engine.requests)


def test_running_out_of_turns_empties_the_answer():
    episode = play(make_runner([tool(1)]), ["42 " + call("f")] * 3, ask(answers=("42",)))
    assert episode.stop == StopReason.TURNS
    assert len(episode.turns) == 3
    assert episode.answer == ""


def test_a_call_in_a_reply_that_was_cut_off_is_not_run():
    ran = []
    episode = play(make_runner([tool(ran.append)], max_new_tokens=40), [call("f") + "§" * 99])
    assert episode.stop == StopReason.LENGTH
    assert len(episode.calls) == 1
    assert ran == []


def test_no_episode_waits_for_anothers_tool():
    """The first episode's tool returns only once the second episode has played all its turns."""
    released = asyncio.Event()

    async def wait(arguments):
        await asyncio.wait_for(released.wait(), 120)
        return "released"

    runner = make_runner([Tool("wait", "", {}, wait), tool(1), tool(lambda _: released.set(), "release")])
    engine = Script(runner.chat, [call("wait"), call("f"), call("release"), "a", "b"])
    [[slow, _]] = asyncio.run(runner.sample(engine, [ask()], 2, "seed"))
    assert slow.messages[2]["content"] == "released"


def test_a_failed_engine_drops_the_episode_and_never_scores_it(caplog):
    runner = make_runner()
    engine = Script(runner.chat, ["a", RunError("dead server"), "c"])
    [group] = asyncio.run(runner.sample(engine, [ask()], 3, "seed"))
    assert [episode.answer for episode in group] == ["a", "c"]
    assert "Dropped 1 of 3 episodes: dead server" in caplog.text


def test_the_run_stops_when_most_episodes_fail():
    runner = make_runner()
    with pytest.raises(RunError, match="2 of 3 episodes failed: dead"):
        asyncio.run(runner.sample(Script(runner.chat, ["a", RunError("dead"), RunError("dead")]), [ask()], 3, "s"))


def test_a_crashed_environment_is_tried_again_from_the_start():
    crashes = [OSError("flaky")]

    class Flaky(Environment):
        async def reset(self, task):
            self.turn = 0
            return Observation(task.messages)

        async def step(self, reply):
            self.turn += 1
            if self.turn == 2 and crashes:
                raise crashes.pop()
            return Step([{"role": "user", "content": "More."}], self.turn == 2, {"progress": 0.25})

    episode = play(make_runner(env=Flaky), ["a", "b", "c", "d"])
    assert [reply.content for reply in episode.replies] == ["c", "d"]
    assert episode.rewards == {"progress": 0.5}


def test_a_task_is_offered_its_own_tools_only(builtin_tools):
    schemas = (builtin_tools[0].schema(), tool(1, "unimplemented").schema())
    calls = call("calculate_math", expression="6*7") + call("get_current_time") + call("unimplemented")
    episode = play(make_runner(builtin_tools), [calls, "42"], ask(tools=schemas))
    assert episode.tools == schemas
    assert [message["content"] for message in episode.messages[2:5]] == [
        '{"result": 42}',
        '{"error": "unknown tool \'get_current_time\'"}',
        '{"error": "this tool has no handler"}',
    ]


def test_an_overlong_prompt_is_named():
    task = dataclasses.replace(ask("§" * 100), id="long-one")
    with pytest.raises(InputError, match=r"task long-one is too long.*rollout.max_tokens"):
        asyncio.run(make_runner(max_tokens=64).check([ask(), task]))


def test_expected_calls_that_can_never_be_valid_are_reported(builtin_tools, caplog):
    runner = make_runner(builtin_tools)
    with pytest.raises(InputError, match="word_count, which is not offered"):
        asyncio.run(runner.check([ask(calls=(Call("word_count", {}),))]))
    asyncio.run(runner.check([ask(calls=(Call("calculate_math", {}),))]))
    assert "'expression' is a required property" in caplog.text
