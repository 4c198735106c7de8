"""Plays the recorded replies through today's tools, environments and rewards, and says what has changed."""

import asyncio
import contextlib
import functools
import itertools
import math
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from agentrl.config.config import Config
from agentrl.episode import NO_RESULT, Episode, Json, Message, StopReason
from agentrl.errors import Failure, InputError
from agentrl.model.tree.trie import common_prefix
from agentrl.rollout.session import EnvSpec, play_saved, score
from agentrl.runs.episodes import StoredEpisode
from agentrl.system.files import strict_json
from agentrl.training.setup.environments import open_env_specs

PlayAgain = Callable[[Episode], Awaitable[Episode | Failure]]

RULE_CHANGED = "the rule for what is right has changed since this run"
RULES_SINCE = 4  # the first version of an episode's line that was scored by today's rules
GOLD_TERMS = {"success", "progress", "answer", "match", "arguments"}
TOLERANCE = 1e-4  # a reward model's score depends a little on its batch

# A long value is shown as an excerpt of this many characters, which begins a little before the first difference.
_EXCERPT_LENGTH = 240
_EXCERPT_LEAD = 80


@dataclass
class CheckCounts:
    """How many episodes were checked, and how many of them differ from their record."""

    total: int = 0
    differing: int = 0
    rejudged: int = 0  # they differ only since the rule for what is right has changed


async def check_episodes(
    config: Config,
    batches: Iterable[Sequence[StoredEpisode]],
    report: Callable[[str], None],
    started: datetime | None = None,
    same_rewards: bool = True,
) -> CheckCounts:
    """Plays the episodes again under `config`. Each difference goes to `report` as soon as its batch is done.

    `started` is the date that the run's chat template saw. Only with the `same_rewards` settings as the run's is a
    difference put down to a changed rule.
    """
    counts = CheckCounts()
    async with contextlib.AsyncExitStack() as stack:
        env_specs = stack.enter_context(open_env_specs(config, samples=False))
        play_again: PlayAgain = functools.partial(play_saved, env_specs, settings=config.rollout)
        if config.agent.is_set:
            from agentrl.report.replay.agent_check import open_replayer

            play_again = await stack.enter_async_context(open_replayer(config, env_specs, started))

        for batch in batches:
            for stored, outcome in zip(batch, await _replay_batch(env_specs, batch, play_again), strict=True):
                counts.total += 1
                changes = _differences(stored.episode, outcome)
                if changes and same_rewards and isinstance(outcome, Episode) and _is_rejudged(stored, outcome):
                    counts.rejudged += 1
                    changes = [f"{RULE_CHANGED}: {change}" for change in changes]
                elif changes:
                    counts.differing += 1
                for change in changes:
                    report(f"{stored.id}: {change}")
    return counts


async def _replay_batch(
    env_specs: Mapping[str, EnvSpec], batch: Sequence[StoredEpisode], play_again: PlayAgain
) -> list[Episode | Failure]:
    """The episodes are scored together, as they were in the run."""
    for stored in batch:
        env = stored.episode.task.env
        if env not in env_specs:
            raise InputError(f"the settings have no environment named {env!r}, which the run mixed in")
    return await score(env_specs, await asyncio.gather(*(play_again(stored.episode) for stored in batch)))


def _differences(recorded: Episode, replayed: Episode | Failure) -> list[str]:
    if isinstance(replayed, Failure):
        return [f"the environment now fails: {replayed.reason}"]
    return [*_play_differences(recorded, replayed), *_score_differences(recorded, replayed)]


