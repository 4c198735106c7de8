"""Stores episodes as JSONL, one a line.

Episodes of a step have much in common: a group has one prompt, and groups often have one system message. So each line
names an earlier one as its *base*, and leaves out what it shares with it. `EpisodeLine` describes a line.
"""

import dataclasses
import functools
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict

from agentrl.algorithms.advantages import Advantages
from agentrl.data.native import task_from_row, task_to_row
from agentrl.episode import Call, Episode, Json, Message, Reply, StopReason, TopLogprobs, Turn
from agentrl.errors import InputError
from agentrl.model.tree.trie import common_prefix

VERSION = 5  # of a line

_OFFERED_TOOLS = "offered"  # in a task's row, it stands for the episode's `tools`


class TurnEntry(TypedDict):
    """One of the `turns` of an `EpisodeLine`."""

    start: int  # where its sampled ids begin among all the ids of the episode
    logprobs: Sequence[float]  # one for each sampled id, so they also give the turn's length
    finish: str  # "stop" or "length"
    policy_version: int
    reply: Json  # the fields of a Reply
    rewards: Mapping[str, float]  # the terms that this turn earned
    advantage: float | None  # None in evaluation
    # Since version 5, for an agent's turn:
    grammar: NotRequired[int]  # its place in the line's `grammars`
    top_logprobs: NotRequired[Sequence[TopLogprobs]]
    repeat: NotRequired[int]


class EpisodeLine(TypedDict):
    """One line of an episode file.

    In version 1 the base is always the line before, and only ids and tools are left out. It has no `base`, `env`,
    `shared_messages` or `state`, and its turns have no `rewards` or `advantage`.
    """

    version: int
    id: str  # PHASE-STEP-GROUP-MEMBER, such as train-3-0-1
    group: int  # the group's number in its step
    base: int  # how many lines before this one its base stands; 0 on the first line, which has none
    env: str  # the environment's name, in a run that mixes several
    task: Json | None  # the task's row (see `_encode_task`); None for the base's
    tools: Sequence[Json] | None  # the schemas that were offered; None for the base's
    shared_messages: int  # the conversation is this many of the base's messages, and then `messages`
    messages: Sequence[Message]
    shared: int  # the tokens are this many of the base's ids, and then `ids`
    ids: Sequence[int]
    mask: Sequence[int]  # for each of `ids`, 1 if it was sampled
    turns: list[TurnEntry]
    stop: str  # a StopReason
    state: Json  # the tools' state at the end
    rewards: Mapping[str, float]  # by term, weighted
    reward: float  # their sum, clipped if reward.clip is set
    success: NotRequired[bool]  # where the environment has told
    reasons: NotRequired[Mapping[str, str]]  # by term, where a judge has given any
    hint: NotRequired[str]  # the help that the sampler saw, if any
    searched: NotRequired[bool]  # only if a search sampled it
    advantage: float | None  # the first turn's; None in evaluation
    # Since version 3, for an agent's episode:
    branches: NotRequired[list["EpisodeLine"]]  # the earlier ones. The base of each is this line.
    answer: NotRequired[str]  # what the agent handed in
    # Since version 4:
    graded: NotRequired[bool]  # only if it is false
    # Since version 5:
    grammars: NotRequired[list[str] | None]  # the distinct ones that its turns had to follow; None for the base's


class _BaseChoice(NamedTuple):
    episode: Episode | None
    lines_back: int
    shared_ids: int


def encode(groups: Sequence[Sequence[Episode]], advantages: Advantages | None, name: str) -> Iterator[Json]:
    """An `EpisodeLine` for each episode. `name` begins each id, as in "train-3"."""
    previous_line: list[Episode] = []
    for group_index, group in enumerate(groups):
        for member_index, episode in enumerate(group):
            # The base is an earlier member of the group or, for the first member, the line before.
            base = _choose_base(episode, group[:member_index] or previous_line)
            episode_id = f"{name}-{group_index}-{member_index}"
            turn_advantages = advantages[group_index][member_index] if advantages else None
            yield dict(_encode_episode(episode, episode_id, group_index, base, turn_advantages))
            previous_line = [episode]


def _choose_base(episode: Episode, candidates: Sequence[Episode]) -> _BaseChoice:
    """Of the `candidates`, which stand just before the episode, the nearest of those that share most ids with it."""
    ids = episode.ids
    best = _BaseChoice(episode=None, lines_back=0, shared_ids=0)
    for index, candidate in enumerate(candidates):
        shared_ids = common_prefix(candidate.ids, ids)
        if shared_ids >= best.shared_ids:
            best = _BaseChoice(candidate, len(candidates) - index, shared_ids)
    return best


