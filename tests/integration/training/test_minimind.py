"""The minimind recipe: a policy with its own code, and InternLM2's reward model."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

from agentrl.config.settings import ComputeSettings, LoraSettings
from agentrl.model.policy import Policy, Row
from tests.helpers import minimind_class
from tests.helpers.episodes import ask, make_runner, play
from tests.helpers.files import ROOT, read_lines
from tests.helpers.models import minimind, plain_logprobs
from tests.helpers.processes import require
from tests.helpers.rewards import reward_model

ANSWERS = ["The Work is licensed  under this License.", "天空是蓝色的 🦊\n\n 7 copies", "No"]


@pytest.fixture(scope="module")
def internlm2(tmp_path_factory):
    """The folder of a tiny InternLM2 reward model, some episodes, and what its own `get_score` gives them."""
    packages = ROOT / ".venv-transformers4"
    require(packages.is_dir(), "needs transformers 4 and InternLM2's code, which make test-all installs")
    folder = tmp_path_factory.mktemp("internlm2")
    episodes = [play(make_runner(), [answer], ask("Why is the sky blue?")) for answer in ANSWERS]

    result = subprocess.run(
        [sys.executable, "-P", ROOT / "tests/helpers/internlm2_reference.py", folder],
        input=json.dumps([episode.messages for episode in episodes]),
        env=os.environ | {"PYTHONPATH": str(packages)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return folder, episodes, json.loads(result.stdout)


def save_own_class(folder, **fields):
    torch.manual_seed(0)
    config = minimind_class.MiniMindConfig(initializer_range=0.1, **fields)
    config.auto_map = {"AutoConfig": "own.MiniMindConfig", "AutoModelForCausalLM": "own.MiniMindForCausalLM"}
    model = minimind_class.MiniMindForCausalLM(config).eval()
    model.save_pretrained(folder)
    shutil.copy(minimind_class.__file__, folder / "own.py")
    minimind().save_pretrained(folder)
    return model


@pytest.mark.parametrize("batch", [1, 8])
def test_our_score_is_that_of_internlm2s_own_get_score(internlm2, batch):
    folder, episodes, own_scores = internlm2
    assert len({round(score, 2) for score in own_scores}) == len(ANSWERS)
    assert reward_model(folder, batch=batch)(episodes) == pytest.approx(own_scores, abs=1e-4)


@pytest.mark.parametrize(
    ("fields", "trained_as"),
    [({}, "qwen3"), ({"qk_norm": False}, "llama"), ({"residual_scale": 0.5}, "minimind")],
)
def test_it_is_trained_as_a_stock_model_only_where_that_equals_its_own_code(tmp_path, fields, trained_as):
    own = save_own_class(tmp_path, **fields)
    policy = Policy(str(tmp_path), LoraSettings(), ComputeSettings(device="cpu"), trust_remote_code=True)
    assert policy.config.model_type == trained_as
    assert policy.uses_tree == (trained_as != "minimind")

    row = Row(tuple(range(50, 90)), range(1, 40))
    expected = plain_logprobs(own, row.ids, row.positions)
    torch.testing.assert_close(policy.score([row]).logprobs, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("fields", [{}, {"residual_scale": 0.5}], ids=["stock", "edited"])
def test_the_recipe_trains_and_resumes_but_only_behind_the_trust_flag(cli, internlm2, tmp_path, fields):
    save_own_class(tmp_path / "model", **fields)
    flags = ["train", "--config=minimind", f"--model={tmp_path}/model", f"--reward.model={internlm2[0]}"]
    flags += [f"--out={tmp_path}/run", "--env=chat", "--rollout.max_new_tokens=6", "--eval.every=0"]

    status, _, errors = cli(*flags)
    assert status == 2
    assert "pass --trust_remote_code" in errors

    for more in (["--steps=1"], ["--steps=2", "--resume"]):
        status, _, errors = cli(*flags, "--trust_remote_code", "--compute.device=cpu", *more)
        assert status == 0, errors
    lines = read_lines(tmp_path / "run/metrics.jsonl")
    assert [line["step"] for line in lines] == [1, 2]
    for line in lines:
        assert line["reward/model"] != 0
        assert line["logprob_gap"] < 1e-3
