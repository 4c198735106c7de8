"""Checks a run's input and loads its parts. Nothing that the run has stored is changed here.

Cheap checks come first, and torch is imported only after them, so that bad input fails within a second.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from agentrl.chat.loading import adapter_base
from agentrl.config.config import Config
from agentrl.data.tasks import split
from agentrl.episode import Json
from agentrl.errors import InputError
from agentrl.model.distributed.ranks import Ranks
from agentrl.runs.best import best_step
from agentrl.runs.checkpoints import Checkpoints, Position
from agentrl.runs.episodes import read_episodes
from agentrl.runs.folder import RunFolder
from agentrl.runs.held_out import are_other_tasks, split_rule_of
from agentrl.runs.inputs import digests, with_full_paths
from agentrl.runs.monitor.trackers import check_installed
from agentrl.runs.records import episode_file
from agentrl.runs.resume import ResumePoint, find_start
from agentrl.training.curriculum import TaskPlan, TaskPools, plan_tasks, read_pools
from agentrl.training.long_prompts import LongPrompts
from agentrl.training.setup.env_args import with_checked_env_args
from agentrl.training.setup.objective import check_objective
from agentrl.training.setup.sampling import Inference, open_sampling
from agentrl.training.setup.teacher import check_teacher, open_teacher

if TYPE_CHECKING:
    from torch import Tensor

    from agentrl.algorithms.distillation import Teacher
    from agentrl.model.policy import Policy


@dataclass(frozen=True)
class RunPlace:
    """Where a run is written, and by which processes."""

    ranks: Ranks
    folder: RunFolder | None  # only the lead rank has it
    path: Path  # of the folder, as this rank reaches it
    started: datetime


@dataclass(frozen=True)
class RunInput:
    """A run's settings, tasks and starting point, checked."""

    config: Config
    pools: TaskPools
    digests: Json
    checkpoints: Checkpoints
    start: ResumePoint


@dataclass(frozen=True)
class EarlierBest:
    """The best model of a resumed run whose held-out tasks have changed. It is measured again, on the new ones."""

    step: int
    weights: "dict[str, Tensor]"


@dataclass(frozen=True)
class LoadedRun:
    """A run that is ready to train."""

    input: RunInput
    tasks: TaskPlan
    inference: Inference
    policy: "Policy"  # that of `inference`, or under FSDP its shards
    teacher: "Teacher | None"
    earlier_best: EarlierBest | None


def read_input(config: Config, place: RunPlace) -> RunInput:
    """Makes the checks that need no model. Call it outside the event loop."""
    ranks, folder = place.ranks, place.folder
    config = with_checked_env_args(with_full_paths(config))
    check_installed(config.track)
    pools = read_pools(config, ranks.broadcast(folder and split_rule_of(folder)) if config.eval.split else split)
    check_objective(config)
    if config.rollout.partial and config.engine == "local" and ranks.world_size > 1:
        raise InputError("rollout.partial: with several ranks it needs servers. Pass --engine sglang or vllm.")
    if config.teacher.is_wanted:
        ranks.call_on_lead(lambda: check_teacher(config))

    checkpoints = Checkpoints(place.path / "checkpoints", config.warm_start.num_steps if pools.demonstrations else 0)
    input_digests = digests(config)
    train = itertools.chain.from_iterable(pools.train.values())
    start = ranks.broadcast(folder and find_start(folder, checkpoints, config, input_digests, train))
    return RunInput(config, pools, input_digests, checkpoints, start)


