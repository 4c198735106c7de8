"""The toy run of runs.py, as keywords."""

from agentrl import Environment, Observation, Step

ROWS = [{"messages": [{"role": "user", "content": f"Say {number}"}]} for number in range(4)]


def low_ids(episodes):
    return [sum(0.98**token for token in episode.turns[0].output_ids) / 6 for episode in episodes]


class Toy(Environment):
    rewards = (low_ids,)

    async def reset(self, task):
        return Observation(task.messages)

    async def step(self, reply):
        return Step(done=True)


def toy_keywords(model, out, **changes):
    keywords = {"env": Toy, "model": model, "data": ROWS, "eval": {"data": ROWS}, "out": out}
    keywords |= {"steps": 3, "batch": 2, "group": 4, "warm_start": {"steps": 0}, "rollout": {"max_new_tokens": 6}}
    return keywords | {"optim": {"lr": 0.01}, "compute": {"device": "cpu"}} | changes


def trained_steps(run):
    return [line["step"] for line in run.metrics if line["phase"] == "train"]
