"""Builds the parts of a job from its settings, the cheap ones first, so that bad input fails before long work."""

import contextlib
import dataclasses
import functools
import inspect
import logging
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from agentrl.chat.template import Chat
from agentrl.config import Config
from agentrl.data.tasks import read_tasks
from agentrl.engines.engine import Engine
from agentrl.environment import Environment
from agentrl.episode import Task
from agentrl.errors import InputError, brief
from agentrl.files import content, load_module, locate
from agentrl.rewards.scorer import Scorer
from agentrl.rollout import Rollouts
from agentrl.tooling.plugins import open_tools

if TYPE_CHECKING:
    from agentrl.learn.policy import Policy

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Agent:
    """A policy, an engine that samples from it, and the world that it acts in."""

    policy: "Policy"
    engine: Engine
    rollouts: Rollouts


def load_environment(name: str) -> type[Environment]:
    module = load_module(locate(name, content("envs"), ".py", "env"))
    found = [
        value
        for value in vars(module).values()
        if inspect.isclass(value) and issubclass(value, Environment) and value.__module__ == module.__name__
    ]
    if len(found) != 1 or inspect.isabstract(found[0]):
        raise InputError(f"env: {name} must define exactly one subclass of agentrl.Environment, with reset and step")
    if not all(inspect.iscoroutinefunction(method) for method in (found[0].reset, found[0].step)):
        raise InputError(f"env: in {name}, reset and step must be `async def`")
    try:
        found[0](())
    except Exception as error:
        raise InputError(f"env: {found[0].__name__}(tools) failed: {brief(error)}") from error
    return found[0]


def own_tasks(env: str) -> Path:
    """The folder of a built-in environment's task files."""
    return content("datasets") / Path(env).stem


def load_tasks(env: str, name: str, setting: str) -> list[Task]:
    """A task file, or one of the environment's by its name."""
    if name == "train" and not own_tasks(env).is_dir():
        raise InputError(f"{env} comes with no tasks. Pass --data FILE.")
    return read_tasks(locate(name, own_tasks(env), ".jsonl", setting))


def _check_model_path(name: str) -> None:
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise InputError(f"model: there is no folder {name}")
    if Path(name, "run.json").is_file():
        raise InputError(f"model: {name} is a run. Pass its model, {Path(name, 'model')}, or one of its checkpoints.")


def _capped(rollouts: Rollouts, context: int | None, whose: str) -> Rollouts:
    if context is None or context >= rollouts.settings.max_tokens:
        return rollouts
    log.info("Episodes end at %d tokens, the most that the %s takes.", context, whose)
    return dataclasses.replace(rollouts, settings=dataclasses.replace(rollouts.settings, max_tokens=context))


@contextlib.asynccontextmanager
async def open_agent(config: Config, tasks: Sequence[Task], folder: Path) -> AsyncIterator[Agent]:
    """`tasks` are checked to fit. The engine may write in `folder`. All that is started ends with the block."""
    env = load_environment(config.env)
    scorer = Scorer(env.rewards, config.reward)
    _check_model_path(config.model)
    with contextlib.ExitStack() as stack:
        tools = stack.enter_context(open_tools(config.tools, config.tool))
        if config.engine == "sglang":
            from agentrl.engines.sglang.server import check_available

            check_available(config.sglang)

        import torch  # only now: it takes seconds

        from agentrl.learn import loading
        from agentrl.learn.policy import Policy

        device, dtype = loading.choose_device(config.compute)
        tokenizer, stop_ids, context = loading.load_tokenizer(config.model)
        chat = Chat(tokenizer, config.template, stop_ids)
        if config.reward.model:
            from agentrl.rewards.model import RewardModel

            scorer = Scorer(env.rewards, config.reward, RewardModel(config.reward, device, dtype))
        rollouts = _capped(Rollouts(functools.partial(env, tools), chat, scorer, config.rollout), context, "model")
        await rollouts.check(tasks)

        log.info("Loading %s on %s in %s.", config.model, device, str(dtype).removeprefix("torch."))
        torch.manual_seed(config.seed)
        policy = Policy(config.model, config.lora, config.compute)
        engine: Engine
        if config.engine == "sglang":
            from agentrl.engines.sglang.engine import open_sglang

            engine = stack.enter_context(open_sglang(config.sglang, policy, rollouts.settings.max_tokens, folder))
        else:
            from agentrl.engines.local import LocalEngine

            engine = LocalEngine(config.local)
        if (capped := _capped(rollouts, engine.context, "server")) is not rollouts:
            await capped.check(tasks)
        yield Agent(policy, engine, capped)