@contextlib.asynccontextmanager
async def load_run(run: RunInput, place: RunPlace) -> AsyncIterator[LoadedRun]:
    """Starts the tools and the engine, tries the tasks, and loads the weights. All of that ends with the block."""
    config, ranks = run.config, place.ranks
    if place.folder:
        place.folder.sweep()

    long_prompts = LongPrompts(config, run.pools)
    own_config = _with_share_of_concurrency(config, ranks)
    folder = place.path.resolve()
    async with open_sampling(own_config, long_prompts.check, folder, place.started, ranks.is_lead) as inference:
        chat = inference.runner.chat
        inference.policy.add_stop_ids(chat.turn_end_ids)
        tasks = plan_tasks(config, run.pools, ranks.broadcast(long_prompts.left_out))
        best_place = ranks.broadcast(place.folder and _find_earlier_best(run, tasks, place.folder))
        earlier_best = _load_earlier_best(inference.policy, *best_place) if best_place else None
        _restore(inference, run.start, folder)
        if not _merges_weights(config):
            may_round = ranks.broadcast(place.folder and _may_round_products(config, place.folder))
            inference.policy.halve_frozen_weights(bool(may_round))
        policy = _trainable(inference.policy, config, ranks)
        with open_teacher(config, chat.tokenizer, ranks) as teacher:
            ranks.barrier()  # after it, no rank can refuse anything more
            yield LoadedRun(run, tasks, inference, policy, teacher, earlier_best)


def _with_share_of_concurrency(config: Config, ranks: Ranks) -> Config:
    """With the local engine every rank opens environments, so each may have its part of `rollout.concurrency`."""
    concurrency = config.rollout.concurrency
    if concurrency is None or config.engine != "local":
        return config
    if concurrency < ranks.world_size:
        raise InputError(f"rollout.concurrency must be at least {ranks.world_size}, since every rank plays episodes")
    rollout = dataclasses.replace(config.rollout, concurrency=concurrency // ranks.world_size)
    return dataclasses.replace(config, rollout=rollout)


def _find_earlier_best(run: RunInput, tasks: TaskPlan, folder: RunFolder) -> tuple[int, Path | None] | None:
    """Its step and its folder, if the held-out tasks have changed. If it was not kept, the last model stands in."""
    warm_steps = len(tasks.warm_start_batches)
    history = folder.history_until(run.start.position, warm_steps)
    step = best_step(history)
    if step is None or not are_other_tasks(folder, history, tasks.evaluated):
        return None
    source = run.checkpoints.by_position().get(Position(step, warm_steps))
    if not source and folder.info.get("best") == step and not adapter_base(run.config.model):
        source = folder.path / "best"  # on top of another adapter, it holds merged weights, which don't load
    if not source or not run.start.checkpoint:
        step, source = run.start.position.step, run.start.checkpoint
    return step, source and source.resolve()


def _load_earlier_best(policy: "Policy", step: int, source: Path | None) -> EarlierBest:
    if source:
        policy.restore(source)
    return EarlierBest(step, {name: weight.detach().to("cpu", copy=True) for name, weight in policy.parameters.items()})


def _merges_weights(config: Config) -> bool:
    """Servers, FSDP and a run on top of another adapter need the adapters added to weights in fp32."""
    return config.engine != "local" or config.parallel.mode == "fsdp" or bool(adapter_base(config.model))


def _may_round_products(config: Config, folder: RunFolder) -> bool:
    """A resumed run goes on as it began."""
    began_in_fp32 = folder.resumed and not folder.info.get("half_precision")
    return config.compute.precision == "auto" and not began_in_fp32


def _restore(inference: Inference, start: ResumePoint, run: Path) -> None:
    """The weights, and the last batch's replies: the engine speculates from those, which decides how it rounds."""
    if start.checkpoint:
        inference.policy.restore(start.checkpoint)
    last_batch = episode_file(run, "train", start.position.step)
    if last_batch.exists():
        inference.engine.prime_speculation([turn for episode in read_episodes(last_batch) for turn in episode.turns])


def _trainable(policy: "Policy", config: Config, ranks: Ranks) -> "Policy":
    """The policy itself, or under FSDP its shards."""
    if config.parallel.mode == "ddp":
        return policy
    from agentrl.model.distributed.fsdp import ShardedPolicy

    samples_or_saves = config.engine == "local" or ranks.is_lead
    return ShardedPolicy(policy, config.compute, ranks, keep_plain=samples_or_saves)
