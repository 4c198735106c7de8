"""Which conversations a log's requests make, and which of them are taught."""

import random

import pytest

from agentrl.data.tasks import split
from agentrl.errors import InputError
from tests.helpers.logs import TOOLS, calls, outline, read_log, record, records, says, shopping, user

FIGS = ["How many figs do you have?", "stock:figs", '{"count": 17}', "We have 17."]
FIGS += ["Order more.", "order:figs", "ok", "Ordered."]
IMAGE = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}


def outlines(lines, **settings):
    """They are the same in any order of the lines."""
    tasks = read_log(lines, **settings)
    for seed in range(4):
        assert read_log(random.Random(seed).sample(lines, len(lines)), **settings) == tasks
    return sorted(map(outline, tasks))


def failed(prompt, **fields):
    return {"request": record(prompt, None)["request"], "error": {"message": "Busy."}, **fields}


def test_a_conversation_is_one_task_that_starts_at_its_first_reply():
    [task] = read_log(records(shopping()))
    assert [message["role"] for message in task.messages] == ["system", "user"]
    assert [call.name for call in task.calls] == ["stock", "order"]
    assert (outline(task), list(task.tools)) == (FIGS, TOOLS)


def test_random_conversations_come_back_from_their_shuffled_requests():
    rng = random.Random(0)
    conversations = []
    for number in range(30):
        messages = [user("Hello"), says("Hello."), user(f"I am customer {number}.")]
        for turn in range(rng.randint(1, 4)):
            for _ in range(rng.randint(0, 2)):
                messages += calls(*(("stock", rng.choice("ab"), "some") for _ in range(rng.randint(1, 2))))
            messages += [says("Done."), user(f"Again {turn}.")]
        conversations.append(messages[:-1])
    whole = [outline(task) for messages in conversations for task in read_log(records(messages)[-1:])]
    assert outlines([line for messages in conversations for line in records(messages)]) == sorted(whole)
    assert list(map(len, whole)) == list(map(len, conversations))


def test_failed_requests_and_replaced_replies_are_not_taught():
    messages = shopping()
    lines = [
        failed(messages[:1]),
        record(messages[:1], calls(("order", "junk", ""))[0]),
        record(messages[:3], says("We ha"), finish="length"),
        record(messages[:3], says("Who knows.")),
        record(messages[:7], says("An earlier try.")),
        record(messages[:7], says("")),
    ]
    assert outlines([*lines, *records(messages)]) == [FIGS]


def test_users_who_ask_the_same_are_no_retries_but_a_repeated_conversation_counts_once():
    lines = [record([user("Open?")], says(text)) for text in ("Yes.", "Until six.", "Yes.")]
    assert outlines(lines) == [["Open?", "Until six."], ["Open?", "Yes."]]
    assert outlines([line | {"trace_id": "t"} for line in lines[:2]]) == [["Open?", "Until six."]]


def test_a_run_that_died_in_its_work_is_not_taught_but_one_that_died_between_turns_is():
    messages, other = shopping(), shopping("nuts")
    lines = [*records(messages[:4]), failed(messages[:5]), *records(other[:2]), failed(other[:3])]
    assert outlines(lines) == [FIGS[:4]]


def test_a_reply_that_was_cut_off_and_continued_is_only_context():
    messages = [user("Talk."), says("Once up"), user("Go on."), says("on a time.")]
    lines = [record(messages[:1], messages[1], finish="length"), record(messages[:3], messages[3])]
    assert outlines(lines) == [["Talk.", "[Once up]", "Go on.", "on a time."]]


@pytest.mark.parametrize(
    "error",
    [
        "Error: no such item",
        '{"error": "no such item"}',
        "KeyError: 'fgs'",
        "An error occurred while running the tool. Please try again.",
        "Error executing tool stock: no such item",
        "Traceback (most recent call last):\n  File \"shop.py\", line 3\nKeyError: 'fgs'",
    ],
)
def test_a_call_that_failed_and_was_made_again_is_only_context(error):
    messages = [user("Figs?"), *calls(("stock", "fgs", error)), *calls(("stock", "figs", "3"))]
    [task] = read_log(records([*messages, says("3.")]))
    assert outline(task) == ["Figs?", "[stock:fgs]", error, "stock:figs", "3", "3."]
    assert ([call.arguments for call in task.calls], len(task.messages)) == ([{"item": "figs"}], 2)


def test_a_result_whose_error_is_null_is_no_mistake():
    pears = calls(("stock", "pears", '{"error": null, "count": 2}'))
    [task] = read_log(records([user("Pears and figs?"), *pears, *calls(("stock", "figs", "3")), says("2 and 3.")]))
    assert [call.arguments for call in task.calls] == [{"item": "pears"}, {"item": "figs"}]


