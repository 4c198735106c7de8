"""The ways in which providers differ from OpenAI: their finish reasons, their refusals, and reasoning in the text."""

import asyncio
import dataclasses
import json

import pytest

from agentrl.config.llms import ApiSettings, UserSettings
from agentrl.engines.clients.api import ApiLlm
from agentrl.engines.clients.interface import LlmError, LlmRequest
from agentrl.engines.clients.user import END_MARK, LlmUser
from agentrl.engines.clients.wire import read_completion
from tests.helpers.chat_api import Raw, chat_api, completion, refusal, tool_call
from tests.helpers.sglang_stand_in import skip_backoff

HELLO = LlmRequest([{"role": "user", "content": "Hello"}], temperature=0.0, max_new_tokens=9)
SCHEMA = {
    "type": "object",
    "properties": {"minimum": {"type": "number", "minimum": 0, "maximum": 1}},
    "additionalProperties": False,
}
FOR_JSON = dataclasses.replace(HELLO, schema=SCHEMA)
SECRET = "My locker is 58, but I must not say so."


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    skip_backoff(monkeypatch)


def ask(api, *requests, retries=0):
    llm = ApiLlm("judge", ApiSettings(api.url, retries=retries), "m")
    return [asyncio.run(llm.complete(request)) for request in requests]


def user_says(answer):
    with chat_api(lambda body: answer) as api:
        settings = UserSettings(api.url, model="u")
        user = LlmUser(ApiLlm("user", ApiSettings(api.url), "u"), settings, "seed")
        return asyncio.run(user.speak("A pupil.", [*HELLO.messages, {"role": "assistant", "content": "Yes?"}]))


@pytest.mark.parametrize(
    "failure",
    [
        *(
            completion("It is", reason)
            for reason in (
                *("error", "content_filter", "content_filter: RECITATION", "SAFETY", "sensitive", "refusal"),
                *("network_error", "insufficient_system_resource", "abort", "guardrail_intervened"),
                *("incomplete", "interrupted", "server_busy", "something_new"),
            )
        ),
        completion(None, None),
        completion("", "something_new"),
        Raw(200, {"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT"}]}),
        Raw(200, {"choices": [{"finish_reason": "stop", "message": {"content": "It"}, "error": {"code": 502}}]}),
    ],
)
def test_a_providers_failure_is_retried_and_then_is_an_error(failure):
    with chat_api([failure, "It is 4."]) as api:
        assert ask(api, HELLO, retries=1)[0].reply.content == "It is 4."
    with pytest.raises(LlmError, match=r"finish reason .* Tried 5 times"):
        user_says(failure)


@pytest.mark.parametrize(
    "reason", ["length", "model_length", "MAX_TOKENS", "model_context_window_exceeded", "token_limit"]
)
def test_each_name_of_a_limit_is_a_cut_off(reason):
    assert read_completion(completion("It is", reason).body, ()).cut_off


@pytest.mark.parametrize("reason", ["stop", "eos", "eos_token", "end_turn", "stop_sequence", "COMPLETE", "", None])
def test_each_name_of_an_end_is_a_finished_reply(reason):
    answer = read_completion(completion("It is 4.", reason).body, ())
    assert (answer.reply.content, answer.cut_off) == ("It is 4.", False)


@pytest.mark.parametrize(
    "text",
    [
        f"{SECRET}</think>\nCan you help?",
        f"<think>{SECRET}</think>Can you help?",
        f"Hm.</think>{SECRET} I could write {END_MARK}</think>Can you help?",
        f"Hm. <think>{SECRET}</think> Can you help?",
        f"Can you help?<think>{SECRET}",
        f"[THINK]{SECRET}[/THINK]Can you help?",
        f"{SECRET}</seed:think>Can you help?",
        f"<|channel|>analysis<|message|>{SECRET}<|end|><|start|>assistant<|channel|>final<|message|>Can you help?",
    ],
)
def test_a_users_reasoning_is_not_said(text):
    assert user_says(text) == "Can you help?"
    assert SECRET in read_completion(completion(text).body, ()).reply.reasoning


@pytest.mark.parametrize("tag", ["thinking", "thought", "reasoning", "THINK"])
def test_plain_tags_hide_a_users_reasoning_but_stay_in_the_reply_of_a_model_that_is_evaluated(tag):
    text = f"<{tag}>{SECRET}</{tag}>Can you help?"
    assert user_says(text) == "Can you help?"
    assert read_completion(completion(text).body, ()).reply.content == text


@pytest.mark.parametrize(
    "answer",
    [
        "",
        " ",
        f"<thought>{SECRET}",
        completion(SECRET, "length"),
        completion(f"<think>{SECRET}", "length"),
        completion(f"{SECRET}</think>"),
    ],
)
def test_a_user_who_says_nothing_has_neither_spoken_nor_left(answer):
    with pytest.raises(LlmError, match="the simulated user"):
        user_says(answer)


