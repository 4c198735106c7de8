"""The training algorithm."""

import asyncio
import dataclasses
from collections.abc import Sequence

from agentrl.config import Config
from agentrl.curriculum import solved
from agentrl.data.dealer import Dealt
from agentrl.data.pairs import sides
from agentrl.episode import Episode, Json, Task
from agentrl.evaluation.report import held_out_metrics
from agentrl.job import Job
from agentrl.learn.advantages import advantages_of
from agentrl.learn.critic import Critic
from agentrl.learn.losses import loss_of
from agentrl.learn.policy import Policy
from agentrl.learn.trainer import Credit, Groups, Trainer
from agentrl.run.checkpoints import Position
from agentrl.run.health import best_step
from agentrl.run.statistics import episode_metrics, has_signal, recorded_metrics
from agentrl.settings import LossSettings


async def train(job: Job) -> None:
    """The warm start, then the steps of the objective, from wherever the job stands."""
    config, policy = job.config, job.agent.policy
    await warm_start(job)
    trainer = make_trainer(config, policy)
    job.resume(trainer, here=job.position.step > 0)
    await review(job, trainer)

    for step in range(job.position.step + 1, config.steps + 1):
        job.begin("train", step)
        if config.loss.offline:
            tasks, dealt = job.tasks.dealer.deal(config.batch, job.dealt)
            await imitate(job, trainer, tasks, Position(step, job.position.warm_step), dealt)
        else:
            await reinforce(job, trainer, step)
        await review(job, trainer)

    job.folder.finish(config.steps, policy, job.agent.rollouts.chat.tokenizer)


def make_trainer(config: Config, policy: Policy) -> Trainer:
    loss = config.loss
    critic = Critic(policy, config.critic, config.lora, config.compute) if loss.has_critic else None
    temperature = 1.0 if loss.offline else config.rollout.temperature
    return Trainer(policy, loss_of(loss), loss, config.optim, config.steps, temperature, critic)


async def reinforce(job: Job, trainer: Trainer, step: int) -> None:
    """A step on sampled episodes."""
    engine = job.agent.engine
    await engine.update_weights(trainer.policy, version=step - 1)
    groups, dealt, metrics = await gather(job, step)
    engine.expect([turn for group in groups for episode in group for turn in episode.turns])
    batch = trainer.prepare(groups, None if trainer.critic else advantages_of(groups, job.config.loss))
    with job.updating(trainer, Position(step, job.position.warm_step), dealt):
        job.record("train", step, metrics | trainer.learn(batch, step), groups, batch.advantages)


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
    if config.loss.has_critic:
        del metrics["equal_reward_groups"]  # a critic learns from those too
    if config.curriculum.refill or config.curriculum.drop_equal:
        groups = [group for group in groups if has_signal(group)] or groups
    return groups, dealt, metrics


async def imitate(job: Job, trainer: Trainer, tasks: Sequence[Task], position: Position, dealt: Dealt) -> None:
    """A step on recorded replies."""
    phase, step = ("train", position.step) if position.step else ("warm_start", position.warm_step)
    batch = trainer.prepare(*await recall(job, trainer, tasks))
    with job.updating(trainer, position, dealt):
        job.record(phase, step, recorded_metrics(batch.groups, trainer.learn(batch, step), phase))


async def recall(job: Job, trainer: Trainer, tasks: Sequence[Task]) -> tuple[Groups, Credit]:
    """A group for each task: its demonstration, or its chosen and its rejected side."""
    play = job.agent.rollouts.demonstrate
    if trainer.paired:
        pairs = await asyncio.gather(*(asyncio.gather(*(play(s, history=False) for s in sides(t))) for t in tasks))
        return pairs, [[1.0, -1.0]] * len(tasks)
    return [[episode] for episode in await asyncio.gather(*map(play, tasks))], [[1.0]] * len(tasks)


async def warm_start(job: Job) -> None:
    """SFT on the demonstrations, with a schedule of its own."""
    config, warm = job.config, job.config.warm_start
    schedule: Json = {"lr": warm.lr, "final_lr_ratio": warm.final_lr_ratio, "warmup": 0, "epochs": 1, "minibatch": 0}
    optim = dataclasses.replace(config.optim, **schedule)
    loss = LossSettings("sft", moe_aux=config.loss.moe_aux)
    trainer = Trainer(job.agent.policy, loss_of(loss), loss, optim, warm.steps, temperature=1.0)
    job.resume(trainer, here=job.position.step == 0)
    for step, tasks in list(enumerate(job.tasks.demonstrated, 1))[job.position.warm_step :]:
        job.begin("warm_start", step)
        await imitate(job, trainer, tasks, Position(0, step), job.dealt)
        if _due(step, config.checkpoint.every, warm.steps):
            job.checkpoint()


async def review(job: Job, trainer: Trainer) -> None:
    """After a step: evaluate if that is due, and save if that is due or this is the best policy so far."""
    config, step, tasks = job.config, job.position.step, job.tasks
    done = any(line["phase"] == "eval" and line["step"] == step for line in job.folder.history[-1:])
    if (tasks.held_out or tasks.held_out_recorded) and _due(step, config.eval.every, config.steps) and not done:
        await evaluate(job, trainer, step)
    best = best_step(job.folder.history) == step
    if config.checkpoint.every and (best or _due(step, config.checkpoint.every, config.steps)):
        job.checkpoint()


async def evaluate(job: Job, trainer: Trainer, step: int) -> None:
    agent, played, recorded = job.agent, job.tasks.held_out, job.tasks.held_out_recorded
    job.begin("eval", step)
    groups: Groups = []
    if played:
        await agent.engine.update_weights(agent.policy, version=step)
        groups = await agent.rollouts.sample(agent.engine, played, 1, "eval", greedy=True)
    metrics = held_out_metrics(groups)
    if recorded:
        metrics |= {"rows": len(played or recorded)} | trainer.measure(*await recall(job, trainer, recorded))
    job.record("eval", step, metrics, groups)


def _due(step: int, every: int, last: int) -> bool:
    return every > 0 and (step % every == 0 or step == last)