def _encode_episode(
    episode: Episode, episode_id: str, group_index: int, base: _BaseChoice, advantages: Sequence[float] | None
) -> EpisodeLine:
    same_task = False
    same_tools = False
    shared_messages = 0
    if base.episode is not None:
        same_task = base.episode.task == episode.task
        same_tools = base.episode.tools == episode.tools
        shared_messages = common_prefix(base.episode.messages, episode.messages)

    line = EpisodeLine(
        version=VERSION,
        id=episode_id,
        group=group_index,
        base=base.lines_back,
        env=episode.task.env,
        task=None if same_task else _encode_task(episode),
        tools=None if same_tools else episode.tools,
        shared_messages=shared_messages,
        messages=episode.messages[shared_messages:],
        shared=base.shared_ids,
        ids=episode.ids[base.shared_ids :],
        mask=episode.mask[base.shared_ids :],
        turns=_encode_turns(episode, advantages),
        stop=episode.stop.value,
        state=episode.state,
        rewards=episode.rewards,
        reward=episode.reward,
        advantage=advantages[0] if advantages else None,
    )
    if episode.success is not None:
        line["success"] = episode.success
    if episode.reasons:
        line["reasons"] = episode.reasons
    if episode.hint:
        line["hint"] = episode.hint
    if episode.searched:
        line["searched"] = True
    if not episode.graded:
        line["graded"] = False
    if grammars := _grammars(episode):
        line["grammars"] = None if base.episode and _grammars(base.episode) == grammars else grammars
    if episode.final_answer is not None:
        line["answer"] = episode.final_answer
    if episode.earlier_branches:
        line["branches"] = []
        for branch in episode.earlier_branches:
            own_base = _BaseChoice(episode, 1, common_prefix(episode.ids, branch.ids))
            line["branches"].append(_encode_episode(branch, episode_id, group_index, own_base, None))
    return line


def _encode_task(episode: Episode) -> Json:
    """The task's row, without the messages and schemas that the episode holds anyway."""
    task = episode.task
    row = task_to_row(task)
    if task.messages and episode.messages[: len(task.messages)] == task.messages:
        row["messages"] = len(task.messages)  # that many of the episode's
    if task.tools and task.tools == episode.tools:
        row["tools"] = _OFFERED_TOOLS
    return row


def _grammars(episode: Episode) -> list[str]:
    return list(dict.fromkeys(turn.grammar for turn in episode.turns if turn.grammar))


def _encode_turns(episode: Episode, advantages: Sequence[float] | None) -> list[TurnEntry]:
    grammars = _grammars(episode)
    entries = []
    for index, (turn, reply) in enumerate(zip(episode.turns, episode.replies, strict=True)):
        entry = TurnEntry(
            start=len(turn.prompt_ids),
            logprobs=turn.logprobs,
            finish=turn.finish,
            policy_version=turn.policy_version,
            reply=dataclasses.asdict(reply),
            rewards=episode.turn_rewards[index],
            advantage=advantages[index] if advantages else None,
        )
        if turn.grammar:
            entry["grammar"] = grammars.index(turn.grammar)
        if turn.top_logprobs:
            entry["top_logprobs"] = turn.top_logprobs
        if turn.repeat:
            entry["repeat"] = turn.repeat
        entries.append(entry)
    return entries


