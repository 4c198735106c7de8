"""A run from its start to its end: opens its folder, has it loaded, and takes it through its phases."""

import contextlib
import dataclasses
import functools
import gc
import logging
from collections.abc import Iterator
from datetime import datetime
from typing import TYPE_CHECKING

from agentrl.chat.masks import Grammars
from agentrl.config.config import Config
from agentrl.config.settings import LossSettings
from agentrl.errors import InputError
from agentrl.model.distributed import interrupts
from agentrl.model.distributed.launch import open_ranks
from agentrl.model.distributed.ranks import Ranks
from agentrl.model.distributed.saving import SaveCoordinator
from agentrl.runs import best
from agentrl.runs.checkpoints import Position
from agentrl.runs.folder import RunFolder
from agentrl.runs.held_out import digest_of, splits_by_prompt
from agentrl.runs.monitor.display import Display
from agentrl.runs.monitor.recorder import Recorder
from agentrl.runs.monitor.trackers import open_trackers
from agentrl.system.variables import with_variables
from agentrl.training.batches import read_batches
from agentrl.training.curriculum import has_solved
from agentrl.training.loading import LoadedRun, RunInput, RunPlace, load_run, read_input
from agentrl.training.state import TrainState

if TYPE_CHECKING:
    from agentrl.algorithms.trainer import Trainer
    from agentrl.model.policy import Policy

log = logging.getLogger(__name__)


def run_training(config: Config) -> RunPlace:
    """Starts or resumes the run, and trains to its end."""
    with open_place(config) as place:
        folder = place.folder
        if place.ranks.broadcast(folder and _is_finished(folder, config)):
            setting = "eval.patience" if folder and folder.info.get("stopped_early") else "steps"
            log.info("This run is finished. To train it further, raise --%s.", setting)
        else:
            interrupts.run(_load_and_train(read_input(config, place), place))
    return place


@contextlib.contextmanager
def open_place(config: Config) -> Iterator[RunPlace]:
    """Joins the other ranks, and locks the run folder."""
    with contextlib.ExitStack() as stack:
        if config.servers and config.servers.weights == "broadcast":
            stack.enter_context(_ready_to_broadcast())
        ranks = stack.enter_context(open_ranks(config.parallel, config.compute.device))
        _require_same_objects(config, ranks)
        folder = stack.enter_context(contextlib.closing(RunFolder(config))) if ranks.is_lead else None
        path, started = ranks.broadcast(folder and (folder.path.resolve(), folder.info["started"]))
        if not (path / ".lock").exists():
            raise InputError(
                f"out: rank {ranks.rank} can't see {path}. The run folder must be on a disk that all hosts share."
            )
        yield RunPlace(ranks, folder, folder.path if folder else path, datetime.fromisoformat(started))


