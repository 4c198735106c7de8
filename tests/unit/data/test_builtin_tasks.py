"""The task files of the built-in tools environment, and the order in which tasks come."""

import asyncio
import functools
import itertools
from collections import Counter

import pytest

from agentrl.data.tasks import read_tasks, shuffled
from agentrl.system.files.modules import load_module
from agentrl.training.evaluation.verdicts import verdict
from tests.helpers.episodes import make_runner
from tests.helpers.files import ROOT, read_lines

FOLDER = ROOT / "datasets/tools"


@functools.cache
def tasks_of(name):
    return read_tasks(FOLDER / f"{name}.jsonl")


def questions(tasks):
    return {task.messages[0]["content"] for task in tasks}


def right_calls(tasks):
    return {repr(task.calls) for task in tasks if task.calls}


def sorted_ids(tasks):
    return sorted(task.id for task in tasks)


def test_the_files_are_what_the_generator_writes():
    generate = load_module(ROOT / "datasets/generate.py").generate
    generated = generate(0)
    names = ("train", "heldout", "hard", "extended")
    assert generated == {name: read_lines(FOLDER / f"{name}.jsonl") for name in names}
    assert generate(1)["heldout"] != generated["heldout"]


@pytest.mark.parametrize("name", ["train", "heldout"])
def test_default_sets_cover_every_tool_and_tasks_without_a_call(name, builtin_tools):
    tasks_by_tool = Counter()
    for task in tasks_of(name):
        if task.answers:
            tool = task.calls[0].name if task.calls else None
            tasks_by_tool[tool] += 1
    assert set(tasks_by_tool) == {None, *(tool.name for tool in builtin_tools)}
    assert min(tasks_by_tool.values()) >= 30


@pytest.mark.parametrize("training_set", ["train", "extended"])
@pytest.mark.parametrize("name", ["heldout", "hard"])
def test_no_held_out_question_or_call_is_in_a_training_set(name, training_set):
    held_out = tasks_of(name)
    train = tasks_of(training_set)
    assert not (questions(held_out) | right_calls(held_out)) & (questions(train) | right_calls(train))
    assert len(questions(held_out)) == len(held_out)


def test_the_hard_set_has_its_four_kinds():
    assert {task.extra["kind"] for task in tasks_of("hard")} == {"rephrased", "chinese", "parallel", "chained"}


def test_every_task_can_be_solved_and_its_answer_comes_from_its_calls(builtin_tools):
    runner = make_runner(builtin_tools)

    async def solve(tasks):
        episodes = [await runner.demonstrate(task) for task in tasks]
        return await runner.env_specs[""].scorer(episodes)

    for episode in asyncio.run(solve(tasks_of("heldout") + tasks_of("hard") + tasks_of("train")[:200])):
        assert verdict(episode)["correct"]
        assert episode.reward == 1.25
        if episode.task.calls:
            results = " ".join(message["content"] for message in episode.messages if message["role"] == "tool")
            for answer in episode.task.answers:
                assert answer in results


def test_the_extended_set_adds_multi_step_tasks_in_wordings_of_its_own(builtin_tools):
    added = [task for task in tasks_of("extended") if task.extra["kind"] in ("parallel", "chained")]
    assert questions(tasks_of("extended")) - questions(added) == questions(tasks_of("train"))
    for hard_wording in ("Also:", "right now, in Fahrenheit", "then work out"):
        assert any(hard_wording in question for question in questions(tasks_of("hard")))
        assert not any(hard_wording in question for question in questions(added))

    runner = make_runner(builtin_tools, max_new_tokens=400)

    async def solve(tasks):
        return [await runner.demonstrate(task) for task in tasks]

    for episode in asyncio.run(solve(added[:60])):
        assert verdict(episode)["correct"]
        calls_by_turn = [len(reply.calls) for reply in episode.replies]
        assert calls_by_turn == {"parallel": [2, 0], "chained": [1, 1, 0]}[episode.task.extra["kind"]]


def test_order_is_seeded_covers_each_epoch_and_mixes_the_tools():
    tasks = tasks_of("heldout")
    first_epoch = list(itertools.islice(shuffled(tasks, "0"), 210))
    second_epoch = list(itertools.islice(shuffled(tasks, "0"), 210, 420))
    other_seed = list(itertools.islice(shuffled(tasks, "1"), 210))

    assert first_epoch != second_epoch
    assert first_epoch != other_seed
    assert sorted_ids(first_epoch) == sorted_ids(tasks)
    assert sorted_ids(second_epoch) == sorted_ids(tasks)
    assert len({task.extra["kind"] for task in first_epoch[:7]}) == 7