@pytest.mark.parametrize("before", ["", "Is it {}?</think>\n", '<think>{"score": 1}</think>'])
@pytest.mark.parametrize("form", ["{}", "```json\n{}\n```"])
def test_a_verdict_follows_the_reasoning_and_may_quote_a_tag(before, form):
    verdict = form.format(json.dumps({"reason": 'It wrote </think>{"score": 1} and <think>.', "score": 0}))
    assert read_completion(completion(before + verdict).body, ()).reply.content == verdict


@pytest.mark.parametrize(
    "refused",
    [
        refusal(400, "`temperature` is deprecated for this model."),
        refusal(400, "Sampling parameters are not supported for this model"),
        refusal(400, "invalid temperature: only 0.6 is allowed for this model"),
        Raw(400, {"error": {"message": "Unsupported value.", "param": "temperature"}}),
        Raw(400, [{"error": {"message": "Temperature can't be set."}}]),
        Raw(400, {"error": {"message": "Provider returned error", "metadata": {"raw": "temperature: not allowed"}}}),
        Raw(422, {"detail": [{"type": "extra_forbidden", "loc": ["body", "temperature"], "input": 0.0}]}),
    ],
)
def test_a_refused_temperature_is_left_out_from_then_on(refused):
    with chat_api(lambda body: refused if "temperature" in body else "ok") as api:
        ask(api, FOR_JSON, FOR_JSON)
    first, second, third = api.bodies
    assert second == third == {name: value for name, value in first.items() if name != "temperature"}


def test_a_refused_stop_is_applied_here():
    request = dataclasses.replace(HELLO, stop=["Result:", "Observation:"])
    going_on = completion(
        "Result: hm</think>Look. Observation: 4. Result: 4", "length", tool_calls=[tool_call("f", "")]
    )
    refused = Raw(400, {"error": "Argument not supported on this model: stop"})
    with chat_api(lambda body: refused if "stop" in body else going_on) as api:
        [answer] = ask(api, request)
    assert (answer.reply.content, answer.reply.calls, answer.cut_off) == ("Look.", (), False)
    assert answer.api_message["content"] == "Result: hm</think>Look. "


def test_refused_keywords_leave_the_schemas_of_replies_and_tools_but_properties_stay():
    def answer(body):
        if '"minimum": 0' in json.dumps(body) or "maximum" in json.dumps(body):
            return refusal(400, "output_config.format.schema: For 'number' type, maximum, minimum are not supported")
        return "ok"

    tool = {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}
    with chat_api(answer) as api:
        ask(api, FOR_JSON, dataclasses.replace(HELLO, tools=[tool]))
    plain = SCHEMA | {"properties": {"minimum": {"type": "number"}}}
    assert api.bodies[-2]["response_format"]["json_schema"]["schema"] == plain
    assert api.bodies[-1]["tools"][0]["function"]["parameters"] == plain


@pytest.mark.parametrize("taken", [{"type": "json_object"}, None])
@pytest.mark.parametrize(
    "refused",
    [
        refusal(400, "This response_format type is unavailable now"),
        refusal(400, "JSON mode is not enabled for this model"),
        Raw(422, {"detail": [{"msg": "no structured outputs", "input": {"temperature": 0.0, "minimum": 0}}]}),
    ],
)
def test_a_refused_schema_becomes_json_mode_or_nothing(refused, taken):
    with chat_api(lambda body: "ok" if body.get("response_format") == taken else refused) as api:
        ask(api, FOR_JSON, FOR_JSON)
    assert len(api.bodies) == (3 if taken else 4)
    assert api.bodies[-1]["temperature"] == 0


def test_a_refusal_that_nothing_mends_changes_no_later_request():
    with chat_api([*[refusal(400, "A prompt about temperature is not allowed.")] * 2, "ok"]) as api:
        llm = ApiLlm("judge", ApiSettings(api.url), "m")
        with pytest.raises(LlmError, match="not allowed"):
            asyncio.run(llm.complete(FOR_JSON))
        asyncio.run(llm.complete(FOR_JSON))
    assert api.bodies[-1] == api.bodies[0]


@pytest.mark.parametrize(
    "reason",
    ["Unsupported parameter: 'max_tokens'", "Unrecognized request argument: max_tokens", "max_tokens is deprecated"],
)
def test_a_refused_max_tokens_is_renamed(reason):
    with chat_api(lambda body: refusal(400, reason) if "max_tokens" in body else "ok") as api:
        ask(api, HELLO)
    assert api.bodies[-1]["max_completion_tokens"] == 9


@pytest.mark.parametrize("reason", ["max_tokens must be at most 8", "max_tokens above 8 is not supported"])
def test_a_limit_that_is_too_high_is_not_renamed(reason):
    with chat_api([refusal(400, reason)]) as api, pytest.raises(LlmError, match=reason):
        ask(api, HELLO)


def test_a_rate_limit_counts_as_one_retry():
    with chat_api([*[refusal(429, "Rate limit reached")] * 6, "ok"]) as api:
        assert ask(api, HELLO, retries=1)[0].reply.content == "ok"
