"""What a run does when it is told nothing, and what a stored run keeps."""

import pytest
import yaml

from agentrl.config.config import Config
from agentrl.config.parsing import parse_config
from agentrl.config.upgrade import MINIMIND_TERMS
from agentrl.errors import InputError
from tests.helpers.files import STORED
from tests.helpers.recipes import refusal_before_loading


@pytest.mark.parametrize("flags", [[], ["--env=tools"], ["--data=train"], ["--config=default"]])
def test_the_demo_is_the_defaults(flags):
    assert parse_config(flags) == Config()


def test_an_environment_brings_no_recipe():
    assert parse_config(["--env=support"]) == Config(env="support")


@pytest.mark.parametrize(
    ("flags", "steps"),
    [
        ("", 0),
        ("--warm_start.data=a.jsonl", 8),
        ("--warm_start.steps=3", 3),
        ("--warm_start.data=a --warm_start.steps=0", 0),
    ],
)
def test_supervised_steps_are_taken_only_if_asked_for(flags, steps):
    assert parse_config(flags.split()).warm_start.num_steps == steps


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", ("best", 2, 8, 24)),
        ("--group=4", ("best", 4, 16, 24)),
        ("--loss.advantage=group", ("group", 8, 8, 0)),
        ("--config=cispo --group=2", ("group", 2, 2, 0)),
        ("--loss.name=grpo", ("group", 8, 8, 0)),
        ("--loss.name=ppo", ("gae", 8, 8, 0)),
        ("--loss.credit=turn", ("group", 8, 8, 0)),
        ("--curriculum.refill=1", ("group", 8, 8, 0)),
        ("--teacher.model=m", ("group", 8, 8, 0)),
        ("--judge.model=m --judge.rubric=r --judge.mode=rank", ("group", 8, 8, 0)),
    ],
)
def test_the_advantage_and_its_groups(flags, expected):
    config = parse_config(flags.split())
    assert (config.advantage, config.group, config.max_group, config.search) == expected


@pytest.mark.parametrize("flags", ["--optim.lr=fast", "--optim.lr=-1", "--optim.target_kl=null", "--optim.target_kl=0"])
def test_a_bad_step_size_is_refused(flags):
    with pytest.raises(InputError, match="optim"):
        parse_config([flags])


def test_own_tools_without_data_are_refused(cli, tiny, tmp_path, monkeypatch):
    (tmp_path / "recipe.yaml").write_text("tools: python")
    for flags in ("--tools=python", f"--config={tmp_path}/recipe.yaml"):
        assert "Pass --data FILE" in refusal_before_loading(cli, monkeypatch, tiny(), tmp_path, flags)


@pytest.mark.parametrize("version", ["v1", "v2", "v3"])
def test_a_stored_run_keeps_its_objective_its_rates_and_its_reward(version):
    stored = STORED / version / "config.yaml"
    config = parse_config([], base=stored)
    assert (config.advantage, config.max_group, config.search) == ("group", config.group, 0)
    assert (config.optim.lr, config.reward.terms, config.reward.clip) == (2.5e-4, MINIMIND_TERMS, 3)
    assert not config.curriculum.row_hints
    assert parse_config([f"--config={stored}"]) == config


def test_a_stored_mix_keeps_the_reward_of_each_environment(tmp_path):
    recipe = yaml.safe_load((STORED / "v3/config.yaml").read_text()) | {"mix": [{"env": "tools"}, {"env": "todo"}]}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(recipe))
    (tmp_path / "run.json").touch()
    config = parse_config([], base=tmp_path / "config.yaml")
    assert ([source.terms for source in config.mix], config.reward.terms) == ([MINIMIND_TERMS, None], None)


def test_a_stored_run_keeps_the_values_of_settings_that_were_merged(tmp_path):
    recipe = yaml.safe_load((STORED / "v3-auto/config.yaml").read_text())
    recipe["parallel"]["offload_optimizer"] = recipe["reward"]["offload"] = True
    recipe["judge"] |= {"url": "http://127.0.0.1/v1", "model": "judge", "retries": 9, "timeout": 7.0}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(recipe))
    (tmp_path / "run.json").touch()
    config = parse_config([], base=tmp_path / "config.yaml")
    assert (config.compute.offload, config.api.retries, config.api.timeout) == (["optimizer", "reward_model"], 9, 7)

    with pytest.raises(InputError, match=r"judge.retries is no longer a setting. Use --api.retries"):
        parse_config(["--judge.retries=1"])
