"""Training runs of a few seconds."""

from agentrl.runs.episodes import read_episodes
from tests.helpers.files import read_lines, write_rows

# Rewards vary even for a random model, so every step changes the weights.
TOY_ENV = """
from agentrl import Environment, Observation, Step

def low_ids(episodes):
    return [sum(0.98**token for token in e.turns[0].output_ids) / 6 for e in episodes]

class Toy(Environment):
    rewards = (low_ids,)

    async def reset(self, task):
        return Observation(task.messages)

    async def step(self, reply):
        return Step(done=True)
"""


def toy_flags(folder, model, steps=3):
    """Flags for a run of a few seconds."""
    (folder / "toy.py").write_text(TOY_ENV)
    data = write_rows(
        folder / "tasks.jsonl", [{"messages": [{"role": "user", "content": f"Say {i}"}]} for i in range(4)]
    )
    flags = {"env": folder / "toy.py", "model": model, "data": data, "eval.data": data, "out": folder / "run"}
    flags |= {"steps": steps, "batch": 2, "group": 4, "warm_start.steps": 0, "rollout.max_new_tokens": 6}
    return ["train", *(f"--{name}={value}" for name, value in flags.items()), "--optim.lr=0.01", "--compute.device=cpu"]


# Its turns take a time that no seed fixes, and its reward draws on the global generator.
SLOW_ENV = """
import asyncio, os, random
from agentrl import Environment, Observation, Reply, Step

def low_ids(episodes):
    return [sum(0.98**token for token in e.ids[-9:]) / 6 + random.random() / 100 for e in episodes]

class Slow(Environment):
    rewards = (low_ids,)

    async def reset(self, task):
        self.turns = 0
        return Observation(task.messages)

    async def step(self, reply):
        await asyncio.sleep(os.urandom(1)[0] / 10000)
        self.turns += 1
        return Step([{"role": "user", "content": "More."}], self.turns == 2)

    def demonstrate(self, task):
        return [Reply(task.id), Reply("ok")]
"""


def episodes_by_step(run):
    return [list(read_episodes(path)) for path in sorted(run.glob("episodes/train-*"))]


def record(run):
    """All of a run but its timings."""
    lines = []
    for line in read_lines(run / "metrics.jsonl"):
        lines.append({name: value for name, value in line.items() if not name.startswith("seconds")})
    files = [*run.glob("model/*.safetensors"), *run.glob("episodes/*")]
    assert any(path.suffix == ".safetensors" for path in files)
    return lines, {path.name: path.read_bytes() for path in files}


def stop_after(monkeypatch, phase, step):
    """Ends the run as that step begins, as a kill would: nothing more is saved."""
    from agentrl.training import steps
    from agentrl.training.checkpointing import Checkpointer

    seed_step = steps.seed_step

    def dying(seed, *now):
        if now == (phase, step):
            monkeypatch.setattr(Checkpointer, "save", lambda checkpointer: None)
            raise SystemExit(9)
        seed_step(seed, *now)

    monkeypatch.setattr(steps, "seed_step", dying)


def resumable_flags(folder, model):
    """For a run with a warm start, a reference, several updates a step and evaluations. It has no --out."""
    base = [flag for flag in toy_flags(folder, model, 6) if not flag.startswith("--out")]
    (folder / "toy.py").write_text(SLOW_ENV)
    more = "--warm_start.steps=3 --warm_start.lr=0.05 --loss.beta=0.1 --optim.minibatch=1 --eval.every=2"
    return [*base, *more.split(), "--checkpoint.every=2", "--rollout.max_new_tokens=12", "--template=chatml"]
