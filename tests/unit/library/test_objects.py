"""Settings that take objects."""

import asyncio
import itertools
import json
import shutil
import urllib.request

import numpy as np
import pandas as pd
import pytest
import yaml

import agentrl
import datasets
from agentrl import Call, Environment, InputError, Observation, Step, Task, run_calls, tool
from agentrl.config.parsing import parse_run
from agentrl.data.tasks import read_tasks
from agentrl.training.keywords import recipe_from
from tests.helpers.library import ROWS, Toy, low_ids, toy_keywords, trained_steps
from tests.helpers.runs import record, stop_after, toy_flags


class Caller(Environment):
    """Makes the row's call itself, since a random model would not."""

    async def reset(self, task):
        self.call = Call(task.extra["tool"], task.extra["arguments"])
        return Observation(task.messages, self.tools)

    async def step(self, reply):
        return Step(await run_calls([self.call], self.tools), done=True)


def test_python_and_the_command_give_the_same_run_and_the_same_scores(cli, tiny, tmp_path):
    assert cli(*toy_flags(tmp_path, tiny()))[0] == 0
    run = agentrl.train(**toy_keywords(tiny(), tmp_path / "python"))

    assert record(run.folder) == record(tmp_path / "run")
    assert (run.model, run.best) == (tmp_path / "python/model", tmp_path / "python/best")
    assert trained_steps(run) == [1, 2, 3]
    assert len(run.episodes("train", 2)) == 8
    assert f"The model is in {run.model}" in str(run)

    flags = ["--env", tmp_path / "toy.py", "--data", tmp_path / "tasks.jsonl", "--rollout.max_new_tokens=6"]
    printed = json.loads(cli("eval", "--model", run.model, "--against", tiny(), *flags, "--json")[1])
    scores = agentrl.evaluate(model=run.model, against=tiny(), env=Toy, data=ROWS, rollout={"max_new_tokens": 6})
    assert scores == printed
    assert scores["reward"] == scores["reward/low_ids"] == pytest.approx(run.metrics[-1]["reward"])


def test_closures_see_and_change_what_they_close_over(terse, tmp_path):
    shelf, asked, scored = {"lamp": 7}, [], []

    @tool
    def stock(item: str) -> int:
        """How many are in stock."""
        asked.append(item)
        return np.int64(shelf[item])

    def is_right(episode):
        scored.append(episode.messages[-1]["content"])
        return len(episode.ids) / 100

    rows = [{"prompt": "Lamps?", "tool": "stock", "arguments": {"item": "lamp"}}]
    keywords = {"env": Caller, "tools": [stock], "tool": {"builtin": False}, "reward": {"functions": [is_right]}}
    keywords |= {"data": rows, "eval": {"every": 0}, "steps": 1, "rollout": {}, "template": "chatml"}
    keywords |= {"curriculum": {"max_group": 4, "search": 0}}
    run = agentrl.train(**toy_keywords(terse, tmp_path / "run", **keywords))

    assert asked == ["lamp"] * 8
    assert scored == ["7"] * 8
    assert [schema["function"]["name"] for schema in run.episodes()[0].tools] == ["stock"]
    assert "reward/is_right" in run.metrics[0]


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_an_agent_may_be_a_closure_even_one_that_blocks(terse, tmp_path, kind):
    heard = []

    def agent(task, llm):
        body = json.dumps({"messages": list(task.messages)}).encode()
        headers = {"authorization": f"Bearer {llm.api_key}"}
        with urllib.request.urlopen(urllib.request.Request(f"{llm.base_url}/chat/completions", body, headers)) as reply:
            heard.append(json.load(reply)["usage"]["completion_tokens"])
        if task.id == "1" and len(heard) == 1:
            raise ValueError("once")
        return np.float32(heard[-1])

    async def async_agent(task, llm):
        return agent(task, llm)

    keywords = toy_keywords(
        terse, tmp_path / "run", steps=1, eval={"every": 0}, rollout={}, curriculum={"max_group": 4, "search": 0}
    )
    del keywords["env"]
    run = agentrl.train(**keywords, agent={"run": agent if kind == "sync" else async_agent})

    assert (run.metrics[0]["episodes"], run.metrics[0]["dropped"]) == (8, 0)
    assert {episode.rewards["agent"] for episode in run.episodes()} <= set(heard)


