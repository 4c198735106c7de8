"""Teaches the call format that inference servers parse.

agentrl reads some calls that servers don't, such as one whose arguments are a JSON string. Refusing them would cost a
small model many of its first successes, and reinforcing them would teach a format that fails once it is deployed. So
such a call is run and rewarded, and then trained as the chat template writes it.
"""

from dataclasses import replace
from typing import NamedTuple

from agentrl.algorithms.advantages import Advantages
from agentrl.chat.template import Chat
from agentrl.episode import Episode, Groups, Json, Turn, reply_places


class Respelled(NamedTuple):
    """A step's groups as the trainer gets them."""

    groups: Groups
    metrics: Json


def respell_groups(groups: Groups, advantages: Advantages, chat: Chat, max_tokens: int) -> Respelled:
    """Only what is reinforced is respelled. A failure keeps its tokens, or the right format would be pushed down."""
    taught_groups = []
    reinforced = changed = 0
    for group, group_advantages in zip(groups, advantages, strict=True):
        taught = []
        for episode, by_turn in zip(group, group_advantages, strict=True):
            if max(by_turn) > 0:
                respelled = respell(episode, chat)
                if all(len(branch.ids) <= max_tokens for branch in respelled.branches):
                    episode = respelled
                reinforced += 1
                changed += any(branch.respelled for branch in episode.branches)
            taught.append(episode)
        taught_groups.append(taught)
    return Respelled(taught_groups, {"respelled": changed / max(reinforced, 1)})


def respell(episode: Episode, chat: Chat) -> Episode:
    """The episode with the template's tokens for each reply that has an irregular call. All other tokens stay."""
    episode = replace(episode, earlier_branches=tuple(respell(branch, chat) for branch in episode.earlier_branches))
    outputs = [_regular_ids(episode, index, chat) for index in range(len(episode.turns))]
    if outputs == [turn.output_ids for turn in episode.turns]:
        return episode

    turns: list[Turn] = []
    ids: tuple[int, ...] = ()
    sampled_length = 0
    for turn, output_ids in zip(episode.turns, outputs, strict=True):
        ids += turn.prompt_ids[sampled_length:]
        # The trainer finds the log-probs itself, as it does after a hint.
        turns.append(replace(turn, prompt_ids=ids, output_ids=output_ids, logprobs=(0.0,) * len(output_ids)))
        ids += output_ids
        sampled_length = len(turn.prompt_ids) + len(turn.output_ids)
    return replace(episode, turns=tuple(turns), respelled=True)


def _regular_ids(episode: Episode, index: int, chat: Chat) -> tuple[int, ...]:
    turn, reply = episode.turns[index], episode.replies[index]
    is_whole = turn.finish == "stop" and not any(call.error for call in reply.calls)
    if turn.grammar or not reply.calls or not is_whole or not chat.has_irregular_call(turn, episode.tools):
        return turn.output_ids
    if len(reply.calls) > 1 and not chat.dialect.parallel:
        return turn.output_ids

    history = episode.messages[: reply_places(episode)[index]]
    ids = chat.reply_ids(reply, history, episode.tools, thinking=reply.reasoning is not None)
    read_back = chat.read(replace(turn, output_ids=ids), episode.tools)
    says_the_same = (read_back.calls, read_back.content) == (reply.calls, reply.content)
    return ids if says_the_same else turn.output_ids
