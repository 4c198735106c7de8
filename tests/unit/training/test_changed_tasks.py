"""A task is known by what it is, and scores are compared only on the same tasks."""

import json
import random
import subprocess
import sys

import pytest
from safetensors.torch import load_file

import agentrl
from agentrl import Environment, InputError, Observation, Step, Task
from agentrl.data.tasks import split
from agentrl.runs.folder import claiming
from agentrl.runs.records import read_info
from tests.helpers.agents import write_agent
from tests.helpers.files import write_rows
from tests.helpers.library import toy_keywords, trained_steps


def rows(numbers):
    return [{"prompt": f"Say {number}"} for number in numbers]


def prompts(run, phase, step=None):
    return {episode.task.messages[-1]["content"] for episode in run.episodes(phase, step)}


def as_of_the_last_release(run):
    info = {name: value for name, value in read_info(run).items() if name not in ("held_out", "splits_by_prompt")}
    write_rows(run / "run.json", [info])


@pytest.mark.parametrize("seed", range(5))
def test_a_tasks_side_depends_on_no_other_row(seed):
    rng = random.Random(seed)
    texts = [f"Question {rng.random()}" for _ in range(1000)]

    def held_out(texts):
        tasks = [Task(str(number), ({"role": "user", "content": text},)) for number, text in enumerate(texts)]
        return {task.messages[0]["content"] for task in split(tasks, 0.2).held_out}

    some = rng.sample(texts, 300)
    assert held_out([text.upper() for text in some]) == {text.upper() for text in held_out(texts) & set(some)}
    assert 150 < len(held_out(texts)) < 250


def test_no_trained_task_is_evaluated_after_rows_are_added_or_the_share_is_raised(tiny, tmp_path):
    keywords = toy_keywords(tiny(), tmp_path / "run", steps=1, batch=30, group=1, resume=True)
    keywords |= {"loss": {"advantage": "group"}, "eval": {"split": 0.3}}
    before = prompts(agentrl.train(**keywords | {"data": rows(range(30))}), "eval")
    run = agentrl.train(**keywords | {"data": rows(range(-10, 30)), "steps": 2})

    assert before < prompts(run, "eval", 2)
    assert not prompts(run, "eval") & prompts(run, "train")
    with pytest.raises(InputError, match=r"can't go on with another held-out share \(0.3 -> 0.5\)"):
        agentrl.train(**keywords | {"data": rows(range(-10, 30)), "steps": 3, "eval": {"split": 0.5}})


def test_a_run_of_the_last_release_keeps_its_split(tiny, tmp_path):
    keywords = toy_keywords(tiny(), tmp_path / "run", batch=20, group=1, resume=True, loss={"advantage": "group"})
    everything = sorted(f"say {number}" for number in range(20))
    drawn = {text.capitalize() for text in random.Random(0).sample(everything, 5)}

    # Its first step, with the tasks on the sides that the release gave them.
    sides = {"data": [row for row in rows(range(20)) if row["prompt"] not in drawn]}
    agentrl.train(**keywords | sides | {"eval": {"data": [{"prompt": text} for text in drawn]}, "steps": 1})
    as_of_the_last_release(tmp_path / "run")
    stored = tmp_path / "run/config.yaml"
    stored.write_text(
        stored.read_text().replace("split: 0.0", "split: 0.25").replace("data: <python>:eval", "data: heldout #")
    )

    for step, count in ((2, 20), (3, 21), (4, 30)):
        run = agentrl.train(**keywords | {"data": rows(range(count)), "eval": {"split": 0.25}, "steps": step})
        assert prompts(run, "eval", step) == drawn
    assert not prompts(run, "train") & drawn
    assert "eval_again" not in [line["phase"] for line in run.metrics]


def make_graded(score_of):
    """An environment whose held-out reward follows from the task and the version of the weights."""

    def graded(episode):
        turn = episode.turns[0]
        kind = episode.task.messages[-1]["content"].split()[0]
        return sum(turn.output_ids) / 1000 if kind == "Say" else score_of(kind, turn.policy_version)

    class Graded(Environment):
        rewards = (graded,)

        def reset(self, task):
            return Observation(task.messages)

        def step(self, reply):
            return Step(done=True)

    return Graded


def weights(folder):
    return {name: value.tolist() for name, value in load_file(folder / "adapter_model.safetensors").items()}


@pytest.mark.parametrize(
    ("later_scores", "best", "last"), [([0, 50, 0, 40, 45, 30], 1, 5), ([0, 1, 0, 2, 1, 1, 1], 3, 6)]
)
@pytest.mark.parametrize("change", ["file", "limit", "last release"])
def test_after_the_held_out_tasks_change_the_best_model_is_measured_again(
    tiny, tmp_path, change, later_scores, best, last
):
    is_later = []
    env = make_graded(lambda kind, version: later_scores[version] if is_later else [5, 9, 6][version])
    held_out = [{"prompt": f"Old {number}"} for number in range(3)]
    keywords = toy_keywords(tiny(), tmp_path / "run", env=env, resume=True, checkpoint={"every": 1, "keep": 1})
    keywords["eval"] = {"data": write_rows(tmp_path / "held_out.jsonl", held_out), "every": 1, "patience": 3}
    first_best = weights(agentrl.train(**keywords | {"steps": 2}).best)

    is_later.append(True)
    if change == "limit":
        keywords["eval"]["limit"] = 2
    else:
        write_rows(tmp_path / "held_out.jsonl", [*held_out[:2], {"prompt": "New 2"}])
    if change == "last release":
        as_of_the_last_release(tmp_path / "run")
    agentrl.train(**keywords | {"steps": 3})
    run = agentrl.train(**keywords | {"steps": 9})

    [again] = [line for line in run.metrics if line["phase"] == "eval_again"]
    assert (again["step"], again["reward"]) == (1, later_scores[1])
    assert (read_info(run.folder)["best"], trained_steps(run)[-1]) == (best, last)
    assert weights(run.best) == weights(run.folder / f"checkpoints/{best:06d}")
    assert (weights(run.best) == first_best) == (best == 1)


