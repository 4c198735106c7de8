"""Environments with settings, tasks and a notion of success of their own, in files, modules and packages."""

import json
import sys

import pytest
import yaml

from agentrl.config.parsing import parse_config
from agentrl.errors import InputError
from agentrl.runs.episodes import read_episodes
from agentrl.training.curriculum import read_pools, tasks_to_check
from agentrl.training.setup.env_args import constructor_arguments
from agentrl.training.setup.env_classes import load_environment
from tests.helpers.files import read_lines

ENV = """
from __future__ import annotations
import itertools, random
from pathlib import Path
from typing import Literal
from agentrl import Environment, Observation, Step, Task

def liking(episode):
    return {"odd": episode.turns[0].output_ids[0] % 2, "constant": 1}

class Quiz(Environment):
    rewards = (liking,)

    def __init__(self, tools=(), *, folder: Path, code: str = "", limit=20, ids: list[int] | None = None,
                 mode: Literal["easy", "hard"] = "easy"):
        self.code = code

    def load_tasks(self, split):
        if split == "endless":
            yield from ({"question": f"{random.random()}"} for _ in itertools.count())
        if split == "unstorable":
            yield Task("a", ({"role": "user", "content": "Hi"},), extra={"file": Path()})
        if split in ("train", "heldout"):
            for number in range(4):
                yield Task(f"{split}-{number}", ({"role": "user", "content": f"{split} {self.code} {number}"},))

    def reset(self, task):
        self.task = task
        return Observation(task.messages)

    def step(self, reply):
        if self.task.id == "heldout-3":
            raise KeyError("always")
        return Step(done=True)

    def succeeded(self, episode):
        return episode.task.id[-1] in "01"
"""


@pytest.fixture
def quiz(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "quiz.py").write_text(ENV)
    return ["--env", "quiz.py", "--env_args.folder", "data"]


def arguments(flags):
    config = parse_config(flags)
    return constructor_arguments(load_environment(config.env), config.env_args)


def test_settings_get_the_types_of_their_parameters(quiz, tmp_path):
    flags = ["--env_args.code=007", "--env_args.limit", "5", "--env_args.ids", "[1, 2]", "--env_args.mode=hard"]
    expected = {"folder": tmp_path / "data", "code": "007", "limit": 5, "ids": [1, 2], "mode": "hard"}
    assert arguments([*quiz, *flags]) == expected
    assert arguments([*quiz, "--env_args.ids=null", "--env_args.code=no"])["ids"] is None

    (tmp_path / "recipe.yaml").write_text("env: quiz.py\nenv_args: {folder: data, code: '007', limit: 1}")
    assert arguments(["--config", "recipe.yaml", *flags[1:]]) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env quiz.py", "Quiz needs a value for --env_args.folder"),
        ("--env quiz.py --env_args.foldr x", "Did you mean folder?"),
        ("--env quiz.py --env_args.folder x --env_args.limit many", "env_args.limit must be int, not 'many'"),
        ("--env quiz.py --env_args.folder x --env_args.mode hrd", "mode must be 'easy' or 'hard', not 'hrd'."),
        ("--env tools --env_args.folder x", "has no settings"),
        ("--env quiz.py:Quizz", "Did you mean Quiz?"),
        ("--env quiz.py:Path", "must be a subclass"),
        ("--env quiz.py --env_args.folder x --data trian", "gives no tasks for the split trian"),
        ("--env quiz.py --env_args.folder x --data train.jsonl", "there is no file train.jsonl"),
        ("--env quiz.py --env_args.folder x --data unstorable", "task 1 must hold only JSON values"),
    ],
)
def test_bad_input_is_refused_before_the_model_is_looked_at(cli, quiz, flags, message):
    status, _, err = cli("train", "--model", "./no-such-model", *flags.split())
    assert status == 2
    assert message in err


def test_an_endless_generator_gives_the_same_first_tasks_every_time(quiz):
    config = parse_config([*quiz, "--data=endless", "--max_tasks=30"])
    first = read_pools(config)
    assert len(tasks_to_check(config, first)) == 30 + len(first.held_out)
    assert tasks_to_check(config, first) == tasks_to_check(config, read_pools(config))


