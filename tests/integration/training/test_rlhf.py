"""RLHF with a real reward model, which is downloaded."""

import pytest
import torch
import transformers

from agentrl.config.settings import RewardSettings
from agentrl.rollout.rewards.model import RewardModel
from agentrl.runs.episodes import read_stored
from agentrl.runs.records import episode_file
from tests.helpers.episodes import ask, make_runner, play
from tests.helpers.recipes import metric_lines, refusal_before_loading

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def naive_scores(episodes):
    """The classifier's log-odds that each reply is positive, clipped to ±5."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SST2)
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(SST2)
    scores = []
    for episode in episodes:
        inputs = tokenizer([episode.task.messages[0]["content"]], [episode.answer], return_tensors="pt")
        negative, positive = classifier(**inputs).logits[0]
        scores.append((positive - negative).clamp(-5, 5).item())
    return scores


def test_rlhf_pays_the_weighted_score_or_minus_one(cli, tiny, tmp_path):
    run = tmp_path / "run"
    flags = ["--config=rlhf", "--model", tiny(), "--steps=2", "--batch=32", "--eval.every=1", "--eval.limit=2"]
    status, _, err = cli("train", *flags, "--reward.weights.model=2", "--out", run)
    assert status == 0, err
    assert err.count("Sample episode") == 5
    assert len(metric_lines(run, "eval")) == 3

    episodes = []
    for step in (1, 2):
        episodes += [stored.episode for stored in read_stored(episode_file(run, "train", step))]
    assert {episode.reward for episode in episodes if episode.stop != "done"} == {-1}

    finished = [episode for episode in episodes if episode.stop == "done"]
    assert finished
    expected = [2 * score for score in naive_scores(finished)]
    assert [episode.reward for episode in finished] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("words", [5, 400])
def test_a_long_prompt_gives_way_to_the_reply(words):
    reply = "first " + "good " * words
    episode = play(make_runner(max_tokens=9000, max_new_tokens=3000), [reply], ask("so " * 900))
    model = RewardModel(RewardSettings(model=SST2), torch.device("cpu"), torch.float32)
    [ids] = model._encode([episode])["input_ids"]
    assert len(ids) == 512
    assert model._tokenizer.decode(ids).endswith(reply + "[SEP]")


def test_a_reward_model_that_fails_stops_the_run_and_scores_nothing(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(RewardModel, "_score", lambda *_: 1 / 0)
    run = tmp_path / "run"
    status, _, err = cli("train", "--config=rlhf", "--model", tiny(), "--batch=64", "--eval.every=0", "--out", run)
    assert status == 1, err
    assert "model failed twice" in err
    assert not (run / "episodes").exists()


def test_a_critic_with_another_tokenizer_is_refused_before_the_model_loads(cli, tiny, tmp_path, monkeypatch):
    flags = f"--config ppo --critic.model {SST2}"
    assert "same tokenizer" in refusal_before_loading(cli, monkeypatch, tiny(), tmp_path, flags)


def test_rows_with_answers_are_refused_before_the_model_loads(cli, tiny, tmp_path, monkeypatch):
    rows = [{"question": "1+1?", "answer": "2"}]
    assert "only open prompts" in refusal_before_loading(cli, monkeypatch, tiny(), tmp_path, "--config rlhf", rows)
