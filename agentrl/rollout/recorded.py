"""A recorded conversation as an environment, so that it goes through the same loop as a live one."""

import dataclasses
from collections.abc import Sequence

from agentrl.chat.dialect import one_call_a_turn
from agentrl.data.conversations import is_trained, reply_of
from agentrl.environment import Environment, Observation, Step, Tool
from agentrl.episode import Episode, Message, Reply, Task
from agentrl.errors import RunError


class RecordedEnv(Environment):
    """Demonstrates the recorded replies, and answers each with the messages that followed it.

    `context` stands before `messages` and is never a reply, whoever said it. Neither is what the assistant says before
    the user has spoken. Without `parallel_calls`, each call gets a turn of its own.
    """

    def __init__(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        parallel_calls: bool = True,
        context: Sequence[Message] = (),
    ) -> None:
        super().__init__(tools)
        self._replies: list[Reply] = []
        self._is_trained: list[bool] = []  # for each reply
        self._observations: list[list[Message]] = [list(context)]  # what stands before each reply, and after the last
        if not parallel_calls:
            messages = list(one_call_a_turn(messages))

        user_has_spoken = bool(context)
        for index, message in enumerate(messages):
            if message["role"] == "user":
                user_has_spoken = True
            if message["role"] != "assistant" or not user_has_spoken or _is_aside(messages, index):
                self._observations[-1].append(message)
            elif self._observations[-1]:  # else it is a further call, for which no result was recorded
                self._replies.append(reply_of(message))
                self._is_trained.append(is_trained(message))
                self._observations.append([])

    async def reset(self, task: Task) -> Observation:
        return Observation(self._observations.pop(0), self.tools)

    async def step(self, reply: Reply) -> Step:
        messages = self._observations.pop(0)
        return Step(messages, done=not self._observations)

    def demonstrate(self, task: Task) -> list[Reply]:
        return self._replies

    def mask_untrained(self, episode: Episode) -> Episode:
        """The played episode without the turns of weight 0. Their tokens stay in the prompts of the later turns."""
        kept = [index for index in range(len(episode.turns)) if self._is_trained[index]]
        if not kept:
            raise RunError("no reply with a weight of 1 starts within rollout.max_tokens")
        return dataclasses.replace(
            episode,
            turns=tuple(episode.turns[index] for index in kept),
            replies=tuple(episode.replies[index] for index in kept),
            turn_rewards=tuple(episode.turn_rewards[index] for index in kept),
        )


def before_last_reply(task: Task, parallel_calls: bool) -> list[Message]:
    """The recorded messages that follow the task's own, as far as they are a prompt."""
    messages = task.extra["continuation"]
    messages = list(messages if parallel_calls else one_call_a_turn(messages))
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    return messages[: max(replies, default=0)]


def _is_aside(messages: Sequence[Message], index: int) -> bool:
    """Whether it is an untrained reply next to a trained one. With no message between, it can't be a turn."""
    neighbours = [*messages[max(index - 1, 0) : index], *messages[index + 1 : index + 2]]
    return not is_trained(messages[index]) and any(map(is_trained, neighbours))
