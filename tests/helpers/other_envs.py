"""Playing and training the environments that come from others' packages."""

import asyncio
import functools
import importlib.util

from agentrl import Episode, Reply, StopReason
from agentrl.config.settings import RewardSettings, RolloutSettings, Source
from agentrl.rollout.rewards.scorer import Scorer
from agentrl.rollout.session import EnvSpec, play_saved, score
from agentrl.runs.episodes import read_episodes
from agentrl.training.setup.env_classes import load_environment
from agentrl.training.setup.env_tasks import own_tasks
from tests.helpers.processes import require
from tests.helpers.recipes import metric_lines

# A random model solves nothing, so this term makes its rewards differ.
VARYING_REWARD = "def varying(episode):\n    return sum(episode.turns[0].output_ids) % 7 / 100\n"


def require_package(name):
    require(importlib.util.find_spec(name), f"needs the package {name}: run make others")


def tasks_of(env, split, **env_args):
    return own_tasks(Source(env=env, env_args=env_args), split, most=10_000)


def play_together(env, scripts, tools=(), **env_args):
    """The scored episodes, or failures, of pairs of a task and its replies. A reply may be plain text."""
    env_class = load_environment(env)
    scorer = Scorer(env_class.rewards, RewardSettings(), step_rewards=env_class.step_rewards)
    specs = {"": EnvSpec(functools.partial(env_class, tools, **env_args), scorer)}

    async def play(task, replies):
        replies = tuple(Reply(reply) if isinstance(reply, str) else reply for reply in replies)
        recorded = Episode(task, (), (), StopReason.DONE, replies=replies)
        return await play_saved(specs, recorded, RolloutSettings(turns=100))

    async def play_all():
        return await score(specs, await asyncio.gather(*(play(*script) for script in scripts)))

    return asyncio.run(play_all())


def play_one(env, task, replies, tools=(), **env_args):
    return play_together(env, [(task, replies)], tools, **env_args)[0]


def train_one_step(cli, folder, model, recipe, *flags):
    """Checks that the step changed the weights. Returns its line of metrics, and its episodes."""
    (folder / "rewards.py").write_text(VARYING_REWARD)
    small = ["--steps=1", "--batch=2", "--group=4", "--eval.limit=2", "--rollout.max_new_tokens=12"]
    small += [f"--reward.functions={folder}/rewards.py:varying", f"--model={model}", f"--out={folder}/run"]
    status, _, err = cli("train", "--config", recipe, *small, *flags)
    assert status == 0, err

    [line] = metric_lines(folder / "run")
    assert line["dropped"] == 0, err
    assert line["grad_norm"] > 0
    assert line["logprob_gap"] < 1e-3
    return line, list(read_episodes(folder / "run/episodes/train-000001.jsonl"))
