"""What each held-out task scored in one stored evaluation."""

import dataclasses
import functools
import hashlib
from pathlib import Path
from typing import NamedTuple

from agentrl.episode import with_known_reward
from agentrl.errors import InputError
from agentrl.report.index import last_question, shortened
from agentrl.runs.episodes import read_stored
from agentrl.runs.monitor.safe_text import printable
from agentrl.training.evaluation.report import sample_value
from agentrl.training.evaluation.verdicts import fingerprint, verdict

QUESTION_CHARS = 300
KEY_DIGITS = 12
MAX_NUMBER = 1e100  # so that sums and squares stay finite
CACHED_FILES = 256  # `watch` compares all its runs again at every step of one


class TaskScore(NamedTuple):
    """Its texts are printable."""

    task_id: str
    env: str  # empty, unless the run mixes several
    question: str  # its start
    episode_id: str
    value: float


class FileStamp(NamedTuple):
    """It changes when the file does."""

    path: Path
    inode: int
    size: int
    modified: int


def file_stamp(path: Path) -> FileStamp:
    try:
        status = path.stat()
    except OSError:
        return FileStamp(path, 0, 0, 0)
    return FileStamp(path, status.st_ino, status.st_size, status.st_mtime_ns)


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < MAX_NUMBER


def task_scores(path: Path, metric: str) -> dict[str, TaskScore]:
    """A rate or the reward, on each task of an episode file to which it applies. Raises InputError if it is damaged.

    A key is the same for a task in every run. It comes of the task's environment, id and content.
    """
    return _read_scores(file_stamp(path), metric)


@functools.lru_cache(maxsize=CACHED_FILES)
def _read_scores(stamp: FileStamp, metric: str) -> dict[str, TaskScore]:
    scores = {}
    outlines = {}  # the episodes without their bulk
    for stored in read_stored(stamp.path):
        episode, task = stored.episode, stored.episode.task
        key = hashlib.sha256(ascii((task.env, task.id, fingerprint(task))).encode()).hexdigest()[:KEY_DIGITS]
        outlines[key] = dataclasses.replace(episode, messages=(), turns=(), earlier_branches=())
        value = sample_value(metric, task, verdict(episode))
        if value is not None:
            if not is_number(value):
                raise InputError(f"{stamp.path}: the reward of {stored.id} is damaged")
            question = shortened(last_question(task.messages), QUESTION_CHARS)
            scores[key] = TaskScore(
                printable(task.id), printable(task.env), printable(question), printable(stored.id), float(value)
            )

    if metric != "reward":
        return scores
    known = set(map(id, with_known_reward(list(outlines.values()))))  # as in the evaluation's stored mean
    return {key: score for key, score in scores.items() if id(outlines[key]) in known}
