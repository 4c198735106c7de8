"""The checkers on many generated replies, and on very long ones."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from agentrl.episode import Episode, Reply, StopReason
from agentrl.rollout.rewards import expressions
from agentrl.rollout.rewards.answers import states_answers
from agentrl.rollout.rewards.terms import answers_stated
from agentrl.system.files.modules import load_module
from agentrl.system.workers import TimeLimited
from agentrl.training.setup.tasks import load_tasks
from tests.helpers.files import ROOT


def test_generated_pairs_are_judged_as_they_were_made():
    pairs = list(load_module(ROOT / "benchmarks/answers.py").generate(count=400, seed=7))
    assert 100 < sum(pair.is_right for pair in pairs) < 200
    assert [pair for pair in pairs if states_answers(pair.reply, [pair.gold]) != [pair.is_right]] == []


@pytest.mark.parametrize(
    "unit",
    ["1+", "١", "\\boxed{", "\\(", "<answer>", "\u0301\u0323", "B, ", "not ", "a", "A ", "\n", " _a", "1. ", "**a**\n"],
)
def test_the_end_of_a_very_long_reply_is_judged(unit):
    """In quadratic time, each would take minutes."""
    filler = unit * (100_000 // len(unit))
    for gold in ("4", "A", "Paris"):
        assert states_answers(f"{filler}:1.\nThe answer is {gold}.", [gold]) == [True]


def test_plain_replies_to_the_built_in_tasks_are_paid_and_guesses_are_not():
    tasks = load_tasks("tools", "extended", "data") + load_tasks("tools", "hard", "data")
    tasks += load_tasks("tools", "heldout", "data") + load_tasks("multiply", "heldout", "data")
    tasks = [task for task in tasks if task.answers]

    def is_paid(task, text):
        return all(answers_stated(Episode(task, task.messages, (), StopReason.DONE, replies=(Reply(text),))))

    for task, other in itertools.pairwise(tasks):
        question = task.messages[-1]["content"]
        right = " and ".join(task.answers)
        for text in (right, f"The answer is {right}.", f"{question} {right}", f'It is "{right}". Anything else?'):
            assert is_paid(task, text), text
        for text in (question, f"It is not {right}.", f"I have no idea. {right}"):
            assert not is_paid(task, text), text
        if len(task.answers) == 1 and other.answers[0] not in question and other.answers[0] != right:
            assert not is_paid(task, f"{right} or {other.answers[0]}"), other


def test_the_time_limit_holds_off_the_main_thread_and_the_next_reply_is_judged(monkeypatch):
    monkeypatch.setattr(expressions, "_math_verify", TimeLimited("agentrl.rollout.rewards.math_worker", cpu_seconds=1))
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(states_answers, r"\boxed{9^{9^{9^{9}}} + 1}", ["7"]).result() == [False]
        monkeypatch.setattr(expressions._math_verify, "_cpu_seconds", 60)
        assert thread.submit(states_answers, r"\boxed{\sqrt{49}}", ["7"]).result() == [True]
