"""A few steps of each objective give the stored losses and weights.

A change that is meant to alter what is learned stores them again: `python -m tests.unit.training.test_golden`.
"""

import json
import tempfile
from pathlib import Path

import pytest
from safetensors.torch import load_file

from agentrl.cli import main
from tests.helpers.files import STORED

GOLDEN = Path(__file__).with_name("golden.json")
MODEL = STORED / "base"

# Two turns, with a reward for the first, so that masks and credit take part. Rewards vary even for a random model.
ENVIRONMENT = """
from agentrl import Environment, Observation, Reply, Step

def low_ids(episode):
    return sum(0.99**token for turn in episode.turns for token in turn.output_ids) / 6

class Twice(Environment):
    rewards = (low_ids,)

    async def reset(self, task):
        self.asked_again = False
        return Observation(task.messages)

    async def step(self, reply):
        if self.asked_again:
            return Step(done=True)
        self.asked_again = True
        return Step([{"role": "user", "content": "Again"}], rewards={"brevity": -len(reply.text) / 50})

    def demonstrate(self, task):
        return [Reply(""), Reply("a")]
"""
PROMPTS = [{"messages": [{"role": "user", "content": f"Say {i}"}]} for i in range(6)]
PAIRS = [{"prompt": f"Is {i} a number?", "chosen": "Yes it is", "rejected": f"No, {i} is not"} for i in range(6)]
COMPLETIONS = [{"prompt": f"Is {i} a number?", "completion": f"Yes, {i} is"} for i in range(6)]

SHARED_FLAGS = "--steps=3 --batch=4 --optim.minibatch=2 --optim.lr=0.002 --eval.every=3 --compute.device=cpu"
RL_FLAGS = (
    "--group=6 --warm_start.steps=40 --warm_start.batch=1 --warm_start.lr=0.02 --rollout.max_new_tokens=8 "
    "--rollout.temperature=0.8 --optim.final_lr_ratio=0.2"
)
RUNS = {
    "cispo": (PROMPTS, f"{RL_FLAGS} --lora.rank=0 --loss.beta=0.05 --loss.credit=turn"),
    "ppo": (PROMPTS, f"{RL_FLAGS} --lora.rank=0 --config=ppo --loss.beta=0.05 --loss.kl=reward"),
    "dpo": (PAIRS, "--config=dpo --optim.final_lr_ratio=0.2"),
    "sft": (COMPLETIONS, "--config=sft --reward.clip=3"),
}
FIGURES = ("loss", "grad_norm", "reward", "turns", "value_loss", "tokens_sampled", "tokens_computed")


def train(objective, folder):
    """The run's figures, by name: its metrics at each step, and the norm of each trained weight."""
    rows, flags = RUNS[objective]
    environment = folder / "twice.py"
    environment.write_text(ENVIRONMENT)
    data = folder / "data.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    run = folder / "run"
    paths = [f"--model={MODEL}", f"--env={environment}", f"--data={data}", f"--eval.data={data}", f"--out={run}"]
    assert main(["train", *paths, *SHARED_FLAGS.split(), *flags.split()]) == 0

    figures = {}
    for text in (run / "metrics.jsonl").read_text().splitlines():
        line = json.loads(text)
        if line["phase"] == "warm_start" and line["step"] % 10:
            continue
        for name in FIGURES:
            if line.get(name) is not None:
                figures[f"{line['phase']} {line['step']} {name}"] = line[name]
    [weights] = (run / "model").glob("*.safetensors")
    for name, weight in load_file(weights).items():
        figures[name] = weight.norm().item()
    return figures


@pytest.mark.parametrize("objective", RUNS)
def test_training_gives_the_stored_losses_and_weight_norms(objective, tmp_path, monkeypatch):
    monkeypatch.setattr("agentrl.cli.process.prepare_process", lambda: None)
    stored = json.loads(GOLDEN.read_text())[objective]
    assert train(objective, tmp_path) == pytest.approx(stored, rel=1e-3, abs=1e-5)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        results = {name: train(name, Path(tempfile.mkdtemp(dir=scratch))) for name in RUNS}
    GOLDEN.write_text(json.dumps(results, indent=1) + "\n")
