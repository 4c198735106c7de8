"""Stored runs whose held-out results a test chooses."""

import dataclasses
import uuid
from datetime import datetime

import filelock
import yaml

from agentrl import Reply, Task
from agentrl.runs.episodes import encode
from agentrl.runs.records import episode_file, read_info
from agentrl.system.files.atomic import atomic, write_lines
from agentrl.training.evaluation.report import held_out_metrics
from tests.helpers.episodes import token_episode

TASKS = 40


def write_run(path, solved_by_step, finished=True, question="Task", changes=(), **settings):
    """`solved_by_step` has, for each evaluated step, the numbers of the tasks that succeed.

    Writing to a run again gives it these steps in place of its own, as resuming may.
    """
    lines = []
    for step, solved in solved_by_step.items():
        groups = [[_episode(number, question, number in solved)] for number in range(TASKS)]
        write_lines(episode_file(path, "eval", step), encode(groups, None, f"eval-{step}"))
        if step:
            training = {"reward": step / 10, "entropy": 0.5, "tokens_sampled": 1000, "tokens_computed": 300}
            lines.append({"phase": "train", "step": step, "seconds": 50.0, "logprob_gap": 0.0, **training})
        lines.append({"phase": "eval", "step": step, "seconds": 10.0, **held_out_metrics(groups)})

    with atomic(path / "config.yaml") as partial:
        partial.write_text(yaml.safe_dump(settings))
    write_lines(path / "metrics.jsonl", lines)
    info = {"version": 2, "id": uuid.uuid4().hex, "started": datetime.now().isoformat()}
    info |= read_info(path) if (path / "run.json").exists() else {}
    info |= {"finished": max(solved_by_step, default=0) if finished else None, "changes": changes}
    write_lines(path / "run.json", [info])
    return path


def running(path):
    """The run counts as running while this is held."""
    return filelock.FileLock(path / ".lock")


def _episode(number, question, success):
    asked = {"role": "user", "content": f"{question} {number}"}
    reply = Reply("It is right." if success else "It is wrong.")
    return dataclasses.replace(
        token_episode([1, 2], [3]),
        task=Task(f"t{number}", (asked,)),
        messages=(asked, reply.message()),
        replies=(reply,),
        turn_rewards=({},),
        success=success,
    )


def column(page, table, heading):
    """The texts under that heading, on the page of a comparison."""
    return page.locator(f'#{table} td[data-label="{heading}"]').all_inner_texts()
