"""The training algorithms: RL, distillation, SFT and DPO, and the warm start before them. Start reading here."""

from collections.abc import Sequence
from functools import partial

from agentrl.algorithms.distillation import Teacher
from agentrl.algorithms.trainer import Trainer
from agentrl.config.config import Config
from agentrl.data.sampler import TaskSampler
from agentrl.episode import Task
from agentrl.runs.checkpoints import Position
from agentrl.runs.monitor.metrics import recorded_metrics
from agentrl.runs.monitor.recorder import Recorder
from agentrl.training.checkpointing import Checkpointer
from agentrl.training.demonstrations import load_demonstrations
from agentrl.training.evaluator import Evaluator
from agentrl.training.guard import Guard
from agentrl.training.rollout_queue import RolloutQueue
from agentrl.training.rollout_workers import RolloutWorkers
from agentrl.training.state import TrainState, seed_step


async def train_rl(
    config: Config,
    state: TrainState,
    trainer: Trainer,
    guard: Guard,
    teacher: Teacher | None,
    rollouts: RolloutQueue,
    workers: RolloutWorkers,
    evaluator: Evaluator,
    recorder: Recorder,
    checkpointer: Checkpointer,
) -> None:
    """CISPO, GRPO, GSPO, PPO or a user's loss, from wherever the run stands. They differ only in the trainer."""
    for step in range(state.position.step + 1, config.steps + 1):
        seed_step(config.seed, "train", step)
        recorder.begin("train")

        batch = await rollouts.next_batch(trainer.policy, step)  # syncs the engine's weights, samples and scores
        guard.see(batch, step)
        advantages = trainer.estimate_advantages(batch.groups)
        teacher_scores = None
        if teacher:  # before the weights change, so that the last step can still be saved if its server fails
            teacher_scores = await workers.share_device(partial(teacher.score, batch.groups))

        with checkpointer.advancing(trainer, Position(step, state.position.warm_step), batch.sampler_state):
            update = await workers.share_device(partial(trainer.update, batch.groups, advantages, step, teacher_scores))
            metrics = batch.metrics | update.metrics | guard.recover(step)
            recorder.log("train", step, metrics, batch.groups, update.advantages)
        guard.stop_if_dead()

        await evaluate_and_save(step, evaluator, recorder, checkpointer)
        if recorder.is_out_of_patience():
            break


async def train_offline(
    config: Config,
    state: TrainState,
    trainer: Trainer,
    task_sampler: TaskSampler,
    workers: RolloutWorkers,
    evaluator: Evaluator,
    recorder: Recorder,
    checkpointer: Checkpointer,
) -> None:
    """SFT or DPO: the same steps, on recorded replies in place of sampled ones."""
    for step in range(state.position.step + 1, config.steps + 1):
        seed_step(config.seed, "train", step)
        recorder.begin("train")

        tasks, sampler_state = task_sampler.draw(config.batch, state.sampler_state)
        batch = await load_demonstrations(workers, tasks, trainer.paired)

        with checkpointer.advancing(trainer, Position(step, state.position.warm_step), sampler_state):
            update = await workers.share_device(partial(trainer.update, batch.groups, batch.advantages, step))
            recorder.log("train", step, recorded_metrics(batch.groups, update.metrics, "train"))

        await evaluate_and_save(step, evaluator, recorder, checkpointer)
        if recorder.is_out_of_patience():
            break


async def warm_start(
    seed: int,
    state: TrainState,
    trainer: Trainer,
    task_batches: Sequence[Sequence[Task]],
    workers: RolloutWorkers,
    recorder: Recorder,
    checkpointer: Checkpointer,
) -> None:
    """SFT on demonstrations, so that the policy calls tools often enough for RL to find a signal."""
    for step in range(state.position.warm_step + 1, len(task_batches) + 1):
        seed_step(seed, "warm_start", step)
        recorder.begin("warm_start")

        batch = await load_demonstrations(workers, task_batches[step - 1], paired=False)

        with checkpointer.advancing(trainer, Position(0, step), state.sampler_state):
            update = await workers.share_device(partial(trainer.update, batch.groups, batch.advantages, step))
            recorder.log("warm_start", step, recorded_metrics(batch.groups, update.metrics, "warm_start"))

        if checkpointer.is_due():
            checkpointer.save()


async def evaluate_and_save(step: int, evaluator: Evaluator, recorder: Recorder, checkpointer: Checkpointer) -> None:
    """Evaluates when that is due. Saves when that is due, or when this is the best policy so far."""
    if evaluator.is_due(step) and not recorder.was_evaluated(step):
        recorder.begin("eval")
        evaluation = await evaluator.evaluate(step)
        recorder.log("eval", step, evaluation.metrics, evaluation.groups)

    is_best = recorder.best_step() == step
    if checkpointer.is_due(is_notable=is_best or recorder.is_out_of_patience()):
        checkpointer.save()
    if is_best:
        recorder.save_best(step, evaluator.trainer.policy.gather_full(), checkpointer.tokenizer)
