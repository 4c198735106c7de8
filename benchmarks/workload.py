"""What every contender gets: the same model, tasks, tools and settings."""

import itertools
import json
import random
import resource
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from agentrl.config.config import Config
from agentrl.config.settings import LossSettings, OptimSettings, RewardSettings, RolloutSettings
from agentrl.config.upgrade import MINIMIND_TERMS
from agentrl.data.tasks import shuffled
from agentrl.episode import Episode, Json, StopReason, Task, Turn
from agentrl.training.setup.tasks import load_split

GROUP = 8
# Plain CISPO in groups of one size and at fixed rates, which TRL can do too.
RECIPE = ["--config=smollm2", "--warm_start.lr=2e-4", "--optim.lr=1e-5", "--loss.respell=false"]
# That recipe's own settings, for the scripts that can't parse it: `make gpu` runs on hosts that lack the parser.
SETTINGS = Config(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    rollout=RolloutSettings(turns=3, temperature=0.8, max_new_tokens=96, max_tokens=2048),
    reward=RewardSettings(terms=MINIMIND_TERMS, clip=3.0),
    loss=LossSettings(advantage="group"),
    optim=OptimSettings(lr=2.5e-4, target_kl=None, final_lr_ratio=0.2, minibatch=6),
)
# What each workload adds to those settings.
WORKLOAD_FLAGS = {
    "tools": ["--warm_start.steps=0"],
    "agent": [
        f"--env={Path(__file__).with_name('help_desk.py')}",
        "--reward.terms=null",
        "--rollout.turns=5",
        "--rollout.max_tokens=4096",
        "--warm_start.steps=16",
        "--warm_start.batch=3",
        "--warm_start.final_lr_ratio=0.1",
    ],
}
FIRST_ORDINARY_TOKEN = 100  # the special tokens have lower ids


def settings_of(workload: str) -> Config:
    from agentrl.config.parsing import parse_config  # late, since `make gpu` runs on hosts without its parser

    return parse_config([*RECIPE, *WORKLOAD_FLAGS[workload]])


def first_tasks(count: int, config: Config = SETTINGS) -> list[Task]:
    """The first tasks that `agentrl train` would take, in its order."""
    tasks = load_split(config, config.sources()[""], "train", "data")
    return list(itertools.islice(shuffled(tasks, f"{config.seed}/train"), count))


def random_prompts(count: int, length: int, vocab_size: int) -> list[tuple[int, ...]]:
    """Prompts of random tokens. Each starts with another token, so that no two share a prefix."""
    rng = random.Random(0)
    prompts = []
    for index in range(count):
        rest = rng.choices(range(FIRST_ORDINARY_TOKEN, vocab_size), k=length - 1)
        prompts.append((FIRST_ORDINARY_TOKEN + index, *rest))
    return prompts


def one_turn_episode(turn: Turn) -> Episode:
    """An episode of tokens alone, without a task or messages."""
    return Episode(Task("", ()), (), (turn,), StopReason.DONE)


def alternating_advantages(count: int) -> list[float]:
    """1, -1, 1 and so on. None is 0, so no episode can be left out of the update."""
    return [(-1.0) ** index for index in range(count)]


def print_result(steps: Sequence[Json]) -> None:
    """Prints a line of JSON: each figure's mean over the steps, the first step's time, and the peak memory."""
    result = {}
    for key in steps[0]:
        result[key] = fmean(step[key] for step in steps)
    result["first_seconds"] = steps[0]["seconds"]  # it includes taking memory from the system
    peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    result["peak_gb"] = peak_kib * 1024 / 1e9
    print(json.dumps(result))