def test_success_decides_accuracy_retirement_and_export_and_drops_are_told(cli, quiz, terse, tmp_path, monkeypatch):
    flags = [*quiz, "--env_args.code=007", "--model", terse, "--reward.weights.constant=0.5", "--out", "run"]
    status, out, err = cli("train", *flags, "--steps=2", "--batch=4", "--group=3", "--curriculum.retire=1")
    assert status == 0, err
    evaluated, first, second, _ = read_lines(tmp_path / "run/metrics.jsonl")
    assert (evaluated["accuracy"], evaluated["success"], evaluated["dropped"]) == (2 / 3, 2 / 3, 1)
    assert (first["success"], first["retired"], first["reward/constant"], first["tool_error_rate"]) == (0.5, 2, 0.5, 0)
    assert second["success"] == 0
    assert "Always dropped so far, and left out of the held-out accuracy: task heldout-3" in err
    assert "success" in out

    stored = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert stored["env_args"] == {"folder": str(tmp_path / "data"), "code": "007"}
    for episode in read_episodes(tmp_path / "run/episodes/train-000001.jsonl"):
        assert episode.success is (episode.task.id in ("train-0", "train-1"))
    assert cli("export", "run", "--sft", "sft.jsonl")[0] == 0
    prompts = {row["messages"][0]["content"] for row in read_lines(tmp_path / "sft.jsonl")}
    assert prompts == {"train 007 0", "train 007 1"}

    monkeypatch.chdir(tmp_path / "run")
    assert cli("replay", ".", "--check")[0] == 0
    status, _, err = cli("train", "--resume", "--out", ".", "--steps=3")
    assert status == 0, err
    assert "env_args" not in err
    status, out, err = cli("eval", "--config", "config.yaml", "--model", "model", "--samples=2", "--json")
    report = json.loads(out)
    assert (report["accuracy"], report["pass@2"], report["dropped"]) == (2 / 3, 2 / 3, 2)
    assert report["dropped_tasks"] == ["heldout-3"]
    assert "Always dropped" in err


def test_each_entry_of_a_mix_has_its_own_settings(cli, quiz, terse, tmp_path):
    mix = [{"env": "quiz.py:Quiz", "env_args": {"folder": ".", "code": code}} for code in ("007", "no")]
    status, _, err = cli("train", "--mix", json.dumps(mix), "--model", terse, "--out=run", "--steps=1", "--batch=2")
    assert status == 0, err
    episodes = read_episodes(tmp_path / "run/episodes/train-000001.jsonl")
    played = {(episode.task.env, episode.messages[0]["content"].split()[1]) for episode in episodes}
    assert played == {("Quiz-1", "007"), ("Quiz-2", "no")}
    assert parse_config(["--config", "run/config.yaml"]).mix[0].env_args == {"folder": str(tmp_path), "code": "007"}


def test_bounded_concurrency_is_repeatable(cli, quiz, terse, tmp_path):
    flags = [*quiz, "--model", terse, "--steps=2", "--batch=3", "--eval.every=0", "--rollout.concurrency=5"]
    for run in ("a", "b"):
        assert cli("train", *flags, "--out", run)[0] == 0
    name = "episodes/train-000002.jsonl"
    assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()


IMPORTING_ENV = """
from agentrl import Environment
{imports}

class Env(Environment):
    word = WORD
    def reset(self, task): ...
    def step(self, reply): ...
"""


@pytest.fixture
def write_env(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(folder, imports, package=False):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "words.py").write_text(f"WORD = {folder!r}")
        (tmp_path / folder / "env.py").write_text(IMPORTING_ENV.format(imports=imports))
        if package:
            (tmp_path / folder / "__init__.py").write_text("from .env import Env")

    return write


@pytest.mark.parametrize("imports", ["from words import WORD", "from .words import WORD"])
def test_each_file_imports_the_files_beside_it(write_env, imports):
    for folder in ("one", "two"):
        write_env(folder, imports)
    assert [load_environment(f"{folder}/env.py").word for folder in ("one", "two")] == ["one", "two"]


@pytest.mark.parametrize("name", ["{}", "{}/", "{}/env.py", "{}/env.py:Env", "{}.env", "{}.env:Env", "{}:Env"])
def test_a_package_is_found_by_path_and_by_name(write_env, tmp_path, name):
    package = tmp_path.name
    write_env(package, f"from {package}.words import WORD\nfrom . import words", package=True)
    assert load_environment(name.format(package)).word == package


def test_an_installed_package_is_found_by_its_entry_point_with_its_tools(cli, write_env, terse, tmp_path, monkeypatch):
    write_env("site/installed_quiz", "from .words import WORD", package=True)
    (tmp_path / "site/installed_quiz/tools.py").write_text("import agentrl\n@agentrl.tool\ndef ping():\n 'Pings.'")
    env = ENV.replace("import itertools", "from .tools import ping\nimport itertools")
    env = env.replace("self.code = code", "self.code, self.tools = code, tools")
    (tmp_path / "site/installed_quiz/quiz.py").write_text(env.replace("(task.messages)", "(task.messages, self.tools)"))
    (info := tmp_path / "site/installed_quiz-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: installed-quiz\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[agentrl.envs]\nmy-quiz = installed_quiz.quiz:Quiz\n")
    sys.path.append(str(tmp_path / "site"))

    status, _, err = cli("train", "--env=my-quiz", "--env_args.folder=.", "--model", terse, "--out=run", "--steps=0")
    assert status == 0, err
    episode = next(read_episodes(tmp_path / "run/episodes/eval-000000.jsonl"))
    assert [tool["function"]["name"] for tool in episode.tools] == ["ping"]
    with pytest.raises(InputError, match="Installed: my-quiz"):
        load_environment("my-quz")