def test_measuring_the_best_model_again_uses_its_weights_and_leaves_training_as_it_was(tiny, tmp_path):
    def train(name, **changes):
        keywords = toy_keywords(tiny(), tmp_path / name, resume=True, optim={"lr": 0.05, "final_lr_ratio": 1})
        return agentrl.train(**keywords | changes)

    def likelier_at_first(episode):
        is_held_out = "Say" not in episode.task.messages[0]["content"]
        return -100 * episode.turns[0].policy_version + sum(episode.logprobs) if is_held_out else None

    common = {"reward": {"functions": [likelier_at_first]}}
    new_tasks = [{"prompt": "New"}]
    unbroken = train("unbroken", **common, eval={"data": new_tasks})
    train("run", **common, eval={"data": [{"prompt": "Old"}]}, steps=2)
    run = train("run", **common, eval={"data": new_tasks})

    [again] = [line for line in run.metrics if line["phase"] == "eval_again"]
    assert (again["step"], again["reward"]) == (0, pytest.approx(unbroken.metrics[0]["reward"]))
    assert weights(run.model) == weights(unbroken.model)


@pytest.mark.parametrize("version", [3, 4])
def test_retirement_goes_with_the_task_and_not_with_its_row_number(tiny, tmp_path, version):
    def solved(episode):
        return 10.0 * episode.task.messages[-1]["content"].endswith(" 0")

    keywords = toy_keywords(tiny(), tmp_path / "run", resume=True, eval={"every": 0}, batch=3, group=2)
    keywords |= {"reward": {"functions": [solved]}, "curriculum": {"retire": 0.9, "solved_reward": 5, "search": 0}}
    assert agentrl.train(**keywords | {"data": rows(range(3)), "steps": 1}).metrics[-1]["retired"] == 1

    if version == 3:  # it names the task by its id. While the rows are the same, that still tells which it is.
        from agentrl.runs.checkpoints import _state_digest

        path = tmp_path / "run/checkpoints/000001/trainer/state.json"
        state = json.loads(path.read_text()) | {"version": 3, "retired": [["", "1"]]}
        write_rows(path, [state | {"own": _state_digest(state)}])
        assert "Say 0" not in prompts(agentrl.train(**keywords | {"data": rows(range(3)), "steps": 2}), "train", 2)

    run = agentrl.train(**keywords | {"data": rows([7, 0, 1, 2]), "steps": 5})
    assert prompts(run, "train", 4) | prompts(run, "train", 5) == {"Say 7", "Say 1", "Say 2"}


def test_the_built_in_held_out_tasks_do_not_judge_a_run_on_other_tools(tiny, tmp_path, caplog):
    def stock(item: str) -> int:
        return 1

    run = agentrl.train(
        model=tiny(), tools=[stock], data=[{"prompt": "Hi", "answer": "1"}], steps=0, out=tmp_path / "run"
    )
    assert run.metrics == []
    assert "There will be no evaluation" in caplog.text


def test_the_log_of_an_agent_that_crashes_at_once_stays_and_the_folder_can_be_used_again(cli, terse, tmp_path):
    data = write_rows(tmp_path / "tasks.jsonl", rows(range(2)))
    flags = ["train", "--model", terse, "--data", data, "--steps=1", "--batch=1", "--out", tmp_path / "run"]
    status, _, err = cli(*flags, "--agent.run", write_agent(tmp_path, 'print("the clue"); raise KeyError(1)'))
    assert status == 1
    assert f"kept in {tmp_path / 'run/agent.log'}" in err
    assert "the clue" in (tmp_path / "run/agent.log").read_text()
    assert cli(*flags, "--agent.run", write_agent(tmp_path, "say(llm, task.messages); return 1"))[0] == 0


def test_a_second_evaluation_into_one_folder_is_refused(tmp_path):
    data = write_rows(tmp_path / "tasks.jsonl", [{"prompt": "A", "answer": "1"}])
    saved = write_rows(tmp_path / "saved.jsonl", [{"id": 1, "text": "1"}])
    command = [
        sys.executable,
        "-m",
        "agentrl",
        "eval",
        "--data",
        data,
        "--predictions",
        saved,
        "--out",
        tmp_path / "out",
    ]

    with claiming(tmp_path / "out"):  # as the first one does while it samples
        second = subprocess.run(command, capture_output=True, text=True)
    assert (second.returncode, "another process is writing" in second.stderr) == (2, True)
    assert subprocess.run(command, capture_output=True).returncode == 0
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["report.json", "results.jsonl"]
