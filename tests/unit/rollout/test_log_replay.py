"""A logged conversation as a task, and as a demonstration."""

import asyncio
import json

import pytest

import agentrl
from agentrl import StopReason, tool
from agentrl.config.parsing import parse_config
from agentrl.data.conversations import reply_of
from agentrl.data.tasks import read_tasks
from agentrl.rollout.rewards.terms import solves
from agentrl.tools.effects import LoadedTool, Reach
from agentrl.tools.in_process import as_tools
from agentrl.training.setup.environments import open_env_tools
from tests.helpers.episodes import call, fixed_earnings, make_runner, paid_tasks, play
from tests.helpers.files import shared, write_rows
from tests.helpers.logs import calls, read_log, records, says, shopping, user

STOCK, ORDER = call("stock", item="figs"), call("order", item="figs")
RIGHT = [STOCK, "There are 17 of them.", ORDER, "I have ordered some."]


def played(replies, messages=None, tools=(), **fields):
    [task] = read_log(records(messages or shopping(), **fields))
    return play(make_runner(tools, max_tokens=20000), replies, task)


def heard(episode):
    return [message["content"] for message in episode.messages[2:] if message["role"] != "assistant"]


def test_a_model_that_does_what_the_log_shows_gets_its_results_and_its_later_turns():
    episode = played(RIGHT)  # with more replies than the runner's limit of turns
    assert heard(episode) == ['{"count": 17}', "Order more.", "ok"]
    assert (episode.success, episode.stop, episode.reward) == (True, StopReason.DONE, 1.25)


@pytest.mark.parametrize(
    ("replies", "messages_heard", "reward"),
    [
        ([call("stock", item="nuts")], 0, 0),
        ([call("steal", item="figs")], 0, 0),
        (["<tool_call>\n{\n</tool_call>"], 0, -0.1),
        ([ORDER], 0, 0),  # which the log answers only after the user has asked
        ([STOCK + ORDER], 0, 0.125),
        ([STOCK, STOCK], 1, 0.125),
        (["We have 17."], 0, 0),
        ([STOCK, " "], 1, 0.125),
        ([STOCK, "We have 71."], 1, 0.125),
        ([STOCK, "We have 16, 17 or 18."], 1, 0.125),
        ([STOCK, "We have 17.", "Ordered."], 2, 0.125),
    ],
)
def test_the_episode_ends_and_fails_where_the_model_leaves_the_log(replies, messages_heard, reward):
    episode = played(replies)
    assert heard(episode) == ['{"count": 17}', "Order more."][:messages_heard]
    assert (episode.success, len(episode.replies), episode.reward) == (False, len(replies), pytest.approx(reward))


def test_calls_of_one_reply_may_come_in_any_order_but_a_later_result_is_not_given_early():
    both = [user("Figs and nuts?"), *calls(("stock", "figs", "3"), ("stock", "nuts", "5")), says("3 and 5.")]
    episode = played([call("stock", item="nuts"), STOCK, "5 nuts, 3 figs."], both)
    assert (heard(episode), episode.success) == (["5", "3"], True)
    assert played([call("stock", item="nuts") + STOCK, "5 nuts."], both).success is False

    changing = [user("Refill."), *calls(("stock", "figs", "0")), *calls(("order", "figs", "ok"))]
    changing += [*calls(("stock", "figs", "9")), says("Now 9.")]
    assert heard(played([STOCK, ORDER, STOCK, "9 now."], changing)) == ["0", "ok", "9"]
    assert heard(played([ORDER], changing)) == []


def test_a_recorded_mistake_is_answered_and_need_not_be_repeated():
    messages = [
        user("Figs?"),
        *calls(("stock", "fgs", '{"error": "unknown"}')),
        *calls(("stock", "figs", "3")),
        says("3."),
    ]
    direct, roundabout = (played([*first, STOCK, "3."], messages) for first in ([], [call("stock", item="fgs")]))
    assert heard(roundabout) == ['{"error": "unknown"}', "3"]
    assert (direct.success, roundabout.success, direct.reward > roundabout.reward) == (True, True, True)


def test_a_note_that_is_answered_with_nothing_is_not_required_and_other_free_text_gets_a_warning(caplog):
    note = "The customer wants to know about figs, so I should look them up first."
    assert played([STOCK, "17."], [user("Figs?"), *calls(("order", note, "")), *shopping()[1:4]]).success is True
    assert "free text" not in caplog.text
    assert played([STOCK], [user("Figs?"), *calls(("order", note, "sent")), *shopping()[1:4]]).success is False
    assert "a call has a long free text" in caplog.text


def test_a_conversation_may_end_with_a_call_whose_result_is_not_logged():
    episode = played([STOCK], shopping()[:2])
    assert (episode.success, heard(episode)) == (True, [])
    assert played([ORDER], shopping()[:2]).success is False


def test_without_a_call_in_the_log_nothing_grades_the_episode():
    episode = played(["Hello.", "Bye."], [user("Hi"), says("Hi."), user("Bye"), says("Bye.")])
    assert (heard(episode), solves(episode), episode.graded) == (["Bye"], None, False)


