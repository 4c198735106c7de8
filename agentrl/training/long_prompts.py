"""Leaves out of a run the tasks whose prompt does not fit in an episode."""

import logging

from agentrl.config.config import Config
from agentrl.episode import Task
from agentrl.errors import InputError
from agentrl.rollout.failures import name_tasks
from agentrl.rollout.runner import RolloutRunner
from agentrl.training.curriculum import TaskKey, TaskPools, tasks_to_check

log = logging.getLogger(__name__)

SAMPLE_TASKS = 100  # once one is too long, at least this many are measured, to tell what share of the file is


class LongPrompts:
    """Checks the tasks that the run will come to, and notes those to leave out."""

    def __init__(self, config: Config, pools: TaskPools) -> None:
        self.left_out: set[TaskKey] = set()
        self._config = config
        self._pools = pools

    async def check(self, runner: RolloutRunner) -> None:
        """Raises InputError for a task that can't start, and if too many are too long."""
        checked: set[TaskKey] = set()
        too_long: dict[TaskKey, InputError] = {}

        # Others take the place of those that are left out, and must be checked in turn.
        while unchecked := self._unchecked(checked):
            checked.update(unchecked)
            errors = {id(task): error for task, error in await runner.find_too_long(list(unchecked.values()))}
            too_long |= {key: errors[id(task)] for key, task in unchecked.items() if id(task) in errors}
            self.left_out.update(too_long)
            if self._pools.would_run_out(self.left_out):
                raise next(iter(too_long.values()))
            if len(too_long) >= SAMPLE_TASKS:  # or all of a large file would be measured before it is refused
                self._refuse_too_many(too_long, checked)
        self._refuse_too_many(too_long, checked)

        if too_long:
            log.warning(
                "Leaving out %s, whose prompt is too long for the %d tokens of an episode. See --rollout.max_tokens.",
                name_tasks(list(dict.fromkeys(key.id for key in too_long))),
                runner.settings.max_tokens,
            )

    def _unchecked(self, checked: set[TaskKey]) -> dict[TaskKey, Task]:
        least = SAMPLE_TASKS if self.left_out else 0
        tasks = tasks_to_check(self._config, self._pools, self.left_out, least)
        return {key: task for key, task in tasks.items() if key not in checked}

    def _refuse_too_many(self, too_long: dict[TaskKey, InputError], checked: set[TaskKey]) -> None:
        """Each use has its own share, or many held-out tasks that fit would hide a training file that does not."""
        for use in dict.fromkeys(key.use for key in too_long):
            errors = [error for key, error in too_long.items() if key.use == use]
            total = sum(key.use == use for key in checked)
            if use == "held_out":  # they may be few, and split off the training tasks
                total = len(checked)
            if len(errors) > self._config.rollout.skip_long * total:
                raise InputError(
                    f"{errors[0]} That holds for {len(errors)} of the {total} tasks that were measured. To leave out "
                    "so many, raise --rollout.skip_long."
                )
