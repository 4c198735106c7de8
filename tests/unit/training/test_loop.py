"""Training from end to end, on tiny models."""

import dataclasses
from statistics import fmean

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from agentrl.config.parsing import parse_config
from agentrl.model.loading import load_model
from agentrl.runs.episodes import read_episodes
from tests.helpers.files import read_lines
from tests.helpers.models import make_policy, plain_logprobs, plain_model
from tests.helpers.runs import toy_flags

TRAIN_KEYS = {"reward", "loss", "kl", "grad_norm", "logprob_gap", "tokens_flat", "tokens_computed", "seconds"}


def test_the_tools_environment_fills_the_run_folder(cli, tiny, tmp_path):
    run = tmp_path / "run"
    flags = "--steps 3 --batch 2 --group 3 --warm_start.steps 2 --eval.every 2 --eval.limit 4 --checkpoint.every 2"
    flags += " --config cispo --rollout.max_new_tokens 96"
    status, out, err = cli(
        "train", "--model", tiny(), "--out", run, *flags.split(), "--loss.beta=0.1", "--compute.device=cpu"
    )
    assert status == 0, err
    lines = read_lines(run / "metrics.jsonl")
    order = "warm_start 1, warm_start 2, eval 0, train 1, train 2, eval 2, train 3, eval 3"
    assert ", ".join(f"{line['phase']} {line['step']}" for line in lines) == order
    assert lines[1]["loss"] < lines[0]["loss"]
    assert {"answer_accuracy", "call_accuracy"} <= lines[2].keys()
    for line in (line for line in lines if line["phase"] == "train"):
        assert TRAIN_KEYS | {"reward/success", "reward/progress", "update_kl", "lr"} <= line.keys()
        assert line["logprob_gap"] < 1e-3
        episodes = list(read_episodes(run / f"episodes/train-{line['step']:06d}.jsonl"))
        assert fmean(episode.reward for episode in episodes) == line["reward"]
        assert sum(len(episode.ids) - 1 for episode in episodes) == line["tokens_flat"] > 2 * line["tokens_computed"]
        assert {turn.policy_version for episode in episodes for turn in episode.turns} == {line["step"] - 1}
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["000000-warm-000002", "000002", "000003"]
    state = load_file(run / "checkpoints/000002/trainer/state.safetensors")
    assert {key.split("/")[0] for key in state} == {"adam", "reference", "step_size", "guard", "good"}
    assert "<tool_call>" in transformers.AutoTokenizer.from_pretrained(run / "model").chat_template
    assert all(part in out for part in ("Mean reward", "held-out tasks", "Sample episode", str(run / "model")))
    assert "warm_start" in err


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("llama", "--config=cispo"),
        ("llama", "--optim.lr=auto --batch=16 --group=2"),
        ("llama", "--lora.rank=0 --optim.lr=0.003 --loss.name=grpo --optim.epochs=2 --rollout.temperature=1.3"),
        ("moe", "--loss.beta=0.01 --compute.activation_checkpointing=true"),
        ("convolution", ""),
    ],
)
def test_rl_raises_the_reward_and_the_sampler_follows_the_weights(cli, tiny, tmp_path, kind, flags):
    status, _, err = cli(*toy_flags(tmp_path, tiny(kind), 40), "--group=8", "--eval.every=0", *flags.split())
    assert status == 0, err
    lines = read_lines(tmp_path / "run/metrics.jsonl")
    assert [line["phase"] for line in lines] == ["train"] * 40
    assert fmean(line["reward"] for line in lines[-3:]) > fmean(line["reward"] for line in lines[:3]) + 0.1
    assert max(line["logprob_gap"] for line in lines) < 1e-3


@pytest.mark.parametrize("rank", [0, 4])
def test_the_result_loads_with_plain_transformers_and_is_the_policy_that_was_evaluated(cli, tiny, tmp_path, rank):
    assert cli(*toy_flags(tmp_path, tiny()), f"--lora.rank={rank}")[0] == 0
    episode = next(read_episodes(tmp_path / "run/episodes/eval-000003.jsonl"))
    loaders = [transformers.AutoModelForCausalLM] + [peft.AutoPeftModelForCausalLM] * bool(rank)
    for model in (loader.from_pretrained(tmp_path / "run/model") for loader in loaders):
        assert plain_logprobs(model, episode.ids, episode.positions).tolist() == pytest.approx(
            episode.logprobs, abs=1e-4
        )
    untrained = plain_logprobs(load_model(tiny(), torch.float32), episode.ids, episode.positions)
    assert untrained.tolist() != pytest.approx(episode.logprobs, abs=1e-2)


@pytest.mark.parametrize("kind", ["llama", "moe", "mixtral", "gpt2"])
def test_a_result_can_be_trained_further_and_still_loads(tiny, tmp_path, kind):
    source = tiny(kind)
    for folder in (tmp_path / "first", tmp_path / "second"):
        policy = make_policy(source)
        policy.save(folder)
        source = str(folder)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
        actual, expected = (plain_logprobs(model, range(9), range(1, 9)) for model in (loaded, plain_model(policy)))
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_config_yaml_repeats_the_run(cli, tiny, tmp_path):
    flags = toy_flags(tmp_path, tiny())
    assert cli(*flags)[0] == 0
    stored = tmp_path / "run/config.yaml"
    assert parse_config(["--config", str(stored)]) == dataclasses.replace(parse_config(flags[1:]), out=None)
    assert cli("train", "--config", stored, "--out", tmp_path / "again")[0] == 0
    assert cli("train", "--config", stored, "--out", tmp_path / "other", "--seed=1")[0] == 0
    first, again, other = (
        (tmp_path / run / "model/adapter_model.safetensors").read_bytes() for run in ("run", "again", "other")
    )
    assert first == again != other


def test_a_failure_in_mid_run_exits_1_and_keeps_the_weights(cli, tiny, tmp_path):
    flags = [flag for flag in toy_flags(tmp_path, tiny(), 5) if not flag.startswith("--eval.data")]
    env = tmp_path / "toy.py"
    env.write_text(
        env.read_text().replace("return [sum", "assert episodes[0].turns[0].policy_version < 2\n    return [sum")
    )
    status, _, err = cli(*flags)
    assert status == 1
    assert "8 of 8 episodes failed" in err
    assert "low_ids failed" in err
    assert "no evaluation" in err
    assert f"{env}:5" in err
    assert len(read_lines(tmp_path / "run/metrics.jsonl")) == 2
    assert (tmp_path / "run/checkpoints/000002/adapter_model.safetensors").is_file()