def test_a_loss_may_be_a_function_and_the_keywords_win_over_a_recipe(tiny, tmp_path):
    def reinforce(inputs):
        return -inputs.advantages * inputs.logprobs

    run = agentrl.train(**toy_keywords(tiny(), tmp_path / "run", config="grpo", loss={"name": reinforce}, steps=1))
    stored = yaml.safe_load((run.folder / "config.yaml").read_text())
    assert (stored["loss"]["name"], stored["loss"]["average"]) == ("<python>:reinforce", "episodes")
    assert run.metrics[1]["grad_norm"] > 0


def test_a_resumed_run_takes_the_objects_again_and_keeps_its_rows(cli, tiny, tmp_path):
    def train(out, **changes):
        return agentrl.train(**toy_keywords(tiny(), out, optim={"lr": 0.01, "final_lr_ratio": 1}, **changes))

    unbroken = train(tmp_path / "unbroken")
    train(tmp_path / "run", steps=2)
    moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    before = record(moved)

    for command in (["train", "--resume", "--out", moved, "--steps=3"], ["replay", moved, "--check"]):
        status, _, err = cli(*command)
        assert status == 2
        assert "env: the run got Toy as a Python object" in err
    with pytest.raises(InputError, match="Pass it again"):
        agentrl.train(resume=True, out=moved, steps=3)
    assert record(moved) == before
    assert cli("replay", moved, "--step=1")[0] == 0

    resumed = agentrl.train(resume=True, out=moved, steps=3, env=Toy)
    weights = "model/adapter_model.safetensors"
    assert (resumed.folder / weights).read_bytes() == (unbroken.folder / weights).read_bytes()
    assert [change["name"] for change in json.loads((moved / "run.json").read_text())["changes"]] == ["steps"]


def test_the_model_of_an_unfinished_run_is_its_last_checkpoint(tiny, tmp_path, monkeypatch):
    keywords = toy_keywords(tiny(), tmp_path / "run", resume=True, checkpoint={"every": 1})
    run = agentrl.train(**keywords | {"steps": 1})
    stop_after(monkeypatch, "train", 3)
    with pytest.raises(SystemExit):
        agentrl.train(**keywords)
    assert run.model == tmp_path / "run/checkpoints/000002"
    assert "is unfinished" in str(run)


def test_a_run_on_rows_alone_resumes_from_the_command(cli, tiny, tmp_path):
    toy_flags(tmp_path, tiny())
    agentrl.train(**toy_keywords(tiny(), tmp_path / "run", env=tmp_path / "toy.py", steps=1))
    assert cli("train", "--resume", "--out", tmp_path / "run", "--steps=2")[0] == 0
    assert cli("replay", tmp_path / "run", "--check")[0] == 0
    assert trained_steps(agentrl.Run(tmp_path / "run")) == [1, 2]


MIXED_ROWS = [
    {"prompt": "One", "answer": 1, "calls": [{"name": "f", "arguments": {"x": 1}}]},
    {"prompt": "Two", "answer": 2, "calls": [{"name": "g", "arguments": {"y": 0.5}}], "hint": "Try g."},
]


@pytest.mark.parametrize(
    "make",
    [
        tuple,
        iter,
        pd.DataFrame,
        lambda rows: datasets.Dataset.from_list(rows[::-1]).select([1, 0]),
        lambda rows: [{**row, "answer": np.int64(row["answer"])} for row in rows],
        lambda rows: read_tasks(recipe_from({"data": rows})["data"]),
    ],
    ids=["tuple", "generator", "frame", "dataset", "numpy", "tasks"],
)
def test_rows_in_any_container_give_the_tasks_of_a_file(make, tmp_path):
    (file := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in MIXED_ROWS))
    assert read_tasks(parse_run(keywords=recipe_from({"data": make(MIXED_ROWS)})).data) == read_tasks(file)


def test_a_rubric_and_a_template_may_be_text_but_a_missing_file_stays_a_file():
    values = recipe_from({"judge": {"rubric": "Be brief."}, "template": "{{ messages }}"})
    assert (values["judge"]["rubric"].value, values["template"].value) == (b"Be brief.", b"{{ messages }}")
    assert recipe_from({"judge": {"rubric": "my rubric.md"}}) == {"judge": {"rubric": "my rubric.md"}}


def test_closures_of_one_function_stay_apart():
    def make(name):
        @tool(name=name)
        def look_up() -> str:
            return name

        return look_up

    first, second = make("first"), make("second")
    config = parse_run(keywords=recipe_from({"tools": [first, second], "data": ROWS}))
    assert [given.value for given in config.tools] == [first, second]


