import asyncio
import json
import shutil

import pytest
import torch

from agentrl.chat.codec import Codec
from agentrl.chat.loading import load_tokenizer
from agentrl.config.settings import ComputeSettings
from agentrl.engines.clients.interface import LlmContextFull, LlmRequest
from agentrl.engines.clients.local import LocalLlm
from agentrl.model.loading import load_model
from tests.helpers.models import plain_logprobs

NO_SYSTEM_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
    "{{ m.content }}<|im_end|>{% endfor %}"
)
MESSAGES = [{"role": "system", "content": "Judge."}, {"role": "user", "content": "Good?"}]
SCORE = {"type": "number", "minimum": 0, "maximum": 1}


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny(), tmp_path_factory.mktemp("judge") / "model")
    (folder / "chat_template.jinja").write_text(NO_SYSTEM_TEMPLATE)
    return str(folder)


def complete(folder, messages, **fields):
    llm = LocalLlm(folder, ComputeSettings(device="cpu"), concurrency=2)
    return asyncio.run(llm.complete(LlmRequest(messages, 0.0, 5, **fields)))


def test_a_number_is_the_mean_under_the_models_probabilities(folder):
    answer = complete(folder, MESSAGES, schema={"type": "object", "properties": {"score": SCORE}})

    codec = Codec(load_tokenizer(folder))
    model = load_model(folder, torch.float32)
    prompt = codec.encode('Judge.\n\nGood?<|im_end|>{"score":', start=True)
    values = torch.linspace(0, 1, 11)
    logprobs = []
    for value in values:
        ids = prompt + codec.encode(f" {value:.1f}")
        logprobs.append(plain_logprobs(model, ids, range(len(prompt), len(ids))).sum().item())
    expected = float(torch.tensor(logprobs).softmax(0) @ values)
    assert json.loads(answer.reply.content) == {"score": pytest.approx(expected, abs=1e-3)}


def test_a_verdicts_prompt_is_computed_once(folder):
    llm = LocalLlm(folder, ComputeSettings(device="cpu"), concurrency=2)
    messages = [{"role": "user", "content": "ß" * 500}]
    schema = {"type": "object", "properties": {"reason": {"type": "string"}, "score": SCORE}}
    computed = []
    llm._policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: computed.append(ids[0].numel()))

    asyncio.run(llm.complete(LlmRequest(messages, 0.0, 5, schema=schema)))
    assert 0 < sum(computed) - len(llm._encode(llm._prompt(messages))) < 100


def test_a_request_that_is_too_long_is_refused_and_not_truncated(folder):
    with pytest.raises(LlmContextFull, match="takes 4096 tokens"):
        complete(folder, [{"role": "user", "content": "ß" * 4096}])


@pytest.mark.parametrize(
    ("opener", "written", "said"),
    [
        ("", "It is 58.</think>\nHelp?", "Help?"),
        ("<think>\n", "It is 58.</think>\nHelp?", "Help?"),
        ("<think>\n", "It is 58.", ""),
        ("[THINK]", "It is 58.[/THINK]Help?", "Help?"),
    ],
)
def test_reasoning_is_no_part_of_the_content(folder, monkeypatch, opener, written, said):
    monkeypatch.setattr(LocalLlm, "_prompt", lambda self, messages: f"Speak.{opener}")
    monkeypatch.setattr(LocalLlm, "_decode", lambda self, ids: written)  # a random model writes no tags
    reply = complete(folder, MESSAGES).reply
    assert (reply.content, reply.reasoning) == (said, "It is 58.")


def test_a_forced_call_fits_its_tool_even_from_a_random_model(tiny):
    parameters = {"properties": {"side": {"enum": ["up", "down"]}}, "required": ["side"], "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": name, "parameters": parameters}} for name in ("push", "pull")]
    llm = LocalLlm(tiny(), ComputeSettings(device="cpu"), concurrency=2)

    answer = asyncio.run(llm.complete(LlmRequest(MESSAGES, 1.0, 200, tools, must_call="pull")))

    [call] = answer.reply.calls
    assert (call.name, call.error, answer.cut_off) == ("pull", None, False)
    assert call.arguments in ({"side": "up"}, {"side": "down"})
