"""Sets a run up: checks its input, opens its folder, builds its parts, and hands them to the loop.

Cheap checks come first, and torch is imported only after them, so that bad input fails within a second.
"""

import asyncio
import contextlib
import dataclasses
import functools
import gc
import logging
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from agentrl.chat.template import Chat
from agentrl.config.config import Config
from agentrl.config.settings import LossSettings
from agentrl.errors import InputError
from agentrl.model.distributed.launch import open_ranks
from agentrl.model.distributed.lead import on_lead
from agentrl.model.distributed.ranks import Ranks
from agentrl.model.distributed.saving import SaveCoordinator
from agentrl.runs.checkpoints import Checkpoints, Position
from agentrl.runs.episodes import read_episodes
from agentrl.runs.folder import RunFolder
from agentrl.runs.inputs import digests, with_full_paths
from agentrl.runs.monitor import health
from agentrl.runs.monitor.display import Display
from agentrl.runs.monitor.recorder import Recorder
from agentrl.runs.monitor.trackers import check_installed, open_trackers
from agentrl.runs.records import episode_file
from agentrl.runs.resume import ResumePoint, find_start
from agentrl.training.curriculum import TaskPlan, TaskPools, has_solved, plan_tasks, read_pools
from agentrl.training.long_prompts import LongPrompts
from agentrl.training.setup.env_args import with_checked_env_args
from agentrl.training.setup.objective import check_objective
from agentrl.training.setup.sampling import Inference, open_sampling
from agentrl.training.setup.teacher import check_teacher, open_teacher
from agentrl.training.state import TrainState

if TYPE_CHECKING:
    from agentrl.algorithms.distillation import Teacher
    from agentrl.algorithms.trainer import Trainer
    from agentrl.model.policy import Policy

log = logging.getLogger(__name__)

# Once all is checked and loaded, it gives the settings and the tasks of the part of the run that is really played.
Shorten = Callable[[Inference, TaskPlan], Awaitable[tuple[Config, TaskPlan]]]


@dataclass(frozen=True)
class _RunLocation:
    path: Path
    started: datetime


def run_training(config: Config) -> RunFolder | None:
    """Starts or resumes the run, and trains to its end. Returns its folder in the process that wrote it."""
    with open_ranks(config.parallel, config.compute.device) as ranks, contextlib.ExitStack() as stack:
        folder = None
        if ranks.is_lead:
            folder = stack.enter_context(contextlib.closing(RunFolder(config)))
        if ranks.broadcast(folder and _is_finished(folder, config)):
            setting = "eval.patience" if folder and folder.info.get("stopped_early") else "steps"
            log.info("This run is finished. To train it further, raise --%s.", setting)
        else:
            config = with_checked_env_args(with_full_paths(config))
            check_installed(config.track)
            asyncio.run(set_up_and_train(config, read_pools(config), folder, ranks))
    return folder


async def set_up_and_train(
    config: Config, pools: TaskPools, folder: RunFolder | None, ranks: Ranks, shorten: Shorten | None = None
) -> None:
    """Only the lead rank has the `folder`."""
    check_objective(config)
    if config.rollout.partial and config.engine == "local" and ranks.world_size > 1:
        raise InputError("rollout.partial: with several ranks it needs servers. Pass --engine sglang or vllm.")
    if config.teacher.is_wanted:
        ranks.call_on_lead(lambda: check_teacher(config))
    warm_steps = config.warm_start.num_steps if pools.demonstrations else 0

    location = _locate_run(folder, ranks)
    checkpoints = Checkpoints((folder.path if folder else location.path) / "checkpoints", warm_steps)
    input_digests = digests(config)
    start: ResumePoint = ranks.broadcast(folder and find_start(folder, checkpoints, config, input_digests))
    if folder:
        folder.sweep()

    own_config = _with_share_of_concurrency(config, ranks)
    long_prompts = LongPrompts(config, pools)
    sampling = open_sampling(own_config, long_prompts.check, location.path, location.started, ranks.is_lead)
    async with sampling as inference, contextlib.AsyncExitStack() as opened:
        chat = inference.runner.chat
        inference.policy.add_stop_ids(chat.turn_end_ids)
        _restore(inference, start, location.path)
        policy = _trainable(inference.policy, config, ranks)
        teacher = opened.enter_context(open_teacher(config, chat.tokenizer, ranks))

        ranks.barrier()  # only now, when no rank can refuse anything more, is a stored run touched
        tasks = plan_tasks(config, pools, ranks.broadcast(long_prompts.left_out))
        if shorten:
            config, tasks = await shorten(inference, tasks)
            warm_steps = len(tasks.warm_start_batches)
        with contextlib.ExitStack() as stack:
            recorder = None
            if folder:
                checkpoints.set_aside_after(start.position)
                folder.roll_back(start.position, warm_steps)
                half_precision = policy.dtype.itemsize < 4
                folder.begin(
                    config, chat.tokenizer, half_precision=half_precision, digests=input_digests, changes=start.changes
                )
                best = health.best_step(folder.history)
                best_checkpoint = None if best is None else checkpoints.by_position().get(Position(best, warm_steps))
                folder.restore_best(best, best_checkpoint)
                recorder = stack.enter_context(_open_recorder(config, folder, chat, start, warm_steps))
            await _train(config, tasks, start, policy, teacher, inference, checkpoints, on_lead(ranks, recorder), ranks)


