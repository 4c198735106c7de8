"""Builds what samples episodes: a policy, an engine, and the runner that plays them."""

import contextlib
import dataclasses
import logging
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agentrl.chat.loading import check_model_path, load_limits, load_tokenizer
from agentrl.chat.template import Chat
from agentrl.config.config import Config
from agentrl.config.settings import LoraSettings, RolloutSettings
from agentrl.engines.engine import Engine
from agentrl.episode import Task
from agentrl.model.context import load_context
from agentrl.rollout.runner import ApiRunner, RolloutRunner
from agentrl.rollout.session import EnvSpec
from agentrl.training.setup.environments import open_env_specs
from agentrl.training.setup.llms import load_llm

if TYPE_CHECKING:
    import torch

    from agentrl.model.policy import Policy
    from agentrl.rollout.agents.player import AgentPlayer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inference:
    policy: "Policy"
    engine: Engine
    runner: RolloutRunner


@contextlib.asynccontextmanager
async def open_inference(
    config: Config, tasks: Sequence[Task], now: datetime | None = None, logs: Path | None = None
) -> AsyncIterator[Inference]:
    """Samples from `config.model` as it is, outside a run. An agent's output goes to the folder `logs`."""
    if config.servers and config.servers.weights == "adapter":  # a trained adapter is merged in as it loads
        by_disk: dict[str, Any] = {config.engine: dataclasses.replace(config.servers, weights="disk")}
        config = dataclasses.replace(config, **by_disk)
    config = dataclasses.replace(config, lora=LoraSettings(rank=0))
    # Only a server needs a folder, which a kill would leave behind.
    with tempfile.TemporaryDirectory(prefix="agentrl-") if config.servers else contextlib.nullcontext() as scratch:
        folder = Path(scratch) if scratch else None
        opening = open_sampling(config, lambda runner: runner.check(tasks), folder, now, frozen=True, logs=logs)
        async with opening as inference:
            if config.engine == "local":
                inference.policy.halve_frozen_weights(may_round=config.compute.precision == "auto")
            await inference.engine.update_weights(inference.policy, version=0)
            yield inference


@contextlib.asynccontextmanager
async def open_sampling(
    config: Config,
    check_tasks: Callable[[RolloutRunner], Awaitable[None]],
    folder: Path | None,
    now: datetime | None = None,
    connect: bool = True,
    frozen: bool = False,
    logs: Path | None = None,
) -> AsyncIterator[Inference]:
    """Loads the policy, once `check_tasks` has tried the tasks. All that is started ends with the block.

    Servers and agents write in `folder`. `now` is the date that chat templates see. A process that leaves the servers
    to another does not `connect`, and gets a local engine that stays unused. A `frozen` policy is not trained.
    """
    check_model_path(config.model)
    uses_servers = config.engine != "local" and connect
    if uses_servers:
        from agentrl.engines.backends import backend_of, warn_of_other_engines_settings
        from agentrl.engines.remote.connecting import check_available

        warn_of_other_engines_settings(config)
        check_available(backend_of(config))

    # The checks come before any weights, and so before a reward model. Otherwise the tools go first: they fail faster.
    if config.reward.model:
        _check_machine(config, uses_servers)
    plays = connect or config.engine == "local"
    async with contextlib.AsyncExitStack() as stack:
        env_specs = stack.enter_context(open_env_specs(config))
        if not config.reward.model:
            _check_machine(config, uses_servers)
        agent = await stack.enter_async_context(_open_agent(config, logs or folder, env_specs)) if plays else None

        from agentrl.model.loading import choose_device  # only now, since importing torch takes seconds

        device, dtype = choose_device(config.compute)
        chat, limits = load_chat(config, now)
        runner = RolloutRunner(env_specs, chat, limits, agent)
        if plays:
            await check_tasks(runner)

        policy = _load_policy(config, device, dtype, frozen)
        with _open_engine(config, policy, runner, folder, device, uses_servers) as engine:
            server_limits = _limit_context(limits, engine.context, "server")
            if server_limits != limits:
                runner = dataclasses.replace(runner, settings=server_limits)
                await check_tasks(runner)
            yield Inference(policy, engine, runner)


