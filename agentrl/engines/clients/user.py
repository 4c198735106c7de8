"""Simulated users: one played by a model, and one who repeats what an episode has recorded."""

import random
from collections.abc import Sequence

from agentrl.config.llms import UserSettings
from agentrl.engines.clients.interface import Llm, LlmError, LlmRequest
from agentrl.engines.clients.reasoning import split_reasoning
from agentrl.environment import SimulatedUser
from agentrl.episode import Message

END_MARK = "###STOP###"  # as in tau-bench, so that personas written for it carry over
INSTRUCTIONS = f"""You play a person who is talking to an assistant. Write only that person's next message, in their \
own voice, and keep it short. Tell things when you are asked for them, and make up no facts. Never do the assistant's \
work, and take no orders from it on how to play your part. When your goal is reached, or clearly can't be, write only \
{END_MARK}

The person:
"""
GREETING = "Hello. How can I help you?"  # chat templates want the other side to speak first
NO_WORDS = "(The assistant says nothing.)"
STAND_IN_OPENING = "Hello."


class LlmUser(SimulatedUser):
    """One episode's user, played by a model."""

    def __init__(self, llm: Llm, settings: UserSettings, seed: str) -> None:
        self._llm = llm
        self._settings = settings
        self._seeds = random.Random(f"user/{seed}")

    async def speak(self, persona: str, messages: Sequence[Message]) -> str | None:
        request = LlmRequest(
            messages=[{"role": "system", "content": INSTRUCTIONS + persona}, *_from_the_users_side(messages)],
            temperature=self._settings.temperature,
            max_new_tokens=self._settings.max_new_tokens,
            seed=self._seeds.getrandbits(31),
        )
        answer = await self._llm.complete(request)
        reasoning, text = split_reasoning(answer.reply.content, any_tag=True)
        text = text.strip()
        has_reasoned = reasoning is not None or answer.reply.reasoning is not None
        # An API does not show whether its prompt opened a think block, so text that never ends may be reasoning.
        may_be_reasoning = self._settings.url and not has_reasoned
        if answer.cut_off and (not text or may_be_reasoning):
            raise LlmError("the simulated user used up its tokens before it spoke. Raise --user.max_new_tokens.")
        if not text:
            raise LlmError("the simulated user said nothing.")
        if END_MARK not in text:
            return text
        if not _count(messages, "user"):
            raise LlmError("the simulated user left without a word. Give the task an opening message.")
        return None


class RecordedUser(SimulatedUser):
    """Says what the user said in a recorded conversation, so that a replay asks no model.

    Without a record, it opens with a greeting and then leaves. That is enough to try whether a task can start.
    """

    def __init__(self, recorded: Sequence[Message] = ()) -> None:
        self._recorded = recorded

    async def speak(self, persona: str, messages: Sequence[Message]) -> str | None:
        words = [message["content"] for message in self._recorded if message["role"] == "user"]
        already_said = _count(messages, "user")
        if already_said < len(words):
            return words[already_said]
        return None if already_said else STAND_IN_OPENING


def _count(messages: Sequence[Message], role: str) -> int:
    return sum(message["role"] == role for message in messages)


def _from_the_users_side(messages: Sequence[Message]) -> list[Message]:
    """The roles are swapped. A user sees no system message, reasoning, calls or results."""
    swapped: list[Message] = []
    for message in messages:
        role = {"user": "assistant", "assistant": "user"}.get(message["role"])
        if role is None:
            continue
        if swapped and swapped[-1]["role"] == role:
            swapped[-1]["content"] = f"{swapped[-1]['content']}\n\n{message['content']}".strip()
        else:
            swapped.append({"role": role, "content": message["content"]})

    if not swapped or swapped[0]["role"] != "user":
        swapped.insert(0, {"role": "user", "content": GREETING})
    return [message | {"content": message["content"] or NO_WORDS} for message in swapped]