def test_a_clock_in_the_system_prompt_does_not_part_a_conversation():
    lines = records(shopping())
    for second, line in enumerate(lines):
        line["request"]["messages"][0]["content"] = f"It is 2026-01-01 10:00:0{second}."
    assert outlines(lines) == [FIGS]


def handoff(messages, **last):
    return [*records(messages[:4]), *records(messages, last, system="You order things.")[2:]]


def window(messages, **last):
    """The agent drops the first turn before its last request."""
    return [*records(messages[:6]), record(messages[4:7], messages[7], **last)]


def test_after_a_handoff_each_reply_is_taught_once_under_its_own_prompt():
    tasks = read_log(handoff(shopping()))
    assert {task.messages[0]["content"]: outline(task) for task in tasks} == {
        "You run a shop.": FIGS[:4],
        "You order things.": [FIGS[0], "[stock:figs]", FIGS[2], "[We have 17.]", *FIGS[4:]],
    }


def test_the_parts_of_a_run_are_held_out_together_and_fail_together():
    for parts in (handoff, window):
        tasks = read_log([line for number in range(20) for line in parts(shopping(f"item {number}", number))])
        keys = [[task.extra["split_key"] for task in side] for side in split(tasks, 0.5)]
        assert all(keys)
        assert len(tasks) == 40
        assert all(side.count(key) == 2 for side in keys for key in side)

        lines = [*parts(shopping("nuts", 3), score=0), *records(shopping(), {"score": 1})]
        assert outlines(lines) == [FIGS]


def test_the_examples_of_a_prompt_are_context_and_do_not_decide_the_split():
    examples = [user("This is an example of a question."), says("An example.")]
    tasks = read_log([record([*examples, user(f"Question {number}")], says("Yes.")) for number in range(3)])
    assert {outline(task)[1] for task in tasks} == {"[An example.]"}
    assert {len(task.messages) for task in tasks} == {4}
    assert len({task.extra["split_key"] for task in tasks}) == 3


@pytest.mark.parametrize(
    ("bad", "good"),
    [
        ({"score": 0}, {"score": 1}),
        ({"reward": 0.5}, {"reward": 0.9}),
        ({"success": False}, {}),
        ({"metadata": {"user_rating": "3"}}, {"metadata": {"user_rating": "4"}}),
        ({"feedback": "thumbs_down"}, {"feedback": "Nice shop."}),
        ({"feedback": {"score": 40}}, {"feedback": {"score": 95}}),
        ({"feedback": {"rating": 2, "comment": "Slow."}}, {"feedback": {"rating": 5}}),
        ({"scores": {"correctness": 0, "latency": 3}}, {"scores": {"correctness": 1, "latency": 0}}),
        ({"feedback": "👎"}, {"feedback": "👍"}),
        ({"feedback": "Not helpful"}, {"feedback": "helpful"}),
    ],
)
def test_a_failing_score_on_any_request_leaves_out_the_whole_conversation(bad, good):
    for place in range(4):
        lines = records(shopping("nuts"))
        lines[place] |= bad
        assert outlines([*lines, *records(shopping(), good)]) == [FIGS]


def test_trials_of_one_task_keep_their_own_scores():
    greeting = [user("Hello"), says("Hello.")]
    lines = [*records(greeting + shopping(count=3), score=0), *records(greeting + shopping(), score=1)]
    assert outlines(lines) == [["Hello", "Hello.", *FIGS]]
    assert read_log(lines)[0].extra["score"] == 1


def test_a_score_may_stand_on_a_line_of_its_own():
    bad, worse = records(shopping("nuts"), session_id="s"), records(shopping("eggs"))
    ratings = [{"session_id": "s", "score": 0}, {"response_id": worse[1]["response"]["id"], "score": 0}]
    assert outlines([*ratings, *bad, *worse, *records(shopping())]) == [FIGS]


def test_a_score_may_come_first_repeat_the_question_and_spell_its_id_in_any_way():
    rating = {"sessionId": "s", "question": "How many nuts do you have?", "score": 0}
    assert outlines([rating, *records(shopping("nuts"), sessionId="s"), *records(shopping())]) == [FIGS]


def test_a_score_that_has_no_effect_gets_a_warning(caplog):
    lines = [*records(shopping(), {"score": "2/5"}), {"session_id": "other", "score": 0}]
    assert list(map(outline, read_log(lines, score="none"))) == [FIGS]
    assert "fail no run" not in caplog.text
    assert list(map(outline, read_log(lines))) == [FIGS]
    assert 'and so fail no run: 1. The first: "score" is "2/5".' in caplog.text
    assert "such as log:5: it is a score, and no request has its response, trace or session" in caplog.text