def untyped(item):
    return item


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stepz": 1}, "unknown setting stepz. Did you mean steps?"),
        ({"rollot": {}}, "unknown setting rollot"),
        ({"learning_rate": 1e-5}, "Here it is optim.lr"),
        ({"reward_funcs": [low_ids]}, "Here it is reward.functions"),
        ({"eval": ROWS}, 'Write eval={"data"'),
        ({"reward": {"functions": [lambda completions, **kwargs: [1.0]]}}, "must take one argument"),
        ({"reward": {"functions": [lambda episode, gold: 1.0]}}, "must take one argument"),
        ({"steps": -1}, "steps must be at least 0"),
        ({"optim": 0.1}, "It is a section"),
        ({"config": "nothing"}, "there is no file nothing"),
        ({"env": Toy()}, "pass the class Toy"),
        ({"env": dict}, "must be a subclass of agentrl.Environment"),
        ({"env_args": {"database": object()}}, "env_args.database takes no object"),
        ({"model": object()}, "model takes no object. Pass a name"),
        ({"reward": low_ids}, 'Write reward={"functions"'),
        ({"tools": [untyped]}, "tools: untyped: .* type annotation"),
        ({"agent": {"run": untyped}}, "must take two arguments"),
        ({"agent": {"run": untyped, "python": "python3"}}, "can't reach another interpreter"),
        ({"parallel": {"launcher": "ray", "workers": 2}}, "which Toy can't reach"),
        ({"data": []}, "data holds no rows"),
        ({"data": {"train": ROWS}}, "Choose a split"),
        ({"data": itertools.repeat(ROWS[0]), "max_tasks": 10}, "gives over 10 rows"),
        ({"data": [*ROWS, {"prompt": "Hi", "when": object()}]}, "data, row 5: it must hold only JSON"),
        ({"eval": {"data": [ROWS[0], {"colour": "red"}]}}, "eval.data, row 2: "),
    ],
)
def test_bad_input_raises_and_leaves_no_folder(tiny, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        agentrl.train(**toy_keywords(tiny(), tmp_path / "run") | changes)
    assert not (tmp_path / "run").exists()


def test_evaluate_takes_predictions_as_rows_and_never_scores_a_runs_training_rows():
    train, held_out = [{"prompt": "A", "answer": "1"}], [{"prompt": "B", "answer": "2"}]
    predictions = [{"id": 1, "text": "2"}]
    assert agentrl.evaluate(data=train, predictions=predictions)["accuracy"] == 0
    assert agentrl.evaluate(data=train, eval={"data": held_out}, predictions=predictions)["accuracy"] == 1
    for keywords, message in [({"data": train}, "either model or"), ({"model": "m"}, "data needs a value")]:
        with pytest.raises(InputError, match=message):
            agentrl.evaluate(**keywords)


@pytest.mark.parametrize("keywords", [{}, {"env": "tools"}])
@pytest.mark.parametrize("offered", [{}, {"tools": ["search"]}])
def test_predictions_are_judged_with_the_defaults_of_the_tools(keywords, offered):
    @tool
    def search(query: str, limit: int = 5) -> str:
        return "Paris"

    def calls(**arguments):
        return [{"name": "search", "arguments": {"query": "x", **arguments}}]

    data = [{"prompt": prompt, "calls": calls(), **offered} for prompt in "AB"]
    predictions = [{"id": 1, "calls": calls(limit=5)}, {"id": 2, "calls": calls(limit=6)}]
    report = agentrl.evaluate(data=data, predictions=predictions, tools=[search], **keywords)
    assert (report["accuracy"], report["call_accuracy"]) == (0.5, 0.5)


def test_run_calls_takes_functions():
    @tool
    def add(a: int, b: int = 1) -> int:
        return a + b

    @tool(name="halve")
    async def half(number: float) -> dict:
        return {"half": 1 / number}

    calls = [Call("add", {"a": 2}), Call("halve", {"number": 2}), Call("halve", {"number": 0}), Call("add", {"a": "x"})]
    results = [message["content"] for message in asyncio.run(run_calls(calls, [add, half]))]
    assert results[:2] == ["3", '{"half": 0.5}']
    assert all("error" in json.loads(result) for result in results[2:])
    [offered] = agentrl.offered_tools(Task("1", (), tools=("halve",)), [add, half])
    assert offered.name == "halve"
