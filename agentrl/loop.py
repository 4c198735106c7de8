"""The training algorithm."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Iterator

from agentrl.episode import Episode
from agentrl.errors import RunError
from agentrl.evaluation.report import judge, means
from agentrl.job import Job
from agentrl.learn.advantages import advantages_of
from agentrl.learn.losses import cross_entropy, rl_loss
from agentrl.learn.trainer import Trainer
from agentrl.run.statistics import episode_metrics, warn_of_faults
from agentrl.settings import LossSettings


async def train(job: Job) -> Episode | None:
    """Warm start, then RL. Returns the last episode played, as a sample."""
    config, policy, engine, rollouts = job.config, job.agent.policy, job.agent.engine, job.agent.rollouts
    await warm_start(job)
    trainer = Trainer(policy, rl_loss(config.loss), config.loss, config.optim, config.steps, config.rollout.temperature)
    sample = await held_out(job, trainer, 0) if job.tasks.held_out else None

    for step, tasks in enumerate(job.tasks.batches, 1):
        with job.recording("train", step) as metrics:
            start = time.perf_counter()
            with _saving_on_failure(job, trainer, step - 1):
                await engine.update_weights(policy, version=step - 1)
                groups = [g for g in await rollouts.sample(engine, tasks, config.group, f"{config.seed}/{step}") if g]
            metrics |= episode_metrics(groups, len(tasks) * config.group)
            metrics["seconds_sampling"] = time.perf_counter() - start

            advantages = advantages_of(groups, config.loss)
            metrics |= trainer.update(groups, advantages, step)
            job.folder.save_episodes("train", step, groups, advantages)
        warn_of_faults(metrics, step, half_precision=policy.dtype.itemsize < 4)

        if _due(step, config.checkpoint.every, config.steps):
            job.folder.save_checkpoint(step, trainer, rollouts.chat.tokenizer)
        evaluating = job.tasks.held_out and _due(step, config.eval.every, config.steps)
        sample = await held_out(job, trainer, step) if evaluating else groups[-1][-1]

    job.folder.save_model(policy, rollouts.chat.tokenizer)
    return sample


async def warm_start(job: Job) -> None:
    """Supervised steps on the environment's demonstrations."""
    config, warm = job.config, job.config.warm_start
    optim = dataclasses.replace(config.optim, lr=warm.lr, final_lr_ratio=warm.final_lr_ratio, warmup=0, epochs=1)
    loss = LossSettings(moe_aux=config.loss.moe_aux)
    trainer = Trainer(job.agent.policy, cross_entropy, loss, optim, warm.steps, temperature=1.0)
    for step, tasks in enumerate(job.tasks.demonstrated, 1):
        with job.recording("warm_start", step) as metrics:
            episodes = await asyncio.gather(*map(job.agent.rollouts.demonstrate, tasks))
            result = trainer.update([episodes], [[1.0] * len(episodes)], step)
            metrics |= {name: result[name] for name in ("loss", "grad_norm", "lr", "tokens_flat", "tokens_computed")}


async def held_out(job: Job, trainer: Trainer, step: int) -> Episode:
    with job.recording("eval", step) as metrics, _saving_on_failure(job, trainer, step):
        await job.agent.engine.update_weights(job.agent.policy, version=step)
        groups = await job.agent.rollouts.sample(job.agent.engine, job.tasks.held_out, 1, "eval", greedy=True)
        results, episodes = judge(groups), [episode for group in groups for episode in group]
        metrics |= means(results) | {"dropped": len(groups) - len(episodes)}
        for env in sorted({episode.task.env for episode in episodes} - {""}):
            metrics |= {f"env/{env}/{k}": v for k, v in means([r for r in results if r.task.env == env]).items()}
        job.folder.save_episodes("eval", step, [[episode] for episode in episodes])
    return next((episode for episode in episodes if episode.calls), episodes[0])


@contextlib.contextmanager
def _saving_on_failure(job: Job, trainer: Trainer, step: int) -> Iterator[None]:
    """For blocks that leave the weights alone: if a server or a reward fails there, the training so far is kept."""
    try:
        yield
    except RunError as error:
        if not (step or job.tasks.demonstrated):
            raise
        saved = job.folder.save_checkpoint(step, trainer, job.agent.rollouts.chat.tokenizer)
        raise RunError(f"{error}\nThe weights so far are in {saved}.") from error


def _due(step: int, every: int, last: int) -> bool:
    return every > 0 and (step % every == 0 or step == last)
