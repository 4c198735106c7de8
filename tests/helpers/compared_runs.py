"""Stored runs whose held-out results a test chooses."""

import dataclasses

import yaml

from agentrl import Reply, Task
from agentrl.runs.episodes import encode
from agentrl.runs.records import episode_file
from agentrl.system.files.atomic import write_lines
from agentrl.training.evaluation.report import held_out_metrics
from tests.helpers.episodes import token_episode

TASKS = 40


def write_run(path, solved_by_step, finished=True, question="Task", **settings):
    """`solved_by_step` has, for each evaluated step, the numbers of the tasks that succeed."""
    lines = []
    for step, solved in solved_by_step.items():
        groups = [[_episode(number, question, number in solved)] for number in range(TASKS)]
        write_lines(episode_file(path, "eval", step), encode(groups, None, f"eval-{step}"))
        if step:
            training = {"reward": step / 10, "entropy": 0.5, "tokens_sampled": 1000, "tokens_computed": 300}
            lines.append({"phase": "train", "step": step, "seconds": 50.0, "logprob_gap": 0.0, **training})
        lines.append({"phase": "eval", "step": step, "seconds": 10.0, **held_out_metrics(groups)})

    write_lines(path / "metrics.jsonl", lines)
    write_lines(path / "run.json", [{"version": 2, "finished": max(solved_by_step, default=0) if finished else None}])
    (path / "config.yaml").write_text(yaml.safe_dump(settings))
    return path


def _episode(number, question, success):
    asked = {"role": "user", "content": f"{question} {number}"}
    return dataclasses.replace(
        token_episode([1, 2], [3]),
        task=Task(f"t{number}", (asked,)),
        messages=(asked, Reply("Done.").message()),
        replies=(Reply("Done."),),
        turn_rewards=({},),
        success=success,
    )
