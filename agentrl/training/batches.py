"""A step's batch of rollouts, and the files in which a checkpoint keeps those that were sampled ahead."""

import itertools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from agentrl.data.sampler import SamplerState
from agentrl.episode import Episode, Json
from agentrl.runs import episodes
from agentrl.system.files.atomic import write_lines

FOLDER = "ahead"  # within a checkpoint's folder for the trainer


@dataclass(frozen=True)
class RolloutBatch:
    """The episodes of one step."""

    groups: list[list[Episode]]  # scored episodes, by task
    sampler_state: SamplerState  # the place in the data after them
    metrics: Json  # of all that was sampled, also of groups that were left out
    task_scores: list[tuple[float, float]]  # of each task's first rollouts: the mean reward, and success or else NaN
    is_barren: bool  # whether every rollout has failed, and none has outscored another of its group


def write_batches(trainer_folder: Path, batches: Mapping[int, RolloutBatch]) -> None:
    """For each step, writes its episodes to STEP.jsonl and the batch's other fields to STEP.json."""
    for step, batch in batches.items():
        path = trainer_folder / FOLDER / f"{step:06d}.json"
        path.parent.mkdir(exist_ok=True)
        write_lines(path.with_suffix(".jsonl"), episodes.encode(batch.groups, None, f"train-{step}"))
        fields = {
            "sampler_state": batch.sampler_state.to_json(),
            "metrics": batch.metrics,
            "task_scores": batch.task_scores,
            "is_barren": batch.is_barren,
        }
        path.write_text(json.dumps(fields), encoding="utf-8")


def read_batches(trainer_folder: Path) -> dict[int, RolloutBatch]:
    """What `write_batches` wrote, by step and in order."""
    batches = {}
    for path in sorted((trainer_folder / FOLDER).glob("[0-9]*.json")):
        fields = json.loads(path.read_bytes())
        groups = itertools.groupby(episodes.read_stored(path.with_suffix(".jsonl")), lambda stored: stored.group_id)
        batches[int(path.stem)] = RolloutBatch(
            groups=[[stored.episode for stored in group] for _, group in groups],
            sampler_state=SamplerState.from_json(fields["sampler_state"]),
            metrics=fields["metrics"],
            task_scores=[(reward, success) for reward, success in fields["task_scores"]],
            is_barren=fields["is_barren"],
        )
    return batches
