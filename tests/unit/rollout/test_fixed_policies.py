"""No shipped environment or checker pays a policy that ignores the task."""

import asyncio
import dataclasses

import pytest

from agentrl import Task
from agentrl.config.settings import CHECKERS
from agentrl.rollout.fixed_policies import CLAIM, try_fixed_policies
from agentrl.training.setup.tasks import load_tasks
from tests.helpers.chat import SYNTAX_OF_TEMPLATE, real_chat
from tests.helpers.episodes import ask, fixed_earnings, make_runner, paid_tasks, play


@pytest.mark.parametrize("env", ["orders", "rooms", "support", "todo", "sql", "multiply"])
def test_an_environment_pays_none(env):
    assert paid_tasks(fixed_earnings(f"--env={env}")) == {}


@pytest.mark.parametrize("split", ["heldout", "hard"])
def test_the_built_in_tasks_pay_none_where_they_have_an_answer(split):
    tasks = [task for task in load_tasks("tools", split, "") if task.answers][:48]
    earnings = fixed_earnings(tasks=tasks)

    assert not any(episode.success for earned in earnings.values() for episode in earned.episodes)
    # Among six calls, one may by chance be a right one, which is a little progress.
    assert max(episode.reward for episode in earnings.pop("call every tool").episodes) < 0.05
    assert paid_tasks(earnings) == {}


def test_small_talk_pays_neither_silence_nor_calls():
    paid = paid_tasks(fixed_earnings(tasks=[ask("Hello!", calls=())]))
    assert not {"say nothing", "call every tool"} & set(paid)


GOLD = {
    "math": ["42", "0.5", "-3", "1200"],
    "choice": ["A", "B", "C", "D"],
    "text": ["Paris", "New York", "yes", "15:30"],
    "exact": ["Paris", "done", "no", "7"],
}
GOLD["auto"] = [answer for kind in ("math", "choice", "text") for answer in GOLD[kind]]


def questions(checker):
    """Each names all the answers, as a multiple-choice question does."""
    text = f"Which is it: {', '.join(GOLD[checker][:-1])} or {GOLD[checker][-1]}?"
    extra = {"checker": checker, "persona": "You ask once."}
    return [dataclasses.replace(ask(text, answers=(gold,), extra=extra), id=gold) for gold in GOLD[checker]]


@pytest.mark.parametrize("checker", sorted({"auto", *CHECKERS}))
def test_a_checker_pays_none(checker):
    assert paid_tasks(fixed_earnings(tasks=questions(checker))) == {}


@pytest.mark.parametrize("env", ["gsm8k", "dialogue"])
def test_an_environment_for_ones_own_questions_pays_none(env):
    assert paid_tasks(fixed_earnings(f"--env={env}", tasks=questions("math"))) == {}


@pytest.mark.parametrize(
    ("reply", "is_paid"),
    [
        ("30, 31, 32", False),
        ("It is 30 or 31 or 32.", False),
        ("31, or 32", False),
        ("30 31 32", False),
        ("A) 30 B) 31 C) 32", False),
        ("It is 30. It is 31.", False),
        ("- 30\n- 32\n- 31", False),
        ("Of 30, 31 and 32, it is 31.", True),
        ("It is 31, which lies between 30 and 32.", True),
    ],
)
def test_listing_the_questions_own_numbers_is_not_paid(reply, is_paid):
    task = ask("Which is prime: 30, 31 or 32?", answers=("31",))
    assert play(make_runner(), [reply], task).success is is_paid


def test_a_reward_that_can_be_gamed_is_found_out(tmp_path):
    (tmp_path / "lax.py").write_text("def lax(episode):\n    return episode.task.answers[0] in episode.answer\n")
    tasks = [Task("t", ask("Is it Paris or Rome?").messages, answers=("Paris",))]
    earnings = fixed_earnings("--reward.terms=[]", f"--reward.functions={tmp_path}/lax.py:lax", tasks=tasks)
    assert paid_tasks(earnings) == {"list every answer": ["t"], "repeat the question": ["t"]}


@pytest.mark.parametrize("template", sorted(SYNTAX_OF_TEMPLATE))
def test_each_policy_says_what_it_should_in_each_real_template(builtin_tools, template):
    runner = make_runner(builtin_tools, real_chat(template), turns=10, max_tokens=20_000)
    earnings = asyncio.run(try_fixed_policies(runner, [ask(answers=("42",))], run_tools=False))
    episodes = {name: earned.episodes[0] for name, earned in earnings.items()}

    calling = episodes.pop("call every tool")
    assert [call.name for call in calling.calls] == [tool.name for tool in builtin_tools]
    assert {message["content"] for message in calling.messages if message["role"] == "tool"} == {"ok"}
    said = [episode.answer for episode in episodes.values()]
    assert said == ["", "0, 1, 2, 42, no, yes", "What is 6 times 7?", CLAIM]
