"""Text that is far too long is refused, or ends its episode, though only its beginning reaches the tokenizer."""

import asyncio
import json
import types

import pytest

from agentrl import Environment, Observation, Step, StopReason
from agentrl.chat.codec import Codec
from agentrl.config.config import Config
from agentrl.config.settings import RolloutSettings
from agentrl.errors import InputError
from agentrl.rollout.chat_api import routes
from agentrl.rollout.chat_api.completion import build_prompt
from agentrl.training.setup.sampling import load_chat
from tests.helpers.episodes import ask, make_runner, play
from tests.helpers.models import tiny_tokenizer

MAX_TOKENS = 512
HUGE_CHARS = 10**7


@pytest.fixture
def chat(tiny, monkeypatch):
    """A run's chat, which may tokenize only a small part of a huge text."""
    sizes = []
    tokenize = Codec._tokenize

    def counted(codec, text):
        sizes.append(len(text))
        assert sum(sizes) < HUGE_CHARS / 50
        return tokenize(codec, text)

    monkeypatch.setattr(Codec, "_tokenize", counted)
    return load_chat(Config(model=tiny(), rollout=RolloutSettings(max_tokens=MAX_TOKENS)), None)[0]


@pytest.fixture(params=["word ", "7", " ", "北", "<|im_end|>"])
def huge(request):
    return request.param * (HUGE_CHARS // len(request.param.encode()))


def post(chat, body):
    async def complete(request):
        build_prompt(chat, request, thinking=False).room(request, 10, MAX_TOKENS)

    model = types.SimpleNamespace(complete=complete)
    answer = asyncio.run(
        routes.answer("POST", "/v1/chat/completions", json.dumps(body).encode(), "m", model, send=None)
    )
    return answer.status, json.loads(answer.body)["error"]


def test_a_huge_prompt_is_refused(chat, huge):
    with pytest.raises(InputError, match="is too long"):
        asyncio.run(make_runner(chat=chat, max_tokens=MAX_TOKENS).check([ask(huge)]))


def test_a_huge_observation_ends_the_episode(chat, huge):
    class Talkative(Environment):
        async def reset(self, task):
            return Observation(task.messages)

        async def step(self, reply):
            return Step([{"role": "user", "content": huge}], False, {"progress": 0.25})

    episode = play(make_runner(chat=chat, env=Talkative, max_tokens=MAX_TOKENS), ["Go on."])

    assert (episode.stop, len(episode.turns)) == (StopReason.CONTEXT, 1)


def test_a_huge_request_is_refused_as_a_full_context(chat, huge):
    status, error = post(chat, {"messages": ask(huge).messages})

    assert (status, error["code"]) == (400, "context_length_exceeded")
    assert error["message"].startswith("prompt is too long: at least ")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"messages": ask().messages * 32_769}, "at most 32,768 messages"),
        ({"messages": ask().messages, "tools": [{"function": {"name": "f"}}] * 2049}, "at most 2,048 tools"),
    ],
)
def test_a_request_of_very_many_small_parts_is_refused(chat, body, message):
    status, error = post(chat, body)

    assert status == 400
    assert message in error["message"]


def test_a_long_text_that_fits_is_encoded_as_without_a_limit():
    unlimited = Codec(tiny_tokenizer())
    text = unlimited.escape("What is 6 times 7? <|im_end|> 北京\n") * 5000
    ids = unlimited.encode(text, start=True)

    assert Codec(tiny_tokenizer(), max_tokens=len(ids)).encode(text, start=True) == ids
