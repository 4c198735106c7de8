"""Requests that constrain decoding, and training on what was sampled for them."""

import asyncio
import dataclasses
import json

import pytest
import torch

from agentrl import Episode, StopReason, Task
from agentrl.algorithms.batch import episode_row
from agentrl.chat.masks import Grammars
from agentrl.config.settings import LocalSettings
from agentrl.engines.engine import SamplingParams
from agentrl.engines.local.engine import LocalEngine
from agentrl.runs.episodes import read_episodes
from tests.helpers.agents import CONSTRAINED, agent_flags, write_agent
from tests.helpers.endpoint import CHAT, MESSAGES, RESPONSES, TOOLS, Client, user
from tests.helpers.episodes import call
from tests.helpers.files import read_lines
from tests.helpers.grammars import SHORT_JSON, WORDS, masked_logprobs
from tests.helpers.models import gradients, make_policy, plain_model, tiny_tokenizer
from tests.helpers.trainers import GRADIENT_TOLERANCE, TEMPERATURE

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"], "additionalProperties": False}
FORMAT = {"type": "json_schema", "schema": SCHEMA}
RIGHT_CALL, WRONG_CALL = call("add", a=1), call("add", a="1")


def as_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


def function(**fields):
    return {"name": "add", "parameters": SCHEMA, **fields}


CHAT_TOOLS = [{"type": "function", "function": function()}]
ANTHROPIC_TOOLS = [{"name": "add", "input_schema": SCHEMA}]
ONLY_JSON = (['{"a": 1}'], ['{"a": "1"}', "Hi"])
ONLY_CALLS = ([RIGHT_CALL], [WRONG_CALL, "Hi"])
STRICT = ([RIGHT_CALL, "Hi", f"Hi\n{RIGHT_CALL}"], [WRONG_CALL])


@pytest.mark.parametrize(
    ("path", "fields", "allowed", "forbidden"),
    [
        (CHAT, as_format(SCHEMA), *ONLY_JSON),
        (RESPONSES, {"text": {"format": FORMAT}}, *ONLY_JSON),
        (MESSAGES, {"output_config": {"format": FORMAT}}, *ONLY_JSON),
        (CHAT, as_format({}), ["[1]"], ["Hi"]),
        (CHAT, {"response_format": {"type": "json_object"}}, ['{"b": [1]}'], ["[1]"]),
        (CHAT, as_format(SCHEMA) | {"tools": CHAT_TOOLS}, ['{"a": 1}', RIGHT_CALL], ["Hi"]),
        (CHAT, {"tools": CHAT_TOOLS, "tool_choice": "required"}, [f"{RIGHT_CALL}\n{RIGHT_CALL}"], [WRONG_CALL, "Hi"]),
        (
            CHAT,
            {"tools": CHAT_TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
            [RIGHT_CALL],
            [f"{RIGHT_CALL}\n{RIGHT_CALL}"],
        ),
        (
            RESPONSES,
            {"tools": [function(), {"name": "b"}], "tool_choice": {"type": "function", "name": "add"}},
            [RIGHT_CALL],
            [call("b")],
        ),
        (MESSAGES, {"tools": ANTHROPIC_TOOLS, "tool_choice": {"type": "any"}}, *ONLY_CALLS),
        (CHAT, {"tools": [{"type": "function", "function": function(strict=True)}]}, *STRICT),
        (RESPONSES, {"tools": [function(strict=True)]}, *STRICT),
        (MESSAGES, {"tools": [ANTHROPIC_TOOLS[0] | {"strict": True}]}, *STRICT),
    ],
)
def test_each_apis_fields_give_the_engine_a_grammar(path, fields, allowed, forbidden):
    client = Client(allowed[0])
    status, body = client.post({"input" if path == RESPONSES else "messages": [user("Go.")]} | fields, path)
    assert status == 200, body

    [(_, sampling)] = client.engine.requests
    for text in allowed + forbidden:
        ids = (*client.chat.codec.encode(text), client.chat.tokenizer.eos_token_id)
        assert sampling.grammar.allows(ids) == (text in allowed), text


def test_other_requests_have_no_grammar_and_build_no_vocabulary_for_one():
    client = Client("Hi", "Hi")
    client.say(user("Go."), tools=TOOLS, response_format={"type": "text"})
    client.say(user("Go."), tools=[{"type": "function", "function": function(strict=True)}], tool_choice="none")

    assert [sampling.grammar for _, sampling in client.engine.requests] == [None, None]
    assert "_vocabulary" not in vars(client.chat.grammars)


def test_markers_in_an_answers_strings_stay_in_it():
    text = json.dumps({"a": f"<think>{RIGHT_CALL}"})
    assert Client(text).say(user("Go."), response_format={"type": "json_object"})["content"] == text


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (as_format({"enum": [f"word {number}" for number in range(20_000)]}), "at most 131,072 characters"),
        (as_format({"type": "array", "uniqueItems": True}), "the response format: Unimplemented keys"),
        (as_format({"type": "integer", "minimum": 2, "maximum": 1}), "Unsatisfiable"),
        (as_format({"type": "array", "minItems": 10**6}), "add up to at most 10,000"),
        (
            as_format(
                {
                    "$ref": "#/$defs/0",
                    "$defs": {str(n): {"items": {"$ref": f"#/$defs/{(n + 1) % 2000}"}} for n in range(2000)},
                }
            ),
            "more than 128 deep",
        ),
        (as_format({"type": "string", "pattern": "^(?=a)"}), "look-around"),
        (as_format({"properties": dict.fromkeys(map(str, range(1001)), True)}), "at most 1,000 properties"),
        (as_format({"$ref": "#/$defs/missing"}), "missing"),
        (as_format({"type": "text"}), "response format"),
        ({"tools": [{"function": {"name": 'a"b'}}], "tool_choice": "required"}, "only letters, digits"),
    ],
)
def test_a_schema_that_cannot_be_honoured_is_refused_and_takes_no_turn(fields, message):
    client = Client("Hi", turns=1)
    status, body = client.post({"messages": [user("Go.")]} | fields)
    assert (status, message in body["error"]["message"]) == (400, True), body
    assert client.say(user("Go."))["content"] == "Hi"


