"""Tasks, episodes and a scripted engine."""

import asyncio
import contextlib
import functools
import json

from agentrl import Episode, StopReason, Task, Turn
from agentrl.chat.template import Chat
from agentrl.config.settings import RewardSettings, RolloutSettings
from agentrl.config.upgrade import MINIMIND_TERMS
from agentrl.rollout.fixed_policies import try_fixed_policies
from agentrl.rollout.rewards.scorer import Scorer
from agentrl.rollout.runner import RolloutRunner
from agentrl.rollout.session import EnvSpec
from agentrl.training.setup.env_classes import load_environment
from agentrl.training.setup.environments import open_env_specs
from agentrl.training.setup.tasks import load_split
from tests.helpers.models import (
    tiny_tokenizer,
)

MINIMIND = RewardSettings(terms=MINIMIND_TERMS, clip=3.0)


def token_episode(prompt, output, logprobs=None):
    turn = Turn(tuple(prompt), tuple(output), tuple(logprobs or [-6.0] * len(output)), "stop", 0)
    return Episode(Task("t", ()), (), (turn,), StopReason.DONE)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def ask(question="What is 6 times 7?", **fields):
    return Task("t", ({"role": "user", "content": question},), **fields)


class Script:
    """An engine that gives set replies: a text, to which it adds the stop token, a list of ids, or an exception."""

    context, episode = None, contextlib.nullcontext

    def __init__(self, chat, replies):
        self.chat, self.replies, self.requests = chat, iter(replies), []

    async def generate(self, ids, sampling):
        self.requests.append((ids, sampling))
        reply = next(self.replies)
        if isinstance(reply, Exception):
            raise reply
        if isinstance(reply, str):
            reply = [*self.chat.codec.encode(reply), self.chat.tokenizer.eos_token_id]
        output = tuple(reply[: sampling.max_new_tokens])
        for length in range(1, len(output) if sampling.on_progress else 0):
            sampling.on_progress(Turn(ids, output[:length], (-1.0,) * length, "length", 0))
            for _ in range(3):  # so that a stream sends each token by itself
                await asyncio.sleep(0)
        return Turn(ids, output, (-1.0,) * len(output), "stop" if output[-1] in sampling.stop_ids else "length", 0)

    def idle(self):
        pass


def make_runner(tools=(), chat=None, env=None, reward=None, **settings):
    env = env or load_environment("tools")
    limits = RolloutSettings(**{"max_new_tokens": 400, "turns": 3, "thinking": 0, **settings})
    reward = reward or RewardSettings()
    scorer = Scorer(reward.terms or env.rewards, reward, step_rewards=env.step_rewards, timeout=limits.timeout)
    return RolloutRunner({"": EnvSpec(functools.partial(env, tools), scorer)}, chat or Chat(tiny_tokenizer()), limits)


def play(runner, replies, task=None):
    """One scored episode in which the model says `replies`."""
    return asyncio.run(runner.sample(Script(runner.chat, replies), [task or ask()], 1, "seed"))[0][0]


def fixed_earnings(*flags, split="heldout", count=24, tasks=None):
    """By fixed policy, what it earns on the environment that the flags choose, with its tools really run."""
    from agentrl.config.parsing import parse_config  # late, since `make gpu` runs on hosts without its parser

    config = parse_config([*flags, "--rollout.max_tokens=90000"])
    tasks = tasks or load_split(config, config.sources()[""], split, "data")[:count]
    with open_env_specs(config, samples=False) as env_specs:
        runner = RolloutRunner(env_specs, Chat(tiny_tokenizer()), config.rollout)
        earnings = asyncio.run(try_fixed_policies(runner, tasks, run_tools=True))
    assert [(earned.failures, len(earned.episodes)) for earned in earnings.values()] == [([], len(tasks))] * 5
    return earnings


def paid_tasks(earnings):
    """By fixed policy, the ids of the tasks on which it is paid, if there are any."""
    return {name: [task.id for task in earned.paid] for name, earned in earnings.items() if earned.paid}