def test_a_reply_that_was_added_to_the_messages_before_they_were_logged_counts_once():
    messages = shopping()
    messages[1]["content"] = "Let me see."
    lines = records(messages)
    expected = read_log(lines)
    for line in lines:
        line["request"]["messages"].append(line["response"]["choices"][0]["message"])
    assert read_log(lines) == expected


def test_a_reply_that_the_request_began_is_joined():
    assert outlines([record([user("Talk."), says("Once")], says(" upon a time."))]) == [["Talk.", "Once upon a time."]]


@pytest.mark.parametrize(
    "outcome",
    [
        {"response": "Error code: 429 - {'error': {'message': 'Slow down.'}}"},
        {"response": "APITimeoutError: Request timed out."},
        {"response": "Bad gateway", "status_code": 502.0},
        {"response": "Bad gateway", "status": "502 Bad Gateway"},
        {"response": {"statusCode": 502, "body": "Bad gateway"}},
        {"exception": "Timeout"},
    ],
)
def test_an_error_in_any_form_is_no_reply_and_ends_its_run(outcome, caplog):
    nuts = shopping("nuts")
    failure = {"request": record(nuts[:3], None)["request"], **outcome}
    assert outlines([*records(nuts[:2]), failure, *records(shopping())]) == [FIGS]
    assert "Leaving out" not in caplog.text


@pytest.mark.parametrize(
    ("response", "fault"),
    [
        (
            "ChatCompletion(id='c1', choices=[Choice(index=0)])",
            "the SDK's ChatCompletion was logged as its printed text",
        ),
        ({"role": "assistant", "content": ["TextBlock(citations=None, text='Hi')"]}, "the SDK's TextBlock was logged"),
        ("{'id': 'c1', 'choices': [{'message': {'content': 'Hi'}}]}", "a body that is not valid JSON"),
        ({"status": 200, "body": '{"id": "m1", "role": "assistant", "cont'}, "a body that is not valid JSON"),
        ({"status": 200, "body": 'data: {"choices": []}\n\ndata: [DONE]'}, "a stream of events"),
        ([{"choices": [{"delta": {"content": "Hi"}}]}], "a stream of events"),
        ([{"type": "message_start"}, {"type": "message_stop"}], "a stream of events"),
    ],
)
def test_a_response_that_was_logged_in_another_form_is_named_and_not_taught(response, fault, caplog):
    assert outlines([*records(shopping()), record([user("Hello")], None) | {"response": response}]) == [FIGS]
    assert fault in caplog.text


def test_a_history_that_cannot_be_read_is_named_and_not_taught(caplog):
    printed = says(["ToolUseBlock(id='t1', input={}, name='stock', type='tool_use')"])
    broken = says(None) | {"tool_calls": [{"function": {"name": "stock", "arguments": '{"item": figs}'}}]}
    lines = [record([user("Hello"), reply, user("And?")], says("Yes.")) for reply in (printed, broken)]
    lines.append(record([], says("Yes.")) | {"request": {"input": ""}})
    assert outlines([*lines, *records(shopping())]) == [FIGS]
    assert "the SDK's ToolUseBlock was logged as its printed text. Log its model_dump()" in caplog.text
    assert 'a call\'s "arguments" are not valid JSON' in caplog.text
    assert "the request has no messages" in caplog.text


def test_the_settings_choose_the_score_and_its_limits():
    lines = [
        *records(shopping(), {"toxicity": 0.1, "score": 2}),
        *records(shopping("nuts"), {"toxicity": 0.9, "score": 5}),
    ]
    assert len(outlines(lines)) == 1
    assert outlines(lines) != [FIGS]
    assert outlines(lines, score="toxicity", max_score=0.5) == [FIGS]
    assert len(outlines(lines, min_score=2)) == len(outlines(lines, score="none")) == 2
    with pytest.raises(InputError, match="no number or verdict named scor"):
        read_log(lines, score="scor")
    with pytest.raises(InputError, match=r"no conversation to learn from.*run that failed: 2"):
        read_log(lines, min_score=6)


def test_a_request_that_cannot_be_read_is_named_and_its_score_still_counts(caplog):
    lines = [*records(shopping()[:4]), record([*shopping()[:4], IMAGE], says("A fig."))]
    other = shopping("nuts")[:4]
    lines += [*records(other), record([*other, IMAGE], says("A car."), score=0)]
    assert outlines(lines) == [FIGS[:4]]
    assert "Leaving out 2 of the log's records, such as log:3: " in caplog.text
    assert "only text parts can be used, and this one is 'image_url'" in caplog.text