def test_a_reply_that_breaks_its_grammar_is_a_failure_of_the_engine():
    client = Client("Hi")

    async def ignoring(ids, sampling):
        return dataclasses.replace(await client.engine.generate(ids, sampling), grammar=sampling.grammar.text)

    client.generate = ignoring
    assert client.post({"messages": [user("Go.")]} | as_format(SCHEMA))[0] == 500
    assert "does not keep to the schemas" in str(client.session.engine_error)


def sample_episodes(policy, grammars, **settings):
    """One prompt under two grammars and under none, in one batch."""
    engine = LocalEngine(LocalSettings(**settings))

    async def main():
        await engine.update_weights(policy, 0)
        choices = [grammars.compile(SHORT_JSON), grammars.compile(WORDS), None] * 3
        params = [
            SamplingParams(TEMPERATURE, 30, frozenset({2}), seed, grammar=grammar)
            for seed, grammar in enumerate(choices)
        ]
        return await asyncio.gather(*(engine.generate((5, 6, 7), sampling) for sampling in params))

    return [Episode(Task("t", ()), (), (turn,), StopReason.DONE) for turn in asyncio.run(main())]


@pytest.mark.parametrize(
    ("rank", "uses_tree", "read"), [(4, True, "logprobs"), (0, True, "entropy"), (4, False, "entropy")]
)
def test_the_sampler_and_the_trainer_have_the_log_probs_and_gradients_of_plain_masking(
    tiny, monkeypatch, rank, uses_tree, read
):
    monkeypatch.setattr("agentrl.model.head.CHUNK", 16)
    policy = make_policy(tiny(), rank)
    if not uses_tree:
        policy.uses_tree = False
        policy.model.set_attn_implementation("eager")
    model = plain_model(policy)
    grammars = Grammars(tiny_tokenizer())
    episodes = sample_episodes(policy, grammars)

    expected = torch.cat([masked_logprobs(model, episode.turns[0], TEMPERATURE) for episode in episodes])
    scores = policy.score([episode_row(episode, grammars) for episode in episodes], TEMPERATURE, read)
    sampled = torch.tensor([logprob for episode in episodes for logprob in episode.logprobs])
    torch.testing.assert_close(sampled, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(scores.logprobs, expected, atol=1e-4, rtol=0)
    assert (sampled == 0).any() and not scores.entropy[sampled == 0].any()

    expected.mean().backward()
    (scores.logprobs.mean() + 0 * scores.entropy.sum()).backward()
    torch.testing.assert_close(gradients(policy.model), gradients(model), **GRADIENT_TOLERANCE)


def test_drafts_change_no_token_under_a_grammar(tiny):
    policy, grammars = make_policy(tiny()), Grammars(tiny_tokenizer())
    with_drafts, without = (sample_episodes(policy, grammars, draft_tokens=count) for count in (8, 0))
    assert [episode.ids for episode in with_drafts] == [episode.ids for episode in without]


def test_a_constrained_agent_trains_replays_and_resumes(cli, tiny, tmp_path):
    flags = [
        *agent_flags(tmp_path, tiny()),
        "--loss.beta=0.1",
        "--rollout.max_new_tokens=80",
        "--group=3",
        "--eval.every=0",
    ]
    write_agent(tmp_path, CONSTRAINED)
    run = tmp_path / "run"
    status, _, err = cli(*flags)
    assert status == 0, err
    assert cli("train", "--resume", "--out", run, "--steps=3")[0] == 0

    lines = [line for line in read_lines(run / "metrics.jsonl") if line["phase"] == "train"]
    assert [(line["dropped"], line["logprob_gap"] < 1e-3, line["grad_norm"] > 0) for line in lines] == [
        (0, True, True)
    ] * 3
    assert lines[0]["kl"] < 1e-6 < lines[0]["update_kl"] < 10  # so the reference and the probe have the masks too
    for episode in read_episodes(run / "episodes/train-000001.jsonl"):
        assert [(bool(turn.grammar), bool(turn.top_logprobs)) for turn in episode.all_turns].count((True, True)) == 3
    status, out, err = cli("replay", run, "--check")
    assert status == 0, out + err
