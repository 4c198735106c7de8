"""Which tasks a stored run has held out, so that it keeps its split and compares only like evaluations."""

import functools
import hashlib
import random
from collections.abc import Sequence, Set

from agentrl.data.sampler import content_key
from agentrl.data.tasks import SplitRule, TaskSplit, prompt_key, split, split_by
from agentrl.episode import Json, Task
from agentrl.runs.best import AGAIN
from agentrl.runs.episodes import read_episodes
from agentrl.runs.folder import RunFolder
from agentrl.runs.records import episode_files

_DIGEST_CHARS = 16

Prompt = tuple[str, tuple[str, ...]]  # a task's environment, and its `prompt_key`


def digest_of(tasks: Sequence[Task]) -> str:
    """The same for the same tasks in any order."""
    return hashlib.sha256(ascii(sorted(map(content_key, tasks))).encode()).hexdigest()[:_DIGEST_CHARS]


def are_other_tasks(folder: RunFolder, history: Sequence[Json], tasks: Sequence[Task]) -> bool:
    """Whether the evaluations with which `history` ends were not of these tasks."""
    evals = [line for line in history if line["phase"] in ("eval", AGAIN)]
    if not evals or not tasks:
        return False
    digests = [folder.info.get("held_out"), *(line["tasks"] for line in evals if line["phase"] == AGAIN)]
    if digests[-1]:
        return digests[-1] != digest_of(tasks)

    # A run of 0.1.0 has no digest.
    has_other_count = len(tasks) != evals[-1]["rows"] + evals[-1].get("dropped", 0)
    return has_other_count or not _evaluated_prompts(folder) <= set(map(_prompt, tasks))


def split_rule_of(folder: RunFolder) -> SplitRule:
    if splits_by_prompt(folder):
        return split
    return functools.partial(_split_as_drawn, _evaluated_prompts(folder))


def splits_by_prompt(folder: RunFolder) -> bool:
    """A run of 0.1.0 drew its held-out tasks from all rows together."""
    return not folder.resumed or folder.info.get("splits_by_prompt", False)


def _split_as_drawn(evaluated: Set[Prompt], tasks: Sequence[Task], share: float) -> TaskSplit:
    """The same draw again. From other rows it is another draw, and then those that were evaluated stay held out."""
    prompts = sorted(set(map(_prompt, tasks)))
    drawn = set(random.Random(0).sample(prompts, int(share * len(prompts))))
    held_out = drawn if evaluated & set(prompts) <= drawn else evaluated
    return split_by(tasks, lambda task: _prompt(task) in held_out)


def _evaluated_prompts(folder: RunFolder) -> set[Prompt]:
    """Those of the last evaluation."""
    files = [file.path for file in episode_files(folder.path) if file.phase == "eval"]
    return {_prompt(episode.task) for path in files[-1:] for episode in read_episodes(path)}


def _prompt(task: Task) -> Prompt:
    return task.env, prompt_key(task)
