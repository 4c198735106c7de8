"""Steps a minute with and without partial rollouts, when one episode in twenty takes 30 times as long as the others.

The trainer is real, and the server is the stand-in of overlap.py. The last line is JSON.
"""

import json
from statistics import fmean

from overlap import stand_in_server, train_on
from workload import SETTINGS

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


if __name__ == "__main__":
    print(json.dumps(measure(SETTINGS.model)))
