"""The training algorithm."""

import asyncio
import dataclasses

from agentrl.curriculum import has_signal, solved
from agentrl.data.dealer import Dealt
from agentrl.episode import Episode, Json
from agentrl.evaluation.report import held_out_metrics
from agentrl.job import Job
from agentrl.learn.advantages import advantages_of
from agentrl.learn.losses import cross_entropy, rl_loss
from agentrl.learn.trainer import Trainer
from agentrl.run.checkpoints import Position
from agentrl.run.health import best_step
from agentrl.run.statistics import episode_metrics
from agentrl.settings import LossSettings


async def train(job: Job) -> None:
    """Warm start, then RL, from wherever the job stands."""
    config, policy, engine, rollouts = job.config, job.agent.policy, job.agent.engine, job.agent.rollouts
    await warm_start(job)
    trainer = Trainer(policy, rl_loss(config.loss), config.loss, config.optim, config.steps, config.rollout.temperature)
    job.resume(trainer, here=job.position.step > 0)
    await review(job)

    for step in range(job.position.step + 1, config.steps + 1):
        job.begin("train", step)
        await engine.update_weights(policy, version=step - 1)
        groups, dealt, metrics = await gather(job, step)
        engine.expect([turn for group in groups for episode in group for turn in episode.turns])
        advantages = advantages_of(groups, config.loss)
        with job.updating(trainer, Position(step, job.position.warm_step), dealt):
            job.record("train", step, metrics | trainer.update(groups, advantages, step), groups, advantages)
        await review(job)

    job.folder.finish(config.steps, policy, rollouts.chat.tokenizer)


async def gather(job: Job, step: int) -> tuple[list[list[Episode]], Dealt, Json]:
    """A step's groups, the place in the data after them, and the metrics of all that was sampled."""
    config, agent, dealt = job.config, job.agent, job.dealt
    sampled: list[list[Episode]] = []
    for attempt in range(1 + config.curriculum.refill):
        if missing := config.batch - sum(map(has_signal, sampled)):
            tasks, dealt = job.tasks.dealer.deal(missing, dealt)
            seed = f"{config.seed}/{step}" + "+" * attempt
            sampled += await agent.rollouts.sample(agent.engine, tasks, config.group, seed)
    groups = [group for group in sampled if group]
    dealt = dealt.without([group[0].task for group in groups if solved(group, config.curriculum)])
    metrics = episode_metrics(groups, len(sampled) * config.group)
    metrics |= {"retired": len(dealt.retired), "seconds_sampling": job.seconds()}
    if config.curriculum.refill:
        groups = [group for group in groups if has_signal(group)] or groups
    return groups, dealt, metrics


async def warm_start(job: Job) -> None:
    """Supervised steps on the demonstrations."""
    config, warm = job.config, job.config.warm_start
    optim = dataclasses.replace(config.optim, lr=warm.lr, final_lr_ratio=warm.final_lr_ratio, warmup=0, epochs=1)
    loss = LossSettings(moe_aux=config.loss.moe_aux)
    trainer = Trainer(job.agent.policy, cross_entropy, loss, optim, warm.steps, temperature=1.0)
    job.resume(trainer, here=job.position.step == 0)
    for step, tasks in list(enumerate(job.tasks.demonstrated, 1))[job.position.warm_step :]:
        job.begin("warm_start", step)
        episodes = await asyncio.gather(*map(job.agent.rollouts.demonstrate, tasks))
        with job.updating(trainer, Position(0, step), job.dealt):
            result = trainer.update([episodes], [[1.0] * len(episodes)], step)
            kept = ("loss", "grad_norm", "skipped_updates", "lr", "tokens_flat", "tokens_computed")
            job.record("warm_start", step, {name: result[name] for name in kept})
        if _due(step, config.checkpoint.every, warm.steps):
            job.checkpoint()


async def review(job: Job) -> None:
    """After a step: evaluate if that is due, and save if that is due or this is the best policy so far."""
    config, step, agent = job.config, job.position.step, job.agent
    done = any(line["phase"] == "eval" and line["step"] == step for line in job.folder.history[-1:])
    if job.tasks.held_out and _due(step, config.eval.every, config.steps) and not done:
        job.begin("eval", step)
        await agent.engine.update_weights(agent.policy, version=step)
        groups = await agent.rollouts.sample(agent.engine, job.tasks.held_out, 1, "eval", greedy=True)
        job.record("eval", step, held_out_metrics(groups), groups)
    best = best_step(job.folder.history) == step
    if config.checkpoint.every and (best or _due(step, config.checkpoint.every, config.steps)):
        job.checkpoint()


def _due(step: int, every: int, last: int) -> bool:
    return every > 0 and (step % every == 0 or step == last)
