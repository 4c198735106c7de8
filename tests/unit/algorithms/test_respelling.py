"""A call that we read and servers don't is rewarded as it is, and taught as the template writes it."""

import json

import pytest
import transformers

from agentrl.algorithms.respelling import respell, respell_groups
from agentrl.chat.template import Chat
from agentrl.config.parsing import parse_config
from agentrl.engines.local.engine import LocalEngine
from agentrl.episode import Turn
from tests.helpers.chat import real_chat
from tests.helpers.episodes import ask, call, make_runner, play
from tests.helpers.files import STORED, read_lines, write_rows
from tests.helpers.models import plain_logprobs, tiny_tokenizer
from tests.helpers.runs import episodes_by_step

TASK = ask(answers=("42",))
ARGUMENTS = {"expression": "6*7"}
REGULAR = call("calculate_math", **ARGUMENTS)
ANSWER = "It is 42."


def tagged(*values):
    return f"<tool_call>\n{' '.join(map(json.dumps, values))}\n</tool_call>"


AS_STRING = tagged({"name": "calculate_math", "arguments": json.dumps(ARGUMENTS, indent=2)})


@pytest.fixture
def runner(builtin_tools):
    return make_runner(builtin_tools)


@pytest.mark.parametrize(
    ("sampled", "taught"),
    [
        (AS_STRING, REGULAR),
        (f"Let me see.\n{AS_STRING}\n{REGULAR}", f"Let me see.\n{REGULAR}\n{REGULAR}"),
        (tagged({"name": "calculate_math", "parameters": ARGUMENTS}), REGULAR),
        (tagged(*[{"name": "calculate_math", "arguments": ARGUMENTS}] * 2), f"{REGULAR}\n{REGULAR}"),
        (tagged({"name": "get_current_time"}), call("get_current_time")),
    ],
)
def test_it_equals_the_episode_in_which_the_model_wrote_the_regular_call(runner, sampled, taught):
    episode = respell(play(runner, [sampled, sampled, ANSWER], TASK), runner.chat)
    expected = play(runner, [taught, taught, ANSWER], TASK)
    if "time" not in taught:  # its result differs from call to call
        assert (episode.ids, episode.mask) == (expected.ids, expected.mask)
    assert [turn.output_ids for turn in episode.turns] == [turn.output_ids for turn in expected.turns]
    assert episode.is_aided


@pytest.mark.parametrize(
    "sampled",
    [REGULAR, REGULAR.replace(": ", ":"), f"{AS_STRING}<tool_call>oops</tool_call>", f"<think>{AS_STRING}</think>No."],
)
def test_what_servers_parse_or_we_cannot_stays_as_it_was_sampled(runner, sampled):
    episode = play(runner, [sampled, ANSWER], TASK)
    assert respell(episode, runner.chat) == episode


def test_other_syntaxes_with_json_arguments_are_respelled_too(builtin_tools):
    runner = make_runner(builtin_tools, real_chat("mistral_medium_3_5"))
    sampled, regular = [f"[TOOL_CALLS]calculate_math[ARGS]{json.dumps(a)}" for a in (json.dumps(ARGUMENTS), ARGUMENTS)]
    taught = respell(play(runner, [sampled, ANSWER], TASK), runner.chat)
    assert runner.chat.read(taught.turns[0]).text == regular


def test_only_what_is_reinforced_and_fits_the_context_is_respelled(runner):
    group = [play(runner, [text, ANSWER], TASK) for text in (AS_STRING, AS_STRING, AS_STRING, REGULAR)]
    advantages = [[[1.0, 1.0], [0.0, 0.0], [-1.0, -1.0], [1.0, 1.0]]]
    [taught], metrics = respell_groups([group], advantages, runner.chat, max_tokens=10**6)
    assert (taught[0].ids, taught[1:], metrics) == (group[3].ids, group[1:], {"respelled": 0.5})
    assert respell_groups([group], advantages, runner.chat, len(group[3].ids) - 1).groups == [group]


def test_a_default_run_rewards_string_arguments_and_learns_an_object(cli, tiny, tmp_path, monkeypatch):
    chat = Chat(tiny_tokenizer())

    async def generate(engine, ids, sampling):
        text = ANSWER if "<tool_response>" in chat.codec.decode(ids) else AS_STRING
        output = (*chat.codec.encode(text), chat.tokenizer.eos_token_id)
        return Turn(ids, output, (-1.0,) * len(output), "stop", 0)

    monkeypatch.setattr(LocalEngine, "generate", generate)
    data = write_rows(tmp_path / "tasks.jsonl", [{"question": "What is 6 times 7?", "answer": "42"}])
    flags = ["train", "--model", tiny(), "--data", data, "--steps=2", "--batch=1", "--eval.every=0"]
    run, control = tmp_path / "run", tmp_path / "control"
    status, _, err = cli(*flags, "--out", run)
    assert status == 0, err
    assert "logprob_gap is" not in err
    assert [(line["success"], line["respelled"]) for line in read_lines(run / "metrics.jsonl")] == [(1, 1)] * 2
    assert cli(*flags, "--out", control, "--loss.respell=false")[0] == 0

    sampled = episodes_by_step(run)[0][0]
    assert sampled.replies[0].text == AS_STRING
    regular = respell(sampled, chat)

    def log_odds_of_the_object(folder):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        as_object, as_string = (plain_logprobs(model, each.ids, each.positions).sum() for each in (regular, sampled))
        return as_object - as_string

    assert log_odds_of_the_object(run / "model") > log_odds_of_the_object(control / "model")


def test_a_stored_run_goes_on_without_it():
    assert parse_config([]).loss.respell
    assert not parse_config([], base=STORED / "v5-agent" / "config.yaml").loss.respell
