"""Builds the parts of a job from its settings, the cheap ones first, so that bad input fails before long work."""

import contextlib
import dataclasses
import functools
import inspect
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from agentrl.chat.loading import check_model_path, load_limits, load_tokenizer
from agentrl.chat.template import Chat
from agentrl.config import Config
from agentrl.data.rows import HUB
from agentrl.data.tasks import read_tasks
from agentrl.engines.engine import Engine
from agentrl.environment import TOOL_MARK, Environment, Reward
from agentrl.episode import Episode, Task
from agentrl.errors import InputError, brief
from agentrl.files import content, load_function, load_module, locate, names_function
from agentrl.ranks import Ranks
from agentrl.rewards.scorer import Scorer, check_weights
from agentrl.rollout import Rollouts
from agentrl.toolbox import Toolbox
from agentrl.world import World

if TYPE_CHECKING:
    from agentrl.learn.policy import Policy

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Agent:
    """A policy, an engine that samples from it, and the world that it acts in."""

    policy: "Policy"
    engine: Engine
    rollouts: Rollouts
    ranks: Ranks
    by_lead: bool  # whether the lead alone samples, as it does through servers. The others' engines then stay unused.

    async def sampling(self, work: Callable[[], Awaitable[T]]) -> T:
        """Runs `work` on the ranks that sample, and gives all its result."""
        return await (self.ranks.from_lead(work) if self.by_lead else work())

    async def sample(self, tasks: Sequence[Task], size: int, seed: str, greedy: bool = False) -> list[list[Episode]]:
        """Within `sampling`."""
        return await self.rollouts.sample(self.engine, tasks, size, seed, greedy, None if self.by_lead else self.ranks)


def _env_file(name: str) -> Path:
    return locate(name, content("envs"), ".py", "env")


def load_environment(name: str) -> type[Environment]:
    module = load_module(_env_file(name))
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


def find_tasks(env: str, name: str, setting: str) -> str | Path:
    """A task file, a hub data set, or one of the environment's files by its name."""
    if name == "train" and not own_tasks(env).is_dir():
        raise InputError(f"{env} comes with no tasks. Pass --data FILE.")
    return name if name.startswith(HUB) else locate(name, own_tasks(env), ".jsonl", setting)


def load_tasks(env: str, name: str, setting: str, world: str = "") -> list[Task]:
    return read_tasks(find_tasks(env, name, setting), env=world)


def _reward_model(config: Config) -> Reward | None:
    if not config.reward.model:
        return None
    from agentrl.learn.loading import choose_device
    from agentrl.rewards.model import RewardModel

    return RewardModel(config.reward, *choose_device(config.compute))


@contextlib.contextmanager
def open_worlds(config: Config) -> Iterator[dict[str, World]]:
    """Tools that an environment's file defines take the place of the built-in ones."""
    envs = {name: load_environment(source.env) for name, source in config.sources().items()}
    added = [load_function(f, "reward.functions") if names_function(f) else f for f in config.reward.functions]
    for source, env in zip(config.sources().values(), envs.values(), strict=True):
        if "model" in env.rewards and not (config.reward.model or added or config.loss.offline):
            raise InputError(f"env: {source.env} needs a judge of its replies. Pass --reward.model NAME.")

    def scorers(model: Reward | None) -> list[Scorer]:
        return [Scorer([*env.rewards, *added], config.reward, model, env.step_rewards) for env in envs.values()]

    check_weights(scorers(None), config.reward)
    with contextlib.closing(Toolbox(config)) as toolbox:
        makers = []
        for env, source in zip(envs.values(), config.sources().values(), strict=True):
            file = _env_file(source.env)
            has_tools = any(callable(v) and hasattr(v, TOOL_MARK) for v in vars(load_module(file)).values())
            makers.append(functools.partial(env, toolbox.tools(*[str(file)] * has_tools, uses=tuple(env.uses))))
        yield dict(zip(envs, map(World, makers, scorers(_reward_model(config))), strict=True))


def _capped(rollouts: Rollouts, context: int | None, whose: str) -> Rollouts:
    if context is None or context >= rollouts.settings.max_tokens:
        return rollouts
    log.info("Episodes end at %d tokens, the most that the %s takes.", context, whose)
    return dataclasses.replace(rollouts, settings=dataclasses.replace(rollouts.settings, max_tokens=context))


def check_objective(config: Config) -> None:
    """What the settings name for learning can be had. No weights are read."""
    for setting, spec in (("loss.name", config.loss.name), ("loss.advantage", config.loss.advantage or "")):
        if names_function(spec):
            load_function(spec, setting)
    if config.loss.has_critic and (name := config.critic.model) and name != "policy":
        try:
            check_model_path(name)
            words = load_tokenizer(name).get_vocab()
        except InputError as error:
            raise InputError(f"critic.{error}") from None
        if words != load_tokenizer(config.model).get_vocab():
            raise InputError(f"critic.model: {name} reads the policy's tokens, so it must have the same tokenizer")


@contextlib.asynccontextmanager
async def open_agent(
    config: Config, tasks: Sequence[Task], folder: Path, now: datetime | None = None, ranks: Ranks | None = None
) -> AsyncIterator[Agent]:
    """`tasks` are checked to fit. The engine may write in `folder`. All that is started ends with the block."""
    check_model_path(config.model)
    ranks, remote = ranks or Ranks(), config.engine == "sglang"
    if remote and ranks.lead:
        from agentrl.engines.sglang.server import check_available

        check_available(config.sglang)
    with contextlib.ExitStack() as stack:
        worlds = stack.enter_context(open_worlds(config))

        import torch  # only now: it takes seconds

        from agentrl.learn.loading import DTYPES, choose_device
        from agentrl.learn.policy import Policy

        device, dtype = choose_device(config.compute)
        stop_ids, context = load_limits(config.model)
        chat = Chat(load_tokenizer(config.model), config.template, stop_ids, now)
        rollouts = _capped(Rollouts(worlds, chat, config.rollout), context, "model")
        await rollouts.check(tasks)

        log.info("Loading %s on %s in %s.", config.model, device, str(dtype).removeprefix("torch."))
        torch.manual_seed(config.seed)
        compute = config.compute
        if remote and config.parallel.mode == "fsdp":  # only its shards go to the device
            precision: Any = next(name for name, known in DTYPES.items() if known == dtype)
            compute = dataclasses.replace(compute, device="cpu", precision=precision)
        policy = Policy(config.model, config.lora, compute)
        engine: Engine
        if remote and ranks.lead:
            from agentrl.engines.sglang.engine import open_sglang

            engine = stack.enter_context(
                open_sglang(config.sglang, policy, rollouts.settings.max_tokens, folder, device)
            )
        else:
            from agentrl.engines.local import LocalEngine

            engine = LocalEngine(config.local)
        if (capped := _capped(rollouts, engine.context, "server")) is not rollouts:
            await capped.check(tasks)
        yield Agent(policy, engine, capped, ranks, remote)
