"""What slow tools cost. The last line is JSON.

By default: steps a minute with and without partial rollouts, when one episode in twenty takes 30 times as long as the
others. The trainer is real, and the server is the stand-in of overlap.py.

With --local: the seconds for which the local engine samples a batch whose tools take 0.1 to 10 s, as it is by default
and when it must wait for them.
"""

import argparse
import asyncio
import json
import random
import tempfile
from statistics import fmean

from overlap import stand_in_server, train_on
from workload import SETTINGS

import agentrl
from agentrl.episode import Json

STEPS = 20
TOOL_SECONDS = 2.0
FLAGS = ["--group=8", "--rollout.staleness=6"]
PARTIAL = "--rollout.partial=0.75"
SLOW_REWARD = 0.001  # marks the slow episodes in the metrics
ENVIRONMENT = """
import asyncio, random
from agentrl import Environment, Observation, Step

DICE = random.Random(0)

class Straggling(Environment):
    async def reset(self, task):
        self.is_slow = DICE.random() < 1 / 20
        return Observation(task.messages)

    async def step(self, reply):
        await asyncio.sleep({seconds} * (30 if self.is_slow else 1))
        return Step(done=True, rewards={{"length": len(reply.text) / 100, "slow": {reward} * self.is_slow}})
"""


def figures(lines: list[Json]) -> Json:
    episodes = [line["episodes"] for line in lines]
    return {
        "steps_a_minute": 60 / fmean(line["seconds"] for line in lines),
        "episodes": sum(episodes),
        "slow_share": fmean([line["reward/slow"] / SLOW_REWARD for line in lines], episodes),
        "staleness": fmean([line["staleness"] for line in lines], episodes),
    }


def measure(model: str, steps: int = STEPS, tool_seconds: float = TOOL_SECONDS) -> Json:
    """Both runs may use weights of the same age. The first spends that on sampling whole batches ahead."""
    environment = ENVIRONMENT.format(seconds=tool_seconds, reward=SLOW_REWARD)
    with stand_in_server(model) as url:
        whole = figures(train_on(environment, model, url, *FLAGS, f"--steps={steps}"))
        partial = figures(train_on(environment, model, url, *FLAGS, f"--steps={steps}", PARTIAL))
    return {"whole": whole, "partial": partial, "speedup": partial["steps_a_minute"] / whole["steps_a_minute"]}


def measure_local(model: str, slowest: float = 10.0) -> Json:
    """A batch of 4 tasks × 8 rollouts, each of three replies. Between them, a tool's time is log-uniform."""

    class Waiting(agentrl.Environment):
        async def reset(self, task: agentrl.Task) -> agentrl.Observation:
            self.waits = [slowest / 100 ** dice.random() for _ in range(2)]
            return agentrl.Observation(task.messages)

        async def step(self, reply: agentrl.Reply) -> agentrl.Step:
            if not self.waits:
                return agentrl.Step(done=True)
            await asyncio.sleep(self.waits.pop())
            return agentrl.Step([{"role": "user", "content": "Name another, in a few words."}])

    results: Json = {}
    for name, repeatable in {"waiting": True, "default": None}.items():
        dice = random.Random(0)
        with tempfile.TemporaryDirectory() as folder:
            run = agentrl.train(
                model=model,
                env=Waiting,
                data=[{"prompt": f"Name one {thing}, in a few words."} for thing in ("color", "fruit", "city", "pet")],
                reward={"functions": [equal_reward]},  # so that there is nothing to update
                loss={"advantage": "group"},
                warm_start={"steps": 0},
                rollout={"turns": 3, "max_new_tokens": 48},
                local={"repeatable": repeatable},
                steps=1,
                batch=4,
                group=8,
                out=f"{folder}/run",
            )
            [line] = run.metrics
        results[name] = {key: line.get(key) for key in ("seconds_sampling", "tokens_sampled", "stopped_waiting")}
    return results | {"speedup": results["waiting"]["seconds_sampling"] / results["default"]["seconds_sampling"]}


def equal_reward(episodes: list[agentrl.Episode]) -> list[float]:
    return [0.0] * len(episodes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--local", action="store_true")
    print(json.dumps((measure_local if parser.parse_args().local else measure)(SETTINGS.model)))
