"""Puzzles from reasoning-gym."""

import ast
import re
from pathlib import Path

import pytest

from agentrl.config.parsing import parse_config
from agentrl.training.setup.env_classes import find_environment
from agentrl.training.setup.environments import open_env_tools
from tests.helpers.other_envs import play_one, require_package, tasks_of, train_one_step
from tests.helpers.recipes import refusal_before_loading

FEW = {"train_tasks": 2, "heldout_tasks": 2}


@pytest.fixture(scope="module", autouse=True)
def tools():
    require_package("reasoning_gym")
    with open_env_tools(parse_config(["--env=reasoning", "--tool.timeout=300"])) as tools:
        yield tools


@pytest.mark.parametrize("generator", ["chain_sum", "rearc", "knights_knaves", "simple_integration", "n_queens"])
def test_rewards_are_those_of_the_generators_own_scorer(tools, generator):
    import reasoning_gym

    dataset = reasoning_gym.create_dataset(generator, seed=0, size=2)
    task = tasks_of("reasoning", "train", generator=generator, **FEW)[0]
    assert task.messages[0]["content"] == dataset[0]["question"]

    right = dataset[0]["answer"]
    for answer in (right, f"{right} 1", "7"):
        episode = play_one("reasoning", task, [f"So: <answer>{answer}</answer>"], tools, generator=generator)
        assert episode.reward == dataset.score_answer(answer, dataset[0])
        assert episode.success == (episode.reward == 1)
        assert episode.success or answer != right


def test_a_composite_is_scored_by_each_puzzles_generator(tools):
    config = {"datasets": [{"name": name, "weight": 1, "config": {}} for name in ("leg_counting", "chain_sum")]}
    for task in tasks_of("reasoning", "heldout", generator="composite", config=config, heldout_tasks=4):
        answer = ast.literal_eval(task.extra["entry"])["answer"]
        assert play_one("reasoning", task, [answer], tools, generator="composite", config=config).success


def test_no_held_out_puzzle_is_trained_on():
    config = {"max_terms": 2, "max_digits": 1}  # so few puzzles that other seeds repeat them
    train, held_out = (
        {task.messages[0]["content"] for task in tasks_of("reasoning", split, config=config)}
        for split in ("train", "heldout")
    )
    assert len(train) > 50
    assert len(held_out) > 50
    assert not train & held_out


@pytest.mark.parametrize("generator", ["spiral_matrix", "countdown"])
def test_an_answer_is_not_run_as_code(tools, tmp_path, generator):
    task = tasks_of("reasoning", "train", generator=generator, **FEW)[0]
    code = f"open({str(tmp_path / 'made')!r}, 'w')"
    for answer in (code, f"sin({code!r})", f"2! + {code}"):
        episode = play_one("reasoning", task, [answer], tools, generator=generator)
        assert (episode.reward, episode.state["error"]) == (0, "the scorer would run this answer as code")
    assert not (tmp_path / "made").exists()


def test_every_scorer_that_evaluates_its_answer_is_guarded():
    import reasoning_gym

    evaluating = re.compile(r"\b(eval|exec|parse_expr|sympify)\(answer")
    files = Path(reasoning_gym.__file__).parent.rglob("*.py")
    found = {file.stem for file in files if evaluating.search(file.read_text())}
    assert found == find_environment("reasoning").module.EVALUATING


def test_an_answer_that_takes_for_ever_scores_zero():
    task = tasks_of("reasoning", "train", generator="countdown", **FEW)[0]
    with open_env_tools(parse_config(["--env=reasoning", "--tool.timeout=1"])) as tools:
        episode = play_one("reasoning", task, ["9**9**9"], tools, generator="countdown")
    assert (episode.reward, episode.state["error"]) == (0, "timed out after 1 seconds")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env_args.generator leg_count", "has no generator leg_count. The closest are: leg_counting"),
        ("--env_args.system_prompt defualt", "system_prompt is a sentence, or one of"),
        ("--config reasoning --env_args.generator gcd", "it has no min_terms (--env_args.config replaces a recipe's)"),
        ("--env_args.config {terms:2}", "It takes: min_terms, max_terms"),
        ('--env_args.config {"seed":2}', "the splits set the config's seed and size"),
        ("--data test", "the splits are train and heldout, not test"),
    ],
)
def test_bad_settings_are_refused(cli, monkeypatch, tiny, tmp_path, flags, message):
    assert message in refusal_before_loading(cli, monkeypatch, tiny(), tmp_path, f"--env reasoning {flags}")


def test_the_recipe_trains(cli, terse, tmp_path):
    flags = ["--env_args.train_tasks=8", "--warm_start.steps=1", "--tool.workers=1"]
    _, episodes = train_one_step(cli, tmp_path, terse, "reasoning", *flags)
    assert all("score" in episode.rewards and "error" not in episode.state for episode in episodes)
