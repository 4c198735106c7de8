"""What a rollout starts from and what it leaves behind."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal

Json = dict[str, Any]
Message = dict[str, Any]  # OpenAI's chat format, with call arguments as objects
TopLogprobs = tuple[tuple[int, float], ...]  # the likeliest ids at one place, each with its log-prob

SUCCESS_TERM = "success"
NO_RESULT = "no_result"  # the term of an episode that a limit ended before its agent or environment gave any reward


@dataclass(frozen=True)
class Call:
    """A tool call. One that could not be read has an `error` and is never run."""

    name: str
    arguments: Json
    error: str | None = None


@dataclass(frozen=True)
class Task:
    """One row of a task file."""

    id: str
    messages: tuple[Message, ...]
    tools: tuple[Json | str, ...] | None = None  # schemas or names. None: the environment offers its own
    calls: tuple[Call, ...] | None = None  # (): no call is right. None: unknown
    answers: tuple[str, ...] = ()
    extra: Mapping[str, Any] = field(default_factory=dict)  # the row's other keys
    env: str = ""  # in a run that mixes environments, the name of the one that plays it


@dataclass(frozen=True)
class Reply:
    """One turn of the model, as text."""

    content: str = ""  # what is left without reasoning and calls
    calls: tuple[Call, ...] = ()
    reasoning: str | None = None
    text: str = ""  # all that was sampled, but for the stop token
    unbalanced_tags: int = 0  # call tags without a partner

    def message(self) -> Message:
        """The reply as it stands in the conversation. Calls that could not be read are left out."""
        message: Message = {"role": "assistant", "content": self.content}
        if self.reasoning is not None:
            message["reasoning_content"] = self.reasoning
        calls = [call for call in self.calls if call.error is None]
        if calls:
            message["tool_calls"] = [
                {"type": "function", "function": {"name": call.name, "arguments": call.arguments}} for call in calls
            ]
        return message


@dataclass(frozen=True)
class Turn:
    """One turn of the model, as the engine saw and produced it."""

    prompt_ids: tuple[int, ...]
    output_ids: tuple[int, ...]  # the stop token included
    logprobs: tuple[float, ...]  # one per output id, at the sampling temperature
    finish: Literal["stop", "length"]
    policy_version: int
    # Only an agent's requests lead to these three.
    grammar: str | None = None  # that it had to follow. The log-probs are then among the tokens that this allowed.
    top_logprobs: tuple[TopLogprobs, ...] = ()  # one per output id, if they were asked for
    repeat: int = 0  # how often its episode had sampled from the same prompt before


class StopReason(StrEnum):
    """Why an episode ended."""

    DONE = "done"  # the environment ended the episode
    TURNS = "turns"  # the turns ran out
    LENGTH = "length"  # a reply was cut off
    CONTEXT = "context"  # an observation left no room for a reply


@dataclass(frozen=True)
class Episode:
    """A finished rollout. Each turn's prompt starts with the prompt and output of the turn before.

    An agent may also send a request that continues no earlier one, which begins a new *branch*. The episode's own
    messages, turns and tokens are then those of the branch that was answered last.
    """

    task: Task
    messages: tuple[Message, ...]
    turns: tuple[Turn, ...]
    stop: StopReason
    rewards: dict[str, float] = field(default_factory=dict)  # by term, weighted: the turns', and once it is scored all
    reward: float = 0.0  # their sum, once it is scored
    replies: tuple[Reply, ...] = ()  # one per turn
    tools: tuple[Json, ...] = ()  # the schemas that were offered
    state: Json = field(default_factory=dict)  # the tools' state at the end
    turn_rewards: tuple[Mapping[str, float], ...] = ()  # the part of `rewards` that each turn earned
    success: bool | None = None  # what the environment's `succeeded` said; None if it can't tell
    reasons: Mapping[str, str] = field(default_factory=dict)  # by term, why a judge gave its score
    earlier_branches: tuple["Episode", ...] = ()  # each with its own turns, and without rewards
    final_answer: str | None = None  # what an agent handed in, in place of the model's last message
    hint: str | None = None  # help that the sampler saw. It is in neither the messages nor the ids, only the log-probs.
    searched: bool = False  # whether a search sampled it, at other temperatures than the run's
    graded: bool = True  # False if no term but the penalties applied to it, so that `reward` does not say how it did
    respelled: bool = False  # in the trainer's copy alone: its calls are as the template writes them, not as sampled

    @property
    def lacks_result(self) -> bool:
        """Whether a limit ended it before it got any reward. It then ranks below every episode that has one."""
        return NO_RESULT in self.rewards

    @property
    def is_aided(self) -> bool:
        """Whether it had a hint, a search or a respelling. Its log-probs are then not the policy's."""
        return bool(self.hint) or self.searched or self.respelled

    @property
    def branches(self) -> tuple["Episode", ...]:
        """The earlier branches, and then the episode itself. Each sampled token is in just one of them."""
        return (*self.earlier_branches, self)

    @property
    def all_turns(self) -> list[Turn]:
        """The turns of all branches."""
        return [turn for branch in self.branches for turn in branch.turns]

    @property
    def ids(self) -> tuple[int, ...]:
        """All tokens: the prompt, the replies, and the observations between them."""
        return self.turns[-1].prompt_ids + self.turns[-1].output_ids

    @property
    def positions(self) -> list[int]:
        """Where the sampled ids stand in `ids`."""
        positions: list[int] = []
        for turn in self.turns:
            start = len(turn.prompt_ids)
            positions += range(start, start + len(turn.output_ids))
        return positions

    @property
    def mask(self) -> list[int]:
        """1 on sampled ids, 0 on prompts and observations. It follows from lengths, never from token values."""
        mask = [0] * len(self.ids)
        for position in self.positions:
            mask[position] = 1
        return mask

    @property
    def logprobs(self) -> list[float]:
        """The sampler's log-prob for each of `positions`."""
        return [logprob for turn in self.turns for logprob in turn.logprobs]

    @property
    def calls(self) -> list[Call]:
        """The tool calls of all turns, in all branches."""
        return [call for branch in self.branches for reply in branch.replies for call in reply.calls]

    @property
    def answer(self) -> str:
        """The model's final message. An unfinished episode has none."""
        if self.stop is not StopReason.DONE:
            return ""
        if self.final_answer is not None:
            return self.final_answer
        return self.replies[-1].content


Groups = Sequence[Sequence[Episode]]  # for each task of a batch, its episodes


def with_known_reward(episodes: Sequence[Episode]) -> list[Episode]:
    """Those that count in a mean reward. Where no term graded any, a known success or failure stands for a reward."""
    if any(episode.graded for episode in episodes):
        return [episode for episode in episodes if episode.graded or episode.lacks_result]
    return [episode for episode in episodes if SUCCESS_TERM in episode.rewards or episode.lacks_result]


def comparable(group: Sequence[Episode]) -> Sequence[Episode]:
    """Those that get an advantage. An ungraded episode is never compared with a graded one, only with its like."""
    return with_known_reward(group) if any(episode.graded for episode in group) else group


def reply_places(episode: Episode) -> list[int]:
    """Where each turn's reply stands in `messages`. The prompt may hold earlier ones."""
    places = [index for index, message in enumerate(episode.messages) if message["role"] == "assistant"]
    return places[-len(episode.turns) :]
