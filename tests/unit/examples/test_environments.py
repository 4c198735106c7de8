"""The shipped environments can be solved, and pay for it."""

import asyncio
import dataclasses

from agentrl.chat.template import Chat
from agentrl.config.parsing import parse_config
from agentrl.data.tasks import read_tasks
from agentrl.rollout.runner import RolloutRunner
from agentrl.rollout.session import score
from agentrl.system.files.modules import load_module
from agentrl.training.setup.env_classes import load_environment
from agentrl.training.setup.environments import open_env_specs
from agentrl.training.setup.tasks import load_tasks
from tests.helpers.episodes import call, make_runner, play
from tests.helpers.files import ROOT, read_lines, shared
from tests.helpers.models import tiny_tokenizer


def solve(runner, tasks):
    async def run():
        return await score(runner.env_specs, await asyncio.gather(*map(runner.demonstrate, tasks)))

    return asyncio.run(run())


def test_the_todo_example_is_short_solvable_and_scored_on_its_final_state():
    assert len((ROOT / "envs/todo.py").read_text().splitlines()) < 80
    generated = load_module(ROOT / "datasets/generate_todo.py").generate(0)
    assert generated == {name: read_lines(ROOT / f"datasets/todo/{name}.jsonl") for name in ("train", "heldout")}
    config, tasks = (
        parse_config(["--config=todo", "--reward.weights.failed_calls=2"]),
        load_tasks("todo", "heldout", ""),
    )
    with open_env_specs(config) as env_specs:
        runner = RolloutRunner(
            env_specs, Chat(tiny_tokenizer()), dataclasses.replace(config.rollout, max_new_tokens=99)
        )
        episodes = solve(runner, tasks)
        assert {e.reward for e in episodes} == {2.0}
        assert {len(e.turns) for e in episodes} == {2, 4}
        task = next(task for task in tasks if "then" not in task.extra)
        right = call(task.calls[0].name, **task.calls[0].arguments)
        detour = [call("add_item", title="x"), call("remove_item", title="X") + call("remove_item", title="x"), right]
        assert (
            play(runner, [*detour, "Done."], task).rewards.items() >= {"final_state": 2, "failed_calls": -0.5}.items()
        )
        assert play(runner, ["Done."], task).reward == play(runner, [right, detour[0], "Done."], task).reward == 0
    assert [tool["function"]["name"] for tool in episodes[0].tools] == ["add_item", "finish_item", "remove_item"]


def test_gsm8k_solutions_run_on_the_calculator_and_earn_the_answer(builtin_tools):
    runner = make_runner(builtin_tools, env=load_environment("gsm8k"), turns=12, max_tokens=4000)
    episodes = solve(runner, read_tasks(shared("data/gsm8k/train.jsonl"))[:60])
    assert {episode.reward for episode in episodes} == {2.5}
    results = [m["content"] for episode in episodes for m in episode.messages if m["role"] == "tool"]
    assert len(results) > 120
    assert [result for result in results if "error" in result] == []
    assert len(episodes[0].tools) == 1
