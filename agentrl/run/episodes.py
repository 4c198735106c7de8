"""Episodes as JSONL. A line leaves out the ids and tool schemas that it shares with the line before."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from agentrl.data.native import task_from_row, task_to_row
from agentrl.episode import Call, Episode, Json, Reply, StopReason, Turn
from agentrl.learn.advantages import Advantages
from agentrl.learn.tree import common_prefix

VERSION = 1


def encode(groups: Sequence[Sequence[Episode]], advantages: Advantages | None, name: str) -> Iterator[Json]:
    previous: Episode | None = None
    for slot, group in enumerate(groups):
        for member, episode in enumerate(group):
            shared = common_prefix(previous.ids, episode.ids) if previous else 0
            yield {
                "version": VERSION,
                "id": f"{name}-{slot}-{member}",
                "group": slot,
                "env": episode.task.env,
                "task": task_to_row(episode.task),
                "tools": None if previous and previous.tools == episode.tools else episode.tools,
                "messages": episode.messages,
                "shared": shared,
                "ids": episode.ids[shared:],
                "mask": episode.mask[shared:],
                "turns": [
                    {
                        "start": len(turn.prompt_ids),
                        "logprobs": turn.logprobs,
                        "finish": turn.finish,
                        "policy_version": turn.policy_version,
                        "reply": dataclasses.asdict(reply),
                        "rewards": episode.turn_rewards[index],
                        "advantage": advantages[slot][member][index] if advantages else None,
                    }
                    for index, (turn, reply) in enumerate(zip(episode.turns, episode.replies, strict=True))
                ],
                "stop": episode.stop.value,
                "rewards": episode.rewards,
                "reward": episode.reward,
                "state": episode.state,
                "advantage": advantages[slot][member][0] if advantages else None,
            }
            previous = episode


def read_episodes(path: Path) -> Iterator[Episode]:
    ids: tuple[int, ...] = ()
    tools: tuple[Json, ...] = ()
    with path.open(encoding="utf-8") as file:
        for line in map(json.loads, file):
            ids = (*ids[: line["shared"]], *line["ids"])
            tools = tools if line["tools"] is None else tuple(line["tools"])
            turns, replies = [], []
            for turn in line["turns"]:
                start, logprobs, reply = turn["start"], tuple(turn["logprobs"]), turn["reply"]
                output = ids[start : start + len(logprobs)]
                turns.append(Turn(ids[:start], output, logprobs, turn["finish"], turn["policy_version"]))
                replies.append(Reply(**{**reply, "calls": tuple(Call(**call) for call in reply["calls"])}))
            yield Episode(
                task=task_from_row(line["task"], "", line.get("env", "")),
                messages=tuple(line["messages"]),
                turns=tuple(turns),
                stop=StopReason(line["stop"]),
                rewards=line["rewards"],
                reward=line["reward"],
                replies=tuple(replies),
                tools=tools,
                state=line.get("state", {}),
                turn_rewards=tuple(turn.get("rewards", {}) for turn in line["turns"]),
            )