async def _train(
    config: Config,
    tasks: TaskPlan,
    start: ResumePoint,
    policy: "Policy",
    teacher: "Teacher | None",
    inference: Inference,
    checkpoints: Checkpoints,
    recorder: Recorder,
    ranks: Ranks,
) -> None:
    """The warm start, then the steps of the objective, from wherever the run stands."""
    from agentrl.training import loop
    from agentrl.training.checkpointing import Checkpointer
    from agentrl.training.evaluator import Evaluator
    from agentrl.training.guard import Guard
    from agentrl.training.rollout_queue import RolloutQueue
    from agentrl.training.rollout_workers import RolloutWorkers

    tokenizer = inference.runner.chat.tokenizer
    state = TrainState(start.position, start.sampler_state)
    workers = RolloutWorkers(config, inference.runner, inference.engine, policy.device, ranks)
    checkpointer = Checkpointer(config, state, checkpoints, tokenizer, recorder.best_step, SaveCoordinator(ranks))

    with frozen_heap(), checkpointer.saving_on_stop():
        if start.position.step == 0:
            trainer = _build_trainer(_warm_start_config(config), policy, ranks)
            if start.checkpoint:
                checkpointer.restore(trainer, start.checkpoint)
            await loop.warm_start(
                config.seed, state, trainer, tasks.warm_start_batches, workers, recorder, checkpointer
            )

        trainer = _build_trainer(config, policy, ranks)
        guard = checkpointer.guard = Guard(config, trainer)
        if start.checkpoint and start.position.step > 0:
            checkpointer.restore(trainer, start.checkpoint)
        if start.has_changed:
            guard.forget_scores()
        evaluator = Evaluator(config, trainer, workers, tasks.held_out, tasks.held_out_recorded)
        await loop.evaluate_and_save(state.position.step, evaluator, recorder, checkpointer)

        has_patience = not recorder.is_out_of_patience()  # a run may have been killed just as it stopped
        if has_patience and config.loss.offline:
            await loop.train_offline(config, state, trainer, tasks.sampler, workers, evaluator, recorder, checkpointer)
        elif has_patience:
            with contextlib.closing(RolloutQueue(config, workers, tasks.sampler, state.sampler_state)) as rollouts:
                await loop.train_rl(
                    config, state, trainer, guard, teacher, rollouts, workers, evaluator, recorder, checkpointer
                )
        recorder.finish(state.position.step, policy.gather_full(), tokenizer)


def _is_finished(folder: RunFolder, config: Config) -> bool:
    last_step = folder.info.get("finished")
    if last_step is None or not (folder.path / "model").is_dir():
        return False
    if folder.info.get("stopped_early") and health.is_out_of_patience(folder.history, config.eval.patience):
        return True
    return config.steps > 0 and last_step == config.steps


def _locate_run(folder: RunFolder | None, ranks: Ranks) -> _RunLocation:
    location = None
    if folder:
        location = _RunLocation(folder.path.resolve(), datetime.fromisoformat(folder.info["started"]))
    shared: _RunLocation = ranks.broadcast(location)
    if not (shared.path / ".lock").exists():
        raise InputError(
            f"out: rank {ranks.rank} can't see {shared.path}. The run folder must be on a disk that all hosts share."
        )
    return shared


def _with_share_of_concurrency(config: Config, ranks: Ranks) -> Config:
    """With the local engine every rank opens environments, so each may have its part of `rollout.concurrency`."""
    concurrency = config.rollout.concurrency
    if concurrency is None or config.engine != "local":
        return config
    if concurrency < ranks.world_size:
        raise InputError(f"rollout.concurrency must be at least {ranks.world_size}, since every rank plays episodes")
    rollout = dataclasses.replace(config.rollout, concurrency=concurrency // ranks.world_size)
    return dataclasses.replace(config, rollout=rollout)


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
    return ShardedPolicy(policy, config.compute, config.parallel, ranks, keep_plain=samples_or_saves)


@contextlib.contextmanager
def _open_recorder(
    config: Config, folder: RunFolder, chat: Chat, start: ResumePoint, warm_steps: int
) -> Iterator[Recorder]:
    log.info("Writing the run to %s.", folder.path)
    steps_done = start.position.warm_step + start.position.step
    with (
        open_trackers(config, folder.path, folder.info["id"], folder.history) as trackers,
        contextlib.closing(Display(warm_steps + config.steps, steps_done)) as display,
    ):
        yield Recorder(config, folder, display, trackers, chat.codec.decode)


def _build_trainer(config: Config, policy: "Policy", ranks: Ranks) -> "Trainer":
    """The policy as it stands now becomes the trainer's reference."""
    from agentrl.algorithms.critic import Critic
    from agentrl.algorithms.losses import make_loss
    from agentrl.algorithms.trainer import Trainer
    from agentrl.model.distributed.data_parallel import DataParallel

    loss = dataclasses.replace(config.loss, advantage=config.advantage)
    critic = Critic(policy, config.critic) if loss.has_critic else None
    temperature = 1.0 if loss.offline else config.rollout.temperature
    solved = functools.partial(has_solved, settings=config.curriculum)
    trainer = Trainer(
        policy, make_loss(loss), loss, config.optim, config.steps, temperature, critic, DataParallel(ranks), solved
    )
    trainer.offload(config.parallel)
    return trainer


def _warm_start_config(config: Config) -> Config:
    """The warm start as a run of its own: SFT, with its own schedule and one update a step."""
    warm_start = config.warm_start
    optim = dataclasses.replace(
        config.optim, lr=warm_start.lr, final_lr_ratio=warm_start.final_lr_ratio, warmup=0, epochs=1, minibatch=0
    )
    loss = LossSettings("sft", moe_aux=config.loss.moe_aux)
    return Config(steps=warm_start.num_steps, loss=loss, optim=optim, parallel=config.parallel)


@contextlib.contextmanager
def frozen_heap() -> Iterator[None]:
    """For when all is loaded. Otherwise each full garbage collection walks the objects of torch and transformers."""
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
