"""The batches of RL. With a staleness above 0, later ones are sampled while earlier ones are learned from."""

import asyncio
import dataclasses
import math
import time
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from agentrl.config.config import Config
from agentrl.data.sampler import SamplerState, TaskSampler
from agentrl.episode import Groups, Json, comparable, with_known_reward
from agentrl.errors import RunError
from agentrl.model.policy import Policy
from agentrl.rollout.outcome import is_known, settled
from agentrl.runs.monitor.metrics import (
    aid_metrics,
    episode_metrics,
    has_signal,
    reward_metrics,
    staleness_metrics,
    success_metrics,
)
from agentrl.training.batches import RolloutBatch
from agentrl.training.curriculum import has_solved, is_solved
from agentrl.training.groups import PlayedGroup, sample_groups
from agentrl.training.partial_rollouts import PartialRollouts
from agentrl.training.rollout_workers import RolloutWorkers

MAX_UNGRADED_TASKS = 32  # at the start of a run. A reward may apply to only some of the tasks.


class RolloutQueue:
    """Samples the batches of a run in order, starting from `sampler_state`."""

    def __init__(
        self, config: Config, workers: RolloutWorkers, task_sampler: TaskSampler, sampler_state: SamplerState
    ) -> None:
        self._config = config
        self._workers = workers
        self._task_sampler = task_sampler
        self._sampler_state = sampler_state  # after the last batch that was sampled
        self._pending: dict[int, asyncio.Future[RolloutBatch]] = {}  # by step
        self._ahead_of: dict[int, dict[int, RolloutBatch]] = {}  # for the last two steps, either of which may be saved
        self._partial = PartialRollouts(config, workers)
        needs_rewards = not config.teacher.model and not config.loss.is_custom
        self._ungraded_tasks: int | None = 0 if needs_rewards else None  # None once any episode has been graded

    async def next_batch(self, policy: Policy, step: int) -> RolloutBatch:
        """Gives the engine the policy's weights, starts the batches that may use them, and returns the step's own."""
        full_policy = policy.gather_full()
        batch = await self._workers.run(lambda: self._sync_and_sample(full_policy, step))
        return dataclasses.replace(batch, metrics=batch.metrics | staleness_metrics(batch.groups, step))

    def sampled_ahead(self, step: int) -> dict[int, RolloutBatch]:
        """The later batches that were there as `step` was trained. Its checkpoint lacks the weights that sampled them.

        With servers there are none to keep, since timing decides which are complete.
        """
        return self._ahead_of.get(step, {})

    def restore(self, batches: Mapping[int, RolloutBatch]) -> None:
        """Takes what `sampled_ahead` gave, in place of sampling those batches again."""
        for step, batch in batches.items():
            self._pending[step] = asyncio.get_running_loop().create_future()
            self._pending[step].set_result(batch)
            self._sampler_state = batch.sampler_state
            self._prime_speculation(batch.groups)

    def close(self) -> None:
        tasks: list[asyncio.Future[Any]] = [*self._pending.values(), *self._partial.samplings()]
        for task in tasks:
            if not task.done():
                task.cancel()
            elif not task.cancelled():
                task.exception()  # marks it as seen: a later batch's failure is no news

    async def _sync_and_sample(self, policy: Policy, step: int) -> RolloutBatch:
        engine = self._workers.engine
        if step in self._pending:
            await asyncio.wait([self._pending[step]])
        await engine.update_weights(policy, version=step - 1)

        # A batch starts no sooner than `staleness` steps before its own, which bounds the age of its weights.
        # Partial rollouts spend that allowance on the slow groups instead.
        rollout = self._config.rollout
        last_step = min(step + (0 if rollout.partial else rollout.staleness), self._config.steps)
        for ahead in range(step, last_step + 1):
            if ahead not in self._pending:
                previous = self._pending.get(ahead - 1)
                self._pending[ahead] = asyncio.create_task(self._sample_batch(ahead, previous))

        if not engine.remote:  # the local engine reads the very weights that the update changes
            await asyncio.wait(self._pending.values())
            self._ahead_of = {step - 1: self.sampled_ahead(step - 1), step: self._batches_after(step)}
        return await self._pending.pop(step)

    def _batches_after(self, step: int) -> dict[int, RolloutBatch]:
        later = {ahead: batch for ahead, batch in self._pending.items() if ahead > step}
        return {ahead: batch.result() for ahead, batch in later.items() if not batch.exception()}

    async def _sample_batch(self, step: int, previous: asyncio.Future[RolloutBatch] | None) -> RolloutBatch:
        if previous:
            await previous  # it decides where in the data this batch starts
        config = self._config
        began = time.perf_counter()

        played = await self._sample_with_refills(step)
        groups = [group.episodes() for group in played if group.episodes()]
        self._require_grades(groups)
        solved_tasks = [group[0].task for group in groups if is_solved(group, config.curriculum)]
        self._sampler_state = self._sampler_state.retiring(solved_tasks).carrying(self._partial.carried_tasks)

        metrics = self._metrics(played, groups) | {"seconds_sampling": time.perf_counter() - began}
        is_barren = not any(map(has_signal, groups)) and all(
            has_solved(episode, config.curriculum) is False for group in groups for episode in group
        )
        if config.advantage == "gae":  # a critic would take an unknown reward for a return of 0
            groups = [known for group in groups if (known := with_known_reward(group))] or groups
        if config.curriculum.refill or config.curriculum.drop_equal:
            groups = [group for group in groups if has_signal(group)] or groups
        self._prime_speculation(groups)
        return RolloutBatch(groups, self._sampler_state, metrics, _task_scores(played, config.group), is_barren)

    def _prime_speculation(self, groups: Groups) -> None:
        turns = [turn for group in groups for episode in group for turn in episode.turns]
        self._workers.engine.prime_speculation(turns)

    async def _sample_with_refills(self, step: int) -> list[PlayedGroup]:
        """DAPO's dynamic sampling: each refill draws new tasks in place of the groups whose rewards are all equal."""
        config = self._config
        groups: list[PlayedGroup] = []
        for refill in range(1 + config.curriculum.refill):
            missing = config.batch - sum(has_signal(group.episodes()) for group in groups)
            if missing <= 0:
                break
            tasks, self._sampler_state = self._task_sampler.draw(missing, self._sampler_state)
            seed = f"{config.seed}/{step}" + "+" * refill
            if config.rollout.partial:
                played = await self._partial.sample(tasks, seed, step)
            else:
                played = await sample_groups(config, self._workers, dict(enumerate(tasks)), seed)
            self._workers.without_failures({slot: group.outcomes for slot, group in enumerate(played)})
            outcomes = settled(
                [group.outcomes for group in played], config.rollout.turns if config.agent.is_set else None
            )
            groups += [dataclasses.replace(group, outcomes=own) for group, own in zip(played, outcomes, strict=True)]
        return groups

    def _require_grades(self, groups: Groups) -> None:
        """Raises RunError if nothing has told good episodes from bad ones since the run began."""
        if self._ungraded_tasks is None or any(is_known(episode) for group in groups for episode in group):
            self._ungraded_tasks = None
            return
        self._ungraded_tasks += len(groups)
        config = self._config
        if self._ungraded_tasks >= min(MAX_UNGRADED_TASKS, config.steps * config.batch):
            other = "Let the agent return a reward or a success" if config.agent.is_set else "Add --judge.model"
            raise RunError(
                f"nothing has graded any episode of the first {self._ungraded_tasks} tasks, so there is nothing to "
                f"learn: their rows have no answers or calls, and no reward gave a score. {other}, name the answers "
                "with --columns.answer, add --reward.functions, or learn recorded replies with --config sft."
            )

    def _metrics(self, played: Sequence[PlayedGroup], groups: Groups) -> Json:
        config = self._config
        metrics = episode_metrics(groups, started=sum(len(group.outcomes) for group in played))
        # Hard tasks get more rollouts and hints, so only the first of each group say how well the policy does.
        metrics |= reward_metrics([episode for group in played for episode in group.episodes(config.group)])
        metrics["unsolved_groups"] = fmean(group.is_unsolved for group in played)
        metrics |= aid_metrics(groups)
        if config.rollout.partial:
            metrics["carried_groups"] = len(self._sampler_state.carried)
        if self._workers.stopped_waiting:
            metrics["stopped_waiting"] = 1
        metrics["retired"] = len(self._sampler_state.retired)
        if config.teacher.model or config.advantage in ("gae", "best"):
            del metrics["equal_reward_groups"]  # those are learned from too
        return metrics


def _task_scores(played: Sequence[PlayedGroup], first: int) -> list[tuple[float, float]]:
    return [
        (fmean(episode.reward for episode in comparable(episodes)), success_metrics(episodes).get("success", math.nan))
        for group in played
        if (episodes := group.episodes(first))
    ]