def test_a_long_result_is_shown_whole():
    result = "x " * 2000
    assert heard(played([STOCK, "Many."], [user("Figs?"), *calls(("stock", "figs", result)), says("Many.")])) == [
        result
    ]


@tool
def stock(item: str) -> int:
    """Counts an item, live."""
    return 40 + len(item)


def test_a_live_tool_runs_and_the_log_answers_the_others_only_while_the_model_follows_it():
    episode = played([STOCK, "There are 44.", *RIGHT[2:]], tools=[stock])
    assert (heard(episode), episode.success) == (["44", "Order more.", "ok"], True)

    episode = played([call("stock", item="apples"), STOCK, "There are 44."], tools=[stock])
    assert (heard(episode), episode.success) == (["46", "44"], False)
    assert heard(played([STOCK + ORDER], tools=[stock])) == []


def test_a_further_call_to_a_live_tool_that_only_reads_is_no_failure():
    [live] = as_tools([stock])
    reading = LoadedTool(live.name, live.description, live.parameters, live.run, Reach.EPISODE, read_only=True)
    episode = played([call("stock", item="apples"), STOCK, "There are 44.", *RIGHT[2:]], tools=[reading])
    assert (heard(episode), episode.success) == (["46", "44", "Order more.", "ok"], True)
    assert played([call("stock", item="apples"), "There are 46."], tools=[reading]).success is False


def test_a_live_tool_brings_the_schema_that_the_log_lacks():
    [task] = read_log([{"traj": shopping(), "reward": 1}])
    runner = make_runner([stock], max_tokens=20000)
    for episode in (play(runner, ["No."], task), asyncio.run(runner.demonstrate(task))):
        descriptions = {each["function"]["name"]: each["function"]["description"] for each in episode.tools}
        assert descriptions == {"order": "", "stock": "Counts an item, live."}
        assert "inferred" not in json.dumps(episode.tools)


def test_a_built_in_tool_never_answers_for_its_namesake_in_a_log():
    lines = json.dumps(records(shopping())).replace("stock", "get_current_time")
    [task] = read_log(json.loads(lines))
    with open_env_tools(parse_config([])) as tools:
        assert "get_current_time" in [each.name for each in tools]
        episode = play(make_runner(tools, max_tokens=20000), [call("get_current_time", item="figs"), "No."], task)
    assert heard(episode) == ['{"count": 17}']


def test_tau_benchs_own_replies_succeed_and_no_fixed_policy_is_paid():
    tasks = read_tasks(shared("data/logs/tau_bench_airline.json"))
    runner = make_runner(max_tokens=90000, max_new_tokens=9000)
    for task in tasks:
        recorded = [reply_of(message) for message in task.extra["continuation"] if message["role"] == "assistant"]
        texts = [
            "".join(call(each.name, **each.arguments) for each in reply.calls) or reply.content for reply in recorded
        ]
        episode = play(runner, texts, task)
        assert (episode.success, len(episode.replies)) == (True, len(recorded))
    assert paid_tasks(fixed_earnings(tasks=[*tasks, *read_log(records(shopping()))])) == {}


def test_a_conversation_that_would_not_fit_is_found_before_it_is_played():
    [task] = read_log(records([user("Figs?"), *calls(("stock", "figs", "x " * 5000)), says("Many.")]))
    assert len(asyncio.run(make_runner(max_tokens=3000).find_too_long([task]))) == 1
    assert asyncio.run(make_runner(max_tokens=30000).find_too_long([task])) == []


def test_a_log_is_trained_on_by_sft_and_by_rl_and_evaluated_and_replayed(cli, tiny, tmp_path):
    lines = [line for number in range(8) for line in records(shopping(f"item {number}"))]
    small = {"model": tiny(), "template": "chatml", "rollout": {"max_new_tokens": 4}, "tool": {"builtin": False}}
    sft = agentrl.train(**small, data=lines, config="sft", steps=1, batch=2, eval={"split": 0.4}, out=tmp_path / "sft")
    [trained] = (line for line in sft.metrics if line["phase"] == "train")
    assert trained["loss"] > 0
    assert 0 < sft.metrics[0]["rows"] < 8

    (folder := tmp_path / "logs").mkdir()
    write_rows(folder / "monday.jsonl", lines[1::2])
    write_rows(folder / "tuesday.jsonl", lines[::2])
    flags = ["--model", tiny(), "--template=chatml", "--rollout.max_new_tokens=4", "--data", folder]
    more = ["--steps=1", "--batch=1", "--curriculum.search=0", "--warm_start.steps=1", "--warm_start.batch=1"]
    status, _, err = cli("train", *flags, *more, "--out", tmp_path / "rl")
    assert status == 0, err
    assert "There will be no evaluation. For one, hold out some conversations" in err
    assert "Skipping the warm start" not in err
    assert cli("replay", tmp_path / "rl", "--check")[0] == 0
    scores = json.loads(cli("eval", *flags, "--json")[1])
    assert (scores["rows"], scores["accuracy"]) == (8, 0)
