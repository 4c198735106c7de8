"""Reading settings from flags and recipes."""

from dataclasses import dataclass, field
from typing import Any

import pytest
import yaml

from agentrl.config.config import Config, all_settings
from agentrl.config.parsing import parse_config, parse_settings
from agentrl.errors import InputError
from tests.helpers.files import ROOT, STORED


def write_recipe(folder, text):
    path = folder / "r.yaml"
    path.write_text(text)
    return str(path)


@pytest.mark.parametrize("recipe", sorted(path.stem for path in ROOT.glob("trainer/*.yaml")))
def test_every_recipe_loads_and_only_the_default_equals_no_recipe(recipe):
    config = parse_config(["--config", recipe])
    if recipe == "default":
        assert config == Config()
    else:
        assert config != Config()


def test_the_minimind_recipe_has_miniminds_settings():
    config = parse_config(["--config", "minimind"])
    assert config.batch == 2
    assert config.group == 4
    assert config.optim.lr == 3e-7
    assert config.optim.final_lr_ratio == 0.1
    assert config.loss.beta == 0.1
    assert config.loss.average == "episodes"
    assert config.rollout.max_new_tokens == 768
    assert config.rollout.max_tokens == 2500
    assert config.reward.model == "internlm/internlm2-1_8b-reward"
    assert config.reward.trust_remote_code is False


def test_flags_win_over_the_recipe_wherever_they_stand(tmp_path):
    text = "steps: 5\ntools: mine\noptim: {lr: 1e-5, epochs: 2}\nloss.beta: 1\nreward: {weights: {calls: 3}}"
    recipe = write_recipe(tmp_path, text)
    config = parse_config(["--optim.lr", "2e-5", "--config", recipe, "--reward.weights.answer=2"])
    assert config.steps == 5
    assert config.optim.lr == 2e-5
    assert config.optim.epochs == 2
    assert config.loss.beta == 1
    assert config.tools == ["mine"]
    assert config.reward.weights == {"calls": 3, "answer": 2}


def test_a_repeated_flag_adds_up():
    assert parse_config(["--tools", "a", "--tools=b"]).tools == ["a", "b"]


def test_a_switch_needs_no_value_but_takes_one():
    config = parse_config(["--debug", "--resume"])
    assert config.debug
    assert config.resume
    assert not parse_config(["--debug", "false"]).debug


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--optim.lrr 1", "unknown setting optim.lrr. Did you mean optim.lr?"),
        ("--step 1", "unknown setting step. Did you mean steps?"),
        ("--lr 1", "Did you mean critic.lr or optim.lr or warm_start.lr?"),
        ("--steps many", 'setting "steps": expected int'),
        ("--steps -1", "steps must be at least 0"),
        ("--steps null", "steps"),
        ("--steps", "--steps"),
        ("--engine tgi", "engine"),
        ("--rollout.temperature 0", "must be above 0"),
        ("--optim.lr .nan", "finite"),
        ("--reward.weights.answer .inf", "reward.weights.answer must be a finite number"),
        ("--out=", "out"),
        ("--config nothing", "there is no file nothing. Built in: battle, battle_gpu, bfcl, cispo, dapo"),
        ("--sglang.url http://127.0.0.1:1", "--engine sglang"),
        ("stray", "stray"),
    ],
)
def test_a_bad_flag_is_named(flags, message):
    with pytest.raises(InputError) as caught:
        parse_config(flags.split())
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optim: {learning_rate: 1}", "r.yaml: unknown setting optim.learning_rate"),
        ("optim: 3", "It is a section"),
        ("steps: [", "not valid YAML"),
        ("steps: 1\nsteps: 2", "r.yaml:2: not valid YAML: steps appears twice"),
        ("- steps", "a recipe holds settings"),
        ("steps: 1.5", "steps"),
        ("steps:", "steps"),
    ],
)
def test_a_bad_recipe_is_named(tmp_path, text, message):
    recipe = write_recipe(tmp_path, text)
    with pytest.raises(InputError, match=message):
        parse_config(["--config", recipe])


@dataclass(frozen=True)
class Entry:
    name: str
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class WithMappings:
    options: dict[str, Any] = field(default_factory=dict)
    entries: list[Entry] = field(default_factory=list)


def test_any_mapping_setting_takes_keys_of_the_users_choice(tmp_path):
    text = "options: {size: 3, nested: {deep: [1]}}\nentries: [{name: a, options: {size: 4}}, {name: b}]"
    flags = ["--config", write_recipe(tmp_path, text), "--options.size", "5", "--options.colour=red"]
    config = parse_settings(WithMappings, flags, "test")
    assert config.options == {"size": 5, "nested": {"deep": [1]}, "colour": "red"}
    assert config.entries == [Entry("a", {"size": 4}), Entry("b")]


# The config.yaml of a run of the release. It has every setting, at its default except for these.
RELEASE_CONFIG = STORED / "v3" / "config.yaml"
DEFAULTS_THAT_THE_RUN_CHANGED = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "steps": 13,
    "batch": 24,
    "group": 8,
    "rollout.max_new_tokens": 96,
    "battle.attempts": 1,
    "battle.shaping": 0.0,
    "loss.beta": 0.0,
    "lora.rank": 16,
    "warm_start.steps": 8,
    "warm_start.batch": 7,
    "eval.limit": None,
    "checkpoint.every": 5,
    "checkpoint.keep": 3,
}


def by_dotted_name(recipe):
    values = {}
    for name, value in recipe.items():
        if value and isinstance(value, dict):
            values.update({f"{name}.{key}": inner for key, inner in value.items()})
        else:
            values[name] = value
    return values


def release_values():
    """Without those that the changelog says are gone."""
    values = by_dotted_name(yaml.safe_load(RELEASE_CONFIG.read_text()))
    gone = values.keys() - {setting.name for setting in all_settings(Config())}
    assert [name for name in gone if f"`{name}`" not in (ROOT / "CHANGELOG.md").read_text()] == []
    return {name: value for name, value in values.items() if name not in gone}


def test_every_setting_of_the_release_keeps_its_name_and_its_default_in_the_smollm2_recipe():
    expected = release_values() | DEFAULTS_THAT_THE_RUN_CHANGED | {"loss.advantage": "group"}
    defaults = {setting.name: setting.value for setting in all_settings(parse_config(["--config=smollm2"]))}
    for name, default in expected.items():
        assert defaults[name] == default, name
        assert type(defaults[name]) is type(default), name


def test_the_releases_config_is_read_and_written_back_as_it_was():
    stored = release_values() | {"loss.advantage": "group"}  # which unset meant
    written = by_dotted_name(parse_config([], base=RELEASE_CONFIG).as_recipe())
    assert [(name, value) for name, value in written.items() if name in stored] == list(stored.items())


def test_every_setting_of_the_release_keeps_its_flag():
    flags = ["--tools=a", "--track=wandb", "--reward.functions=b"]  # each of these takes an item, not a list
    expected = release_values() | {"tools": ["a"], "track": ["wandb"], "reward.functions": ["b"]}
    for name, value in release_values().items():
        if value == expected[name]:
            flags.append(f"--{name}={'null' if value is None else value}")

    parsed = by_dotted_name(parse_config(flags).as_recipe())
    assert {name: parsed[name] for name in expected} == expected


@pytest.mark.parametrize("text", ["", "\n", "# steps: 3\n"])
def test_an_empty_recipe_is_refused(tmp_path, text):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(InputError, match=r"recipe\.yaml is empty"):
        parse_config(["--config", str(tmp_path / "recipe.yaml")])