@contextlib.contextmanager
def _ready_to_broadcast() -> Iterator[None]:
    """Sets up NCCL for sending weights to servers. It reads these at its first use."""
    with (
        with_variables({"NCCL_CUMEM_ENABLE": "0"}),  # as SGLang has it, and both ends must agree
        with_variables({"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}, override=True),  # a lost server ends only its group
    ):
        yield


def _require_same_objects(config: Config, ranks: Ranks) -> None:
    """Under torchrun, each rank runs the user's script, and so has objects of its own."""
    names = [set(names) for names in ranks.all_gather([given.name for given in config.objects()])]
    differing = set.union(*names) - set.intersection(*names)
    if differing:
        ranks.shared_error = InputError(f"every rank must pass the same objects and rows. Some lack {min(differing)}.")
        raise ranks.shared_error


async def _load_and_train(run: RunInput, place: RunPlace) -> None:
    async with load_run(run, place) as loaded:
        await train_loaded(loaded, place)


async def train_loaded(loaded: LoadedRun, place: RunPlace) -> None:
    """The warm start, then the steps of the objective, from wherever the run stands."""
    if not place.folder:
        await _train_phases(loaded, place.ranks, None)
        return
    _return_to_start(loaded, place.folder)
    with _open_recorder(loaded, place.folder) as recorder:
        await _train_phases(loaded, place.ranks, recorder)


async def _train_phases(loaded: LoadedRun, ranks: Ranks, recorder: Recorder | None) -> None:
    from agentrl.training import loop  # these import torch
    from agentrl.training.checkpointing import Checkpointer
    from agentrl.training.evaluator import Evaluator
    from agentrl.training.guard import Guard
    from agentrl.training.rollout_queue import RolloutQueue
    from agentrl.training.rollout_workers import RolloutWorkers
    from agentrl.training.steps import Training

    config, start, tasks, inference = loaded.input.config, loaded.input.start, loaded.tasks, loaded.inference
    state = TrainState(start.position, start.sampler_state, ranks.broadcast(recorder and list(recorder.history)))
    workers = RolloutWorkers(config, inference.runner, inference.engine, loaded.policy.device, ranks)
    tokenizer = inference.runner.chat.tokenizer
    checkpointer = Checkpointer(config, state, loaded.input.checkpoints, tokenizer, SaveCoordinator(ranks))

    with frozen_heap(), checkpointer.saving_on_stop():
        if start.position.step == 0:
            trainer = _build_trainer(_warm_start_config(config), loaded.policy, ranks)
            if start.checkpoint:
                checkpointer.restore(trainer, start.checkpoint)
            run = Training("warm_start", config, state, trainer, workers, checkpointer, ranks, recorder)
            await loop.warm_start(run, tasks.warm_start_batches)

        trainer = _build_trainer(config, loaded.policy, ranks, inference.runner.chat.grammars)
        guard = checkpointer.guard = Guard(config, trainer)
        if start.checkpoint and start.position.step > 0:
            checkpointer.restore(trainer, start.checkpoint)
        if start.has_changed:
            guard.forget_scores()
        rollouts = checkpointer.rollouts = RolloutQueue(config, workers, tasks.sampler, state.sampler_state)
        if start.checkpoint and not start.has_changed_since_checkpoint:
            rollouts.restore(read_batches(start.checkpoint / "trainer"))
        evaluator = Evaluator(config, trainer, workers, tasks.held_out, tasks.held_out_recorded)
        run = Training(
            "train", config, state, trainer, workers, checkpointer, ranks, recorder, evaluator, loaded.teacher
        )

        if loaded.earlier_best:
            await run.evaluate_again(loaded.earlier_best, digest_of(tasks.evaluated))
        await run.evaluate_and_save(state.position.step)
        if config.loss.offline:
            await loop.train_offline(run, tasks.sampler)
        else:
            with contextlib.closing(rollouts):
                await loop.train_rl(run, rollouts, guard)
        run.finish()


def _is_finished(folder: RunFolder, config: Config) -> bool:
    last_step = folder.info.get("finished")
    if last_step is None or not (folder.path / "model").is_dir():
        return False
    if folder.info.get("stopped_early") and best.is_out_of_patience(folder.history, config.eval.patience):
        return True
    return config.steps > 0 and last_step == config.steps


def _return_to_start(loaded: LoadedRun, folder: RunFolder) -> None:
    """Makes the folder say what it said at the starting point, but with today's settings."""
    run = loaded.input
    warm_steps = len(loaded.tasks.warm_start_batches)
    run.checkpoints.set_aside_after(run.start.position)
    folder.roll_back(run.start.position, warm_steps)
    is_evaluated = best.best_step(folder.history) is not None
    keeps_digest = is_evaluated and (loaded.earlier_best or "held_out" in folder.info or not loaded.tasks.evaluated)
    folder.begin(
        run.config,
        loaded.inference.runner.chat.tokenizer,
        half_precision=loaded.policy.dtype.itemsize < 4 or loaded.policy.has_bf16_products,
        digests=run.digests,
        changes=run.start.changes,
        splits_by_prompt=splits_by_prompt(folder),
        held_out=folder.info.get("held_out") if keeps_digest else digest_of(loaded.tasks.evaluated),
    )
    step = best.best_step(folder.history)
    folder.restore_best(step, None if step is None else run.checkpoints.by_position().get(Position(step, warm_steps)))


@contextlib.contextmanager
def _open_recorder(loaded: LoadedRun, folder: RunFolder) -> Iterator[Recorder]:
    log.info("Writing the run to %s.", folder.path)
    config, position = loaded.input.config, loaded.input.start.position
    total_steps = len(loaded.tasks.warm_start_batches) + config.steps
    with (
        open_trackers(config, folder.path, folder.info["id"], folder.history) as trackers,
        contextlib.closing(Display(total_steps, position.warm_step + position.step)) as display,
    ):
        yield Recorder(config, folder, display, trackers, loaded.inference.runner.chat)


def _build_trainer(config: Config, policy: "Policy", ranks: Ranks, grammars: Grammars | None = None) -> "Trainer":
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
        policy,
        make_loss(loss),
        loss,
        config.optim,
        config.steps,
        temperature,
        critic,
        DataParallel(ranks),
        solved,
        grammars,
    )
    trainer.offload(config.compute.offload)
    return trainer


def _warm_start_config(config: Config) -> Config:
    """The warm start as a run of its own: SFT, with its own schedule and one update a step."""
    warm_start = config.warm_start
    lr = warm_start.lr if warm_start.num_steps else config.optim.lr  # an unused auto needs no optim.target_kl
    optim = dataclasses.replace(
        config.optim, lr=lr, final_lr_ratio=warm_start.final_lr_ratio, warmup=0, epochs=1, minibatch=0
    )
    loss = LossSettings("sft", moe_aux=config.loss.moe_aux)
    return Config(steps=warm_start.num_steps, loss=loss, optim=optim, compute=config.compute, parallel=config.parallel)


@contextlib.contextmanager
def frozen_heap() -> Iterator[None]:
    """For when all is loaded. Otherwise each full garbage collection walks the objects of torch and transformers."""
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
