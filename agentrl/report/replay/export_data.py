"""Turns the episodes of a run or an evaluation into rows for SFT (rejection sampling) or DPO (preference pairs)."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from agentrl.data.native import TASK_KEYS_KEY, task_to_row
from agentrl.episode import Episode, Json, Message, StopReason, Task, reply_places
from agentrl.errors import InputError
from agentrl.report.replay.selection import Selection
from agentrl.rollout.rewards.terms import solves
from agentrl.runs.episodes import read_stored
from agentrl.system.files import strict_json
from agentrl.system.files.atomic import write_lines
from agentrl.training.evaluation.evaluate import EPISODES_FILE

_LABEL_KEYS = ("id", "reward", "rewards", TASK_KEYS_KEY)  # rows that differ only in these are duplicates
# The keys of a task in whose place the exported row has its own prompt, tools and replies. A hint is never exported.
_REPLACED_KEYS = {"id", "messages", "tools", "calls", "possible_answer", "single_turn", "hint"}
_REPLACED_KEYS |= {"continuation", "chosen", "rejected", "non_preferred_output"}


class StoredGroup(NamedTuple):
    """The episodes that were sampled for one task at one step."""

    id: str  # such as "train-3-0"
    episodes: list[Episode]


def is_evaluation(folder: Path) -> bool:
    """Whether `agentrl eval --out` wrote the folder."""
    return (folder / EPISODES_FILE).is_file()


def training_groups(run: Path, step: int | None) -> Iterator[StoredGroup]:
    """The groups of that step, or of all, or those in the folder of an `agentrl eval`.

    A run's own evaluations are left out: they would carry held-out tasks into the data.
    """
    paths = [run / EPISODES_FILE] if is_evaluation(run) else Selection(phase="train", step=step).files(run)
    for path in paths:
        for group_id, members in itertools.groupby(read_stored(path), key=lambda stored: stored.group_id):
            yield StoredGroup(group_id, [stored.episode for stored in members])


def require_training_episodes(run: Path, step: int | None) -> None:
    """Raises InputError if the run has stored none, at that step or at all."""
    if next(training_groups(run, step), None) is None:
        of_step = "" if step is None else f" of step {step}"
        raise InputError(f"{run} has no training episodes{of_step}")


def write_sft(groups: Iterable[StoredGroup], target: Path, min_reward: float | None) -> int:
    """Writes the best conversation of each group, if it is good, and returns the number of rows."""
    rows = _sft_rows(groups, min_reward)
    if_empty = "there are no conversations to write: no group's best episode is finished and good. See --min-reward."
    return _write_distinct(rows, target, if_empty)


def write_dpo(groups: Iterable[StoredGroup], target: Path, min_reward: float | None, min_gap: float) -> int:
    """Writes the best and the worst episode of each group as a pair, and returns the number of rows."""
    rows = _dpo_rows(groups, min_reward, min_gap)
    if_empty = "there are no pairs to write: no group has a finished best episode and a worse one."
    return _write_distinct(rows, target, if_empty)


def _sft_rows(groups: Iterable[StoredGroup], min_reward: float | None) -> Iterator[Json]:
    for group in groups:
        best = _best_episode(group.episodes, min_reward)
        if best is None:
            continue
        for number, branch in enumerate(best.branches, 1):
            row_id = f"{group.id}/{number}" if best.earlier_branches else group.id
            row = {"id": row_id, "messages": _conversation(branch), "tools": branch.tools, "reward": best.reward}
            yield row | _task_keys(best.task)


def _dpo_rows(groups: Iterable[StoredGroup], min_reward: float | None, min_gap: float) -> Iterator[Json]:
    if min_reward is None:
        min_reward = -math.inf  # the chosen side need only be the better one

    for group in groups:
        best = _best_episode(group.episodes, min_reward)
        worst = min(group.episodes, key=lambda episode: episode.reward)
        if best is None or best.reward <= worst.reward or best.reward - worst.reward < min_gap:
            continue

        if best.earlier_branches or worst.earlier_branches:  # a pair has room for one conversation a side
            continue

        chosen = _conversation(best)
        rejected = _conversation(worst)
        prompt_length = reply_places(best)[0]
        prompt = chosen[:prompt_length]
        # An environment may open each episode differently, and then the two answer different things.
        same_opening = rejected[:prompt_length] == prompt and best.tools == worst.tools
        if not same_opening or chosen == rejected:
            continue

        yield {
            "id": group.id,
            "prompt": prompt,
            "chosen": chosen[prompt_length:],
            "rejected": rejected[prompt_length:],
            "tools": best.tools,
            "rewards": [best.reward, worst.reward],
            **_task_keys(best.task),
        }


def _task_keys(task: Task) -> Json:
    """What the environment and its rewards need to start the task again, such as its state and its answers."""
    keys = {key: value for key, value in task_to_row(task).items() if key not in _REPLACED_KEYS}
    return {TASK_KEYS_KEY: keys} if keys else {}


def _best_episode(episodes: Sequence[Episode], min_reward: float | None) -> Episode | None:
    """The one with the highest reward, and of equals the shortest. It can still be poor, and then there is none.

    It must be finished, and reach `min_reward`. Without that, it must not be wrong as far as its task tells, and a
    success goes before any reward.
    """
    if min_reward is None:
        episodes = [episode for episode in episodes if episode.success and episode.stop is StopReason.DONE] or episodes
    best = max(episodes, key=lambda episode: (episode.reward, -len(episode.ids), -len(episode.turns)))
    if best.stop is not StopReason.DONE:
        return None
    if min_reward is None:
        return None if solves(best) is False else best
    return best if best.reward >= min_reward else None


def _conversation(episode: Episode) -> list[Message]:
    """The messages up to the last reply."""
    messages = list(episode.messages)
    places = reply_places(episode)
    for place, reply in zip(places, episode.replies, strict=True):
        has_broken_call = reply.unbalanced_tags or any(call.error for call in reply.calls)
        if has_broken_call:  # its raw text is kept, since the broken part is what there is to learn from
            messages[place] = {"role": "assistant", "content": reply.text}
    return messages[: places[-1] + 1]


def _write_distinct(rows: Iterable[Json], target: Path, if_empty: str) -> int:
    """Writes the rows without duplicates, and counts them. With none, it raises InputError and leaves no file."""
    seen: set[int] = set()

    def distinct_rows() -> Iterator[Json]:
        for row in rows:
            content = {key: value for key, value in row.items() if key not in _LABEL_KEYS}
            fingerprint = hash(strict_json.dumps(content))
            if fingerprint not in seen:
                seen.add(fingerprint)
                yield row
        if not seen:
            raise InputError(if_empty)

    write_lines(target, distinct_rows())
    return len(seen)
