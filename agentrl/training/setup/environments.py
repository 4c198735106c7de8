"""Gives each of a run's environments its settings, its tools and its rewards."""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

from agentrl.config.config import Config
from agentrl.config.settings import AGENT_TERM, Source
from agentrl.engines.clients.user import RecordedUser
from agentrl.environment import TOOL_MARK, Environment, Reward, Tool
from agentrl.errors import InputError
from agentrl.rollout.instance import defines
from agentrl.rollout.rewards.functions import Term
from agentrl.rollout.rewards.judge import JUDGE_TERM
from agentrl.rollout.rewards.scorer import Scorer, check_weights
from agentrl.rollout.session import EnvSpec
from agentrl.system.files.given import find_given
from agentrl.system.files.modules import load_function, names_function
from agentrl.tools.mcp_servers import most_open_episodes
from agentrl.training.setup.env_args import constructor_arguments, user_parameter
from agentrl.training.setup.env_classes import FoundEnv, find_environment, load_environment, own_terms
from agentrl.training.setup.llms import load_judge, load_user
from agentrl.training.setup.toolbox import Toolbox, open_toolbox


def env_factory(source: Source, tools: Sequence[Tool] = ()) -> Callable[[], Environment]:
    """Makes instances of the source's environment. Raises InputError if its `env_args` don't fit."""
    env_class = load_environment(source.env)
    arguments = constructor_arguments(env_class, source.env_args)
    user_name = user_parameter(env_class)
    if user_name:
        arguments[user_name] = RecordedUser()  # an episode puts its own in this one's place
    return functools.partial(env_class, tools, **arguments)


@contextlib.contextmanager
def open_env_specs(config: Config, samples: bool = True) -> Iterator[dict[str, EnvSpec]]:
    """The run's environments, by the name that their tasks carry. Their tools run until the block ends.

    Unless the caller `samples` new episodes, no simulated user is loaded.
    """
    sources = config.sources()
    found = {name: find_environment(source.env) for name, source in sources.items()}
    extra_terms = _load_reward_terms(config.reward.functions)
    for name, env in found.items():
        constructor_arguments(env.env_class, sources[name].env_args)
        has_judge = config.reward.model or config.judge.model or extra_terms
        if "model" in env.env_class.rewards and not has_judge and not config.loss.offline:
            raise InputError(
                f"env: {sources[name].env} needs a judge of its replies. Pass --reward.model or --judge.model."
            )
        if JUDGE_TERM in [*env.env_class.rewards, *extra_terms] and not config.judge.model and not config.loss.offline:
            raise InputError("the reward term judge needs a model. Pass --judge.model NAME.")

    with_user = [sources[name].env for name, env in found.items() if user_parameter(env.env_class)]
    needs_user = with_user and samples and not config.loss.offline
    if needs_user and not config.user.model:
        raise InputError(f"env: {with_user[0]} needs a model to play the user. Pass --user.model NAME.")
    if config.user.model and not with_user:
        raise InputError("user.model is set, but the environment has no simulated user. Try --env dialogue.")

    hosts_agent = bool(config.agent.command) and all(defines(e.env_class, "agent_workspace") for e in found.values())

    def make_scorer(name: str, models: Sequence[Term]) -> Scorer:
        if config.agent.is_set and not hosts_agent:  # the environment then only demonstrates
            return Scorer([*models, *extra_terms], config.reward, [AGENT_TERM], config.rollout.timeout)
        own = own_terms(config, sources[name])
        added = [term for term in extra_terms if not isinstance(term, str) or term not in own]
        step_rewards = found[name].env_class.step_rewards
        return Scorer([*models, *own, *added], config.reward, step_rewards, config.rollout.timeout)

    # Without the models, so that a misspelt name is refused before they are loaded.
    later_terms = [JUDGE_TERM] if config.judge.model else []
    check_weights([make_scorer(name, ()) for name in found], later_terms)

    with open_toolbox(config) as toolbox:
        tools = {name: _tools_of(env, config, toolbox) for name, env in found.items()}
        judge = load_judge(config)
        make_user = load_user(config) if needs_user else None
        models = [term for term in (judge, _load_reward_model(config)) if term]
        most_open = config.rollout.concurrency or most_open_episodes(itertools.chain(*tools.values()))
        slots = asyncio.Semaphore(most_open) if most_open else None
        env_specs = {}
        for name, env in found.items():
            make_env = env_factory(sources[name], tools[name])
            scorer = make_scorer(name, models)
            user = user_parameter(env.env_class)
            env_specs[name] = EnvSpec(make_env, scorer, slots, user, make_user, most_open, hosts_agent)
        yield env_specs


@contextlib.contextmanager
def open_env_tools(config: Config) -> Iterator[Sequence[Tool]]:
    """The tools that the settings give their environment, for use outside an episode."""
    with open_toolbox(config) as toolbox:
        yield _tools_of(find_environment(config.env), config, toolbox)


def _tools_of(env: FoundEnv, config: Config, toolbox: Toolbox) -> Sequence[Tool]:
    """Tools that an environment's module defines or imports take the place of the built-in ones."""
    uses = tuple(env.env_class.uses)
    members = vars(env.module).values() if env.module else ()
    functions = [value for value in members if callable(value) and hasattr(value, TOOL_MARK)]
    if not functions or not env.module:
        return toolbox.tools(uses=uses)
    if not env.is_given:
        return toolbox.tools(str(env.module.__file__), uses=uses)
    if env.module.__name__ == "__main__" and config.tools:  # a notebook also holds the tools of earlier tries
        functions = [given.value for given in find_given(config.tools) if given.value in functions]
    return toolbox.tools(*functions, uses=uses)


def _load_reward_terms(specs: Sequence[str]) -> list[str | Reward]:
    """Functions, and the names of built-in terms."""
    return [load_function(spec, "reward.functions") if names_function(spec) else spec for spec in specs]


def _load_reward_model(config: Config) -> Term | None:
    if not config.reward.model:
        return None
    from agentrl.model.loading import choose_device
    from agentrl.rollout.rewards.model import RewardModel

    device, dtype = choose_device(config.compute)
    return RewardModel(config.reward, device, dtype, offload="reward_model" in config.compute.offload)
