"""A conversation with a simulated user, who follows the task's `persona`. --user.model plays that user."""

import dataclasses
import json
import re
from collections.abc import Sequence

from agentrl import (
    Environment,
    Episode,
    Observation,
    Reply,
    SimulatedUser,
    Step,
    StopReason,
    Task,
    Tool,
    is_correct,
    offered_tools,
    run_calls,
)

NUMBER = re.compile(r"\d+(?:[.,:]\d+)*")
NAME = re.compile(r"(?<=[\w,:] )(?!I\b)[A-Z]\w*")  # a capital within a sentence
SENTENCE_END = re.compile(r"[.!?。]+(?:\s+|$)|\n")
COURTESY = re.compile(r"hello|hi|hey|ok(ay)?|sure|thanks|thank you|sorry|(good)?bye|done|great|welcome|certainly")


def persona_of(task: Task) -> str:
    persona = task.extra.get("persona")
    if not persona:
        raise ValueError('it has no "persona", which tells the simulated user who they are and what they want')
    return persona if isinstance(persona, str) else json.dumps(persona, ensure_ascii=False)


def sentences(text: str) -> list[str]:
    return [sentence.strip() for sentence in SENTENCE_END.split(text.casefold()) if sentence.strip()]


def has_guessed(episode: Episode, right_replies: Sequence[str]) -> bool:
    """Whether a reply other than the right ones offers a rival to an answer.

    A rival is a number or a name, as the answer is one, that neither the user nor a tool has said before. Or it is
    whatever stands in the answer's place in a sentence that is otherwise the same as the one that states it.
    """
    answers = episode.task.answers
    known = " ".join(answers)
    kinds = [NUMBER] if NUMBER.search(known) else [NAME] if known[:1].isupper() else []
    frames = []
    for answer in answers:
        extra_words = answer.count(" ")
        rival = r"\S*\d\S*" if NUMBER.search(answer) else rf"\S+(?: \S+){{0,{extra_words}}}"
        for sentence in sentences("\n".join(right_replies)):
            before, found, after = sentence.partition(answer.casefold())
            if found:
                frames.append(f"{re.escape(before)}({rival}){re.escape(after)}")

    for place, message in enumerate(episode.messages):
        text = message["content"]
        if message["role"] != "assistant" or place < len(episode.task.messages):
            known += f" {text}"
        elif text not in right_replies:
            words = {*NUMBER.findall(known), *re.findall(r"\w+", known.casefold())}
            offered = [word for kind in kinds for word in kind.findall(text) if word.casefold() not in words]
            matches = [re.fullmatch(frame, sentence) for frame in frames for sentence in sentences(text)]
            offered += [match[1] for match in matches if match and not COURTESY.fullmatch(match[1])]
            if {word.casefold() for word in offered} - {answer.casefold() for answer in answers}:
                return True
    return False


class DialogueEnvironment(Environment):
    """A reply with calls goes to the tools, and any other to the user, who answers it or ends the conversation."""

    rewards = ("format", "unfinished", "success")

    def __init__(self, tools: Sequence[Tool] = (), *, user: SimulatedUser) -> None:
        super().__init__(tools)
        self.user = user

    async def reset(self, task: Task) -> Observation:
        self.task = task
        if "continuation" not in task.extra:  # a recorded conversation is learned from without a user
            persona_of(task)
        self.tools = offered_tools(task, self.tools)
        self.messages = list(task.messages)

        if self.messages[-1]["role"] == "system":
            opening = await self.user.speak(persona_of(self.task), self.messages)
            self.messages.append({"role": "user", "content": opening})
        return Observation(tuple(self.messages), self.tools)

    async def step(self, reply: Reply) -> Step:
        self.messages.append(reply.message())
        if reply.calls:
            return Step(await run_calls(reply.calls, self.tools))

        words = await self.user.speak(persona_of(self.task), self.messages)
        if words is None:
            return Step(done=True)
        self.messages.append({"role": "user", "content": words})
        return Step([self.messages[-1]])

    def succeeded(self, episode: Episode) -> bool | None:
        """The task's `calls` were made, a reply states its `answers`, and no other reply offers another in their place.

        Any reply may be the one, since the last is often just a goodbye.
        """
        ended = dataclasses.replace(episode, stop=StopReason.DONE)
        texts = [reply.content for reply in episode.replies]
        verdicts = [is_correct(dataclasses.replace(ended, final_answer=text)) for text in texts]
        if None in verdicts:
            return None
        if not episode.task.answers:
            return any(verdicts) and any(reply.content.strip() or reply.calls for reply in episode.replies)
        right = [text for text, verdict in zip(texts, verdicts, strict=True) if verdict]
        return bool(right) and not has_guessed(episode, right)
