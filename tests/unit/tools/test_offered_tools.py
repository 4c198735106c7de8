"""Which tools the model is offered for a task."""

import asyncio

import pytest

from agentrl.errors import InputError
from tests.helpers.episodes import ask, make_runner, play


def test_a_task_can_name_its_tools(builtin_tools):
    episode = play(make_runner(builtin_tools), ["Hi."], ask(tools=("calculate_math",)))
    assert episode.tools == (builtin_tools[0].schema(),)


def test_a_task_that_names_an_unknown_tool_gets_the_closest_name(builtin_tools):
    runner = make_runner(builtin_tools)
    with pytest.raises(InputError, match="Did you mean calculate_math"):
        asyncio.run(runner.check([ask(tools=("calculate",))]))