@dataclass(frozen=True)
class StoredEpisode:
    """An episode as it is read from a file.

    `line` is its `EpisodeLine`, with `task`, `tools`, `messages` and `ids` whole again, and without `mask`. Building
    the `episode` takes far longer than reading the line, so it is done only when asked for.
    """

    line: Json

    @property
    def id(self) -> str:
        """Such as "train-3-0-1"."""
        return self.line["id"]

    @property
    def group_id(self) -> str:
        """Such as "train-3-0"."""
        return self.id.rpartition("-")[0]

    @property
    def advantages(self) -> list[float] | None:
        """One for each turn, or None in evaluation."""
        episode_advantage = self.line["advantage"]
        if episode_advantage is None:
            return None
        return [turn.get("advantage", episode_advantage) for turn in self.line["turns"]]

    @property
    def branches(self) -> list[Json]:
        """The lines of the earlier branches, and then its own."""
        return [*self.line.get("branches", ()), self.line]

    @property
    def branch_stops(self) -> list[str]:
        """Why each branch ended. The last has its episode's reason, which may hide that its own reply was cut off."""
        stops = []
        for branch in self.branches:
            is_cut_off = branch["stop"] == StopReason.DONE and branch["turns"][-1]["finish"] == "length"
            stops.append(StopReason.LENGTH.value if is_cut_off else branch["stop"])
        return stops

    @property
    def tools_called(self) -> list[str]:
        """The tool's name for each call, in order."""
        names = []
        for branch in self.branches:
            for turn in branch["turns"]:
                names += [call["name"] for call in turn["reply"]["calls"]]
        return names

    @functools.cached_property
    def episode(self) -> Episode:
        """The episode, equal to the one that was stored."""
        line = self.line
        ids = tuple(line["ids"])
        return Episode(
            task=task_from_row(line["task"], "", line.get("env", ""), check_tools=False),
            messages=tuple(line["messages"]),
            turns=tuple(_decode_turn(turn, ids, line.get("grammars", ())) for turn in line["turns"]),
            stop=StopReason(line["stop"]),
            rewards=line["rewards"],
            reward=line["reward"],
            replies=tuple(_decode_reply(turn["reply"]) for turn in line["turns"]),
            tools=tuple(line["tools"]),
            state=line.get("state", {}),
            turn_rewards=tuple(turn.get("rewards", {}) for turn in line["turns"]),
            success=line.get("success"),
            reasons=line.get("reasons", {}),
            earlier_branches=tuple(StoredEpisode(branch).episode for branch in line.get("branches", ())),
            final_answer=line.get("answer"),
            hint=line.get("hint"),
            searched=line.get("searched", False),
            graded=line.get("graded", True),
        )


def _decode_turn(entry: Json, ids: tuple[int, ...], grammars: Sequence[str]) -> Turn:
    start = entry["start"]
    end = start + len(entry["logprobs"])
    return Turn(
        prompt_ids=ids[:start],
        output_ids=ids[start:end],
        logprobs=tuple(entry["logprobs"]),
        finish=entry["finish"],
        policy_version=entry["policy_version"],
        grammar=grammars[entry["grammar"]] if "grammar" in entry else None,
        top_logprobs=tuple(tuple(map(tuple, top)) for top in entry.get("top_logprobs", ())),
        repeat=entry.get("repeat", 0),
    )


def _decode_reply(fields: Json) -> Reply:
    calls = tuple(Call(**call) for call in fields["calls"])
    return Reply(**{**fields, "calls": calls})


def read_episodes(path: Path) -> Iterator[Episode]:
    """The episodes of a file, in order."""
    for stored in read_stored(path):
        yield stored.episode


def read_stored(path: Path) -> Iterator[StoredEpisode]:
    """The episodes of a file with their ids and advantages, in order. Only one group is held in memory."""
    group: list[Json] = []  # the latest group's lines so far, among which is the next line's base
    with path.open("rb") as file:
        for number, text in enumerate(file, 1):
            try:
                line = json.loads(text)
                if line["version"] > VERSION:
                    raise InputError(f"{path} was written by a later release of agentrl. Upgrade to read it.")
                _restore_from_base(line, group)
                if group and group[-1]["group"] != line["group"]:
                    group = []
                group.append(line)
            except InputError:  # it is a ValueError too
                raise
            except (ValueError, LookupError, TypeError) as error:
                raise InputError(f"{path}:{number}: this episode is damaged ({type(error).__name__})") from None
            yield StoredEpisode(line)


def in_groups(episodes: Iterable[StoredEpisode]) -> Iterator[list[StoredEpisode]]:
    """The groups of a file's episodes, in order."""
    for _, members in itertools.groupby(episodes, lambda stored: stored.group_id):
        yield list(members)


def _restore_from_base(line: Json, earlier_lines: Sequence[Json]) -> None:
    """Puts back into `line` all that it left out."""
    base: Json = {"ids": [], "messages": []}
    if earlier_lines:
        base = earlier_lines[-line.get("base", 1)]

    del line["mask"]  # it follows from the turns
    line["ids"] = base["ids"][: line["shared"]] + line["ids"]
    line["messages"] = base["messages"][: line.get("shared_messages", 0)] + line["messages"]
    if line["task"] is None:
        line["task"] = base["task"]
    if line["tools"] is None:
        line["tools"] = base["tools"]
    if line.get("grammars", ()) is None:
        line["grammars"] = base["grammars"]

    task = line["task"]
    if isinstance(task["messages"], int):
        task["messages"] = line["messages"][: task["messages"]]
    if task.get("tools") == _OFFERED_TOOLS:
        task["tools"] = line["tools"]

    for branch in line.get("branches", ()):
        _restore_from_base(branch, [line])