def _play_differences(recorded: Episode, replayed: Episode) -> Iterator[str]:
    """A sentence for each schema, message, stop reason and final state that has changed."""
    yield from _schema_differences(recorded.tools, replayed.tools)
    yield from _message_differences(recorded.messages, replayed.messages)

    if len(recorded.all_turns) != len(replayed.all_turns) and recorded.earlier_branches:
        yield _describe_change("the number of turns", len(recorded.all_turns), len(replayed.all_turns))
    if recorded.final_answer != replayed.final_answer:
        yield _describe_change("the agent's answer", recorded.final_answer, replayed.final_answer)
    if recorded.stop is not replayed.stop:
        yield _describe_change("the stop reason", recorded.stop.value, replayed.stop.value)
    if strict_json.dumps(recorded.state) != strict_json.dumps(replayed.state):
        yield _describe_change("the final state", recorded.state, replayed.state)


def _score_differences(recorded: Episode, replayed: Episode) -> Iterator[str]:
    # What `settled` gave an unfinished episode came from the rest of its batch, which may not have been selected.
    was_settled = replayed.success is None and (replayed.stop is not StopReason.DONE or recorded.lacks_result)
    if recorded.success not in (None, replayed.success) and not was_settled:  # older runs hold none
        yield _describe_change("success", recorded.success, replayed.success)

    for term in _changed_terms(recorded, replayed):
        yield _describe_change(f"reward/{term}", recorded.rewards.get(term), replayed.rewards.get(term))
    if not _is_same_reward(recorded.reward - recorded.rewards.get(NO_RESULT, 0.0), replayed.reward):
        yield _describe_change("the reward", recorded.reward, replayed.reward)


def _changed_terms(recorded: Episode, replayed: Episode) -> list[str]:
    terms = [term for term in recorded.rewards | replayed.rewards if term != NO_RESULT]
    return [term for term in terms if not _is_same_reward(recorded.rewards.get(term), replayed.rewards.get(term))]


def _is_rejudged(stored: StoredEpisode, replayed: Episode) -> bool:
    """Whether an earlier release scored the episode, and all that differs follows from the rule for what is right."""
    recorded = stored.episode
    if stored.line["version"] >= RULES_SINCE or any(_play_differences(recorded, replayed)):
        return False
    has_gold = bool(recorded.task.answers) or recorded.task.calls is not None
    if not has_gold and recorded.success not in (None, replayed.success):
        return False
    return set(_changed_terms(recorded, replayed)) <= GOLD_TERMS


def _schema_differences(recorded: Sequence[Json], replayed: Sequence[Json]) -> Iterator[str]:
    old = {tool["function"]["name"]: tool["function"] for tool in recorded}
    new = {tool["function"]["name"]: tool["function"] for tool in replayed}
    for name in old | new:
        if old.get(name) != new.get(name):
            yield _describe_change(f"the schema of {name}", old.get(name), new.get(name))


def _message_differences(recorded: Sequence[Message], replayed: Sequence[Message]) -> Iterator[str]:
    absent: Message = {}
    pairs = itertools.zip_longest(recorded, replayed, fillvalue=absent)
    for number, (old, new) in enumerate(pairs, 1):
        if old.get("role") == new.get("role") and old.get("content") == new.get("content"):
            continue
        message = old or new
        speaker = message.get("name") or message["role"]
        yield _describe_change(f"message {number} ({speaker})", old.get("content"), new.get("content"))


def _is_same_reward(old: float | None, new: float | None) -> bool:
    if old is None or new is None:
        return False
    return math.isclose(old, new, abs_tol=TOLERANCE)


def _describe_change(subject: str, old: Any, new: Any) -> str:
    old_text = "nothing" if old is None else strict_json.dumps(old)
    new_text = "nothing" if new is None else strict_json.dumps(new)
    start = max(0, common_prefix(old_text, new_text) - _EXCERPT_LEAD)
    return f"{subject} was {_excerpt(old_text, start)}, and is now {_excerpt(new_text, start)}"


def _excerpt(text: str, start: int) -> str:
    end = start + _EXCERPT_LENGTH
    excerpt = text[start:end]
    if start > 0:
        excerpt = "…" + excerpt
    if end < len(text):
        excerpt += "…"
    return excerpt
