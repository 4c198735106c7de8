"""Reward models: a real classifier, and tiny ones with a real chat template."""

import json
from pathlib import Path

import pytest
import transformers

from agentrl.errors import InputError
from tests.helpers.episodes import ask, make_runner, play
from tests.helpers.models import real_template, tiny_tokenizer
from tests.helpers.rewards import GOLD, reward_model

CLASSIFIER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUESTION = "Why is the sky blue?"
GOOD_ANSWER = "The sky is blue because air scatters blue light the most."
MIDDLING_ANSWER = "The sea is blue too."
BAD_ANSWER = "I like trains."

OWN_CODE = """
import types, torch, transformers

class OwnConfig(transformers.LlamaConfig):
    model_type = "own_reward"

class OwnModel(transformers.LlamaPreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model, self.score = transformers.LlamaModel(config), torch.nn.Linear(config.hidden_size, 1, bias=False)
        self.post_init()

    def forward(self, **inputs):
        return types.SimpleNamespace(logits=self.score(self.model(**inputs).last_hidden_state)[:, -1])
"""


def test_a_real_classifier_scores_open_ended_answers():
    runner = make_runner(max_tokens=9000)
    episodes = [
        play(runner, [GOOD_ANSWER], ask(QUESTION)),
        play(runner, ["42"], ask(**GOLD)),  # not open-ended
        play(runner, [BAD_ANSWER], ask(QUESTION)),
        play(runner, [MIDDLING_ANSWER], ask(QUESTION)),
    ]
    scores = reward_model(CLASSIFIER, batch=2, offload=True)(episodes)

    tokenizer = transformers.AutoTokenizer.from_pretrained(CLASSIFIER)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(CLASSIFIER)
    middling = model(**tokenizer(QUESTION, MIDDLING_ANSWER, return_tensors="pt")).logits.item()
    assert -5 < middling < 5
    assert scores == [5, None, -5, pytest.approx(middling, abs=1e-4)]


def test_a_real_classifier_still_reads_the_answer_after_a_prompt_that_is_too_long():
    runner = make_runner(max_tokens=9000)
    task = ask("and so on " * 600 + QUESTION)
    episodes = [play(runner, [GOOD_ANSWER], task), play(runner, [BAD_ANSWER], task)]

    good, bad = reward_model(CLASSIFIER)(episodes)
    assert good > bad


def save_classifier(tiny, folder, pad_token):
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = pad_token
    tokenizer.chat_template = Path(real_template("qwen2_5")).read_text()
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tiny(), num_labels=1)
    model.config.pad_token_id = tokenizer.pad_token_id
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


@pytest.mark.parametrize("pad_token", [None, "<|endoftext|>"])
def test_a_reward_model_with_a_chat_template_reads_the_conversation_through_it(tiny, tmp_path, pad_token):
    model, tokenizer = save_classifier(tiny, tmp_path, pad_token)
    episodes = [play(make_runner(), [answer]) for answer in ("Short.", "A longer answer than the other.")]

    expected = []
    for episode in episodes:
        inputs = tokenizer.apply_chat_template(list(episode.messages), return_tensors="pt")
        expected.append(model(**inputs).logits.item())
    assert reward_model(tmp_path)(episodes) == pytest.approx(expected, abs=1e-5)


def test_a_reward_models_own_code_runs_only_behind_the_trust_flag(tiny, tmp_path):
    save_classifier(tiny, tmp_path, pad_token=None)
    episodes = [play(make_runner(), ["Hello."])]
    expected = reward_model(tmp_path)(episodes)

    (tmp_path / "own.py").write_text(OWN_CODE)
    config = json.loads((tmp_path / "config.json").read_text())
    config["model_type"] = "own_reward"
    config["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}
    (tmp_path / "config.json").write_text(json.dumps(config))

    with pytest.raises(InputError, match=r"--reward\.trust_remote_code"):
        reward_model(tmp_path)
    assert reward_model(tmp_path, trust_remote_code=True)(episodes) == pytest.approx(expected)
