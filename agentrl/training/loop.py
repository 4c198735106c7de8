"""The training algorithms. Start reading here. What their steps have in common is in steps.py."""

from collections.abc import Sequence

from agentrl.data.sampler import TaskSampler
from agentrl.episode import Task
from agentrl.runs.monitor.metrics import recorded_metrics
from agentrl.training.demonstrations import load_demonstrations
from agentrl.training.guard import Guard
from agentrl.training.rollout_queue import RolloutQueue
from agentrl.training.steps import Training


async def train_rl(run: Training, rollouts: RolloutQueue, guard: Guard) -> None:
    """CISPO, GRPO, GSPO, PPO, distillation or a user's loss. They differ only in the trainer."""
    for step in run.steps():
        batch = await rollouts.next_batch(run.trainer.policy, step)  # sampled and scored
        guard.see(batch, step)
        advantages = run.trainer.estimate_advantages(batch.groups)
        taught = run.respell(batch.groups, advantages)
        update = await run.update(step, taught.groups, advantages)
        metrics = batch.metrics | taught.metrics | update.metrics | guard.recover(step)
        run.complete(step, metrics, batch.sampler_state, batch.groups, update.advantages)
        guard.stop_if_dead()
        await run.evaluate_and_save(step)


async def train_offline(run: Training, task_sampler: TaskSampler) -> None:
    """SFT or DPO: the same steps, on recorded replies in place of sampled ones."""
    for step in run.steps():
        tasks, sampler_state = task_sampler.draw(run.config.batch, run.state.sampler_state)
        batch = await load_demonstrations(run.workers, tasks, run.trainer.paired)
        update = await run.update(step, batch.groups, batch.advantages)
        run.complete(step, recorded_metrics(batch.groups, update.metrics, run.phase), sampler_state)
        await run.evaluate_and_save(step)


async def warm_start(run: Training, task_batches: Sequence[Sequence[Task]]) -> None:
    """SFT on demonstrations, so that the policy calls tools often enough for RL to find a signal."""
    for step in run.warm_steps(len(task_batches)):
        batch = await load_demonstrations(run.workers, task_batches[step - 1], paired=False)
        update = await run.update(step, batch.groups, batch.advantages)
        run.complete(step, recorded_metrics(batch.groups, update.metrics, run.phase), run.state.sampler_state)
        run.save_if_due()