@contextlib.asynccontextmanager
async def open_api_runner(config: Config, logs: Path | None = None) -> AsyncIterator[ApiRunner]:
    """Samples from `config.model` at `config.api.url`."""
    llm = load_llm("api", config.api, config.model, config.compute)
    with open_env_specs(config) as env_specs:
        async with _open_agent(config, logs, env_specs) as agent:
            yield ApiRunner(env_specs, llm, config.rollout, config.api.concurrency, agent)


def _open_agent(
    config: Config, folder: Path | None, env_specs: Mapping[str, EnvSpec]
) -> "contextlib.AbstractAsyncContextManager[AgentPlayer | None]":
    if not config.agent.is_set:
        return contextlib.nullcontext()
    from agentrl.rollout.agents.player import open_player

    return open_player(config.agent, config.rollout, folder, env_specs.values())


def _check_machine(config: Config, uses_servers: bool) -> None:
    from agentrl.training.setup.checks.result import require
    from agentrl.training.setup.checks.run import cheap_checks

    require(cheap_checks(config, uses_servers))


def load_chat(config: Config, now: datetime | None) -> tuple[Chat, RolloutSettings]:
    """The model's chat template, and the limits of an episode within the model's context."""
    stop_ids = load_limits(config.model, config.trust_remote_code).stop_ids
    limits = _limit_context(config.rollout, load_context(config.model, config.trust_remote_code), "model")
    tokenizer = load_tokenizer(config.model, config.trust_remote_code)
    return Chat(tokenizer, config.template, stop_ids, now, limits.max_tokens), limits


def _limit_context(limits: RolloutSettings, context: int | None, owner: str) -> RolloutSettings:
    if context is None or context >= limits.max_tokens:
        return limits
    log.info("Episodes end at %d tokens, the most that the %s takes.", context, owner)
    return dataclasses.replace(limits, max_tokens=context)


def _load_policy(config: Config, device: "torch.device", dtype: "torch.dtype", frozen: bool) -> "Policy":
    import torch

    from agentrl.model.loading import DTYPES
    from agentrl.model.policy import Policy

    log.info("Loading %s on %s in %s.", config.model, device, str(dtype).removeprefix("torch."))
    torch.manual_seed(config.seed)
    compute = config.compute
    if config.engine != "local" and config.parallel.mode == "fsdp":
        # Nothing samples from this copy, so only its shards go to the device.
        precision: Any = next(name for name in DTYPES if DTYPES[name] == dtype)
        compute = dataclasses.replace(compute, device="cpu", precision=precision)
    return Policy(config.model, config.lora, compute, trust_remote_code=config.trust_remote_code, frozen=frozen)


@contextlib.contextmanager
def _open_engine(
    config: Config,
    policy: "Policy",
    runner: RolloutRunner,
    folder: Path | None,
    device: "torch.device",
    uses_servers: bool,
) -> Iterator[Engine]:
    if uses_servers:
        from agentrl.engines.backends import backend_of
        from agentrl.engines.remote.opening import open_remote_engine

        assert folder
        tokenizer = runner.chat.tokenizer if config.agent.is_set else None  # only an agent can ask for a grammar
        max_tokens = runner.settings.max_tokens
        with open_remote_engine(backend_of(config), policy, max_tokens, folder, device, tokenizer) as engine:
            yield engine
    else:
        from agentrl.engines.local.engine import LocalEngine

        # A repeatable engine waits for every open episode, which is what partial rollouts are there to avoid.
        # Agents may be waiting for each other, as for a pool of connections.
        repeatable = False if config.rollout.partial or config.agent.is_set else config.local.repeatable
        yield LocalEngine(dataclasses.replace(config.local, repeatable=repeatable))
