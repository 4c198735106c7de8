"""A conversation with a simulated user, who follows the task's `persona`. --user.model plays that user."""

import dataclasses
import itertools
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

WORD = re.compile(r"\w+(?:[-.,:]\w+)*")
SENTENCE_GAP = re.compile(r"(?<=[.!?])\s+|(?<=[。？！])|\n")
LIST_MARK = re.compile(r"^\s*\d{1,2}[.)] (?=\w)", re.MULTILINE)
OPEN_QUESTION = re.compile(r"\W*(?:what|which|who|when|where|why|how)\b(?! about)", re.IGNORECASE)
OPPOSITES = {"yes": "no", "no": "yes", "true": "false", "false": "true"}
OFFER_OF_HELP = re.compile(r"\b(?:help|let me|i(?: can| will|'ll)|of course|sure|certainly|please)\b", re.IGNORECASE)

# A sentence puts a candidate forward with one of the first words. The others add nothing to it.
PROPOSING = set(WORD.findall("is s was be maybe perhaps probably guess try think mean meant about then or answer"))
EMPTY = PROPOSING | set(WORD.findall("it the a an my your i could might must would so sorry actually no how what to"))
COURTESY = re.compile(
    r"hello|hi|hey|ok(ay)?|sure|thanks?|you|(good)?bye|done|great|welcome|certainly|understood|ready|again"
    r"|that|this|all|right|correct|please|name|why|which"
)


def persona_of(task: Task) -> str:
    persona = task.extra.get("persona")
    if not persona:
        raise ValueError('it has no "persona", which tells the simulated user who they are and what they want')
    return persona if isinstance(persona, str) else json.dumps(persona, ensure_ascii=False)


def sentences(text: str) -> list[str]:
    return [sentence.strip() for sentence in SENTENCE_GAP.split(LIST_MARK.sub("", text)) if WORD.search(sentence)]


def words(text: str) -> list[str]:
    return WORD.findall(text.casefold())


def is_like(word: str, answer: str) -> bool:
    """A number is like a number, a name like a name, and any word like a plain word."""
    if re.search(r"\d", answer):
        return bool(re.search(r"\d", word)) and not re.search(r"\d-[a-z]{2}", word)  # but not "6-digit"
    is_name = word[0].isupper() and (answer.isupper() or not word.isupper())  # but not "ID"
    return word[0].isalpha() and not COURTESY.fullmatch(word.casefold()) and (is_name or not answer[:1].isupper())


def offers_rival(sentence: str, answer: str, stating: str, answers: set[str], known: set[str]) -> bool:
    """Whether the sentence puts the answer's like in the place that the answer has in the sentence `stating`.

    `answers` are the words of all the task's answers, and `known` those that the user or a tool has said.
    """
    opposite = OPPOSITES.get(answer.casefold().strip("."))
    if opposite:
        says_it = re.search(rf"(?:\A\W*|\bis ){opposite}(?![ -]?\w)", sentence, re.IGNORECASE)
        return bool(says_it) and not OFFER_OF_HELP.search(sentence) and not sentence.endswith("?")
    if OPEN_QUESTION.match(sentence):
        return False

    # It has nothing else to say: "Is it red?", "Berlin, then.", or the answer's own sentence with another word.
    frame = set(words(stating)) - answers
    said = words(sentence)
    rest = [word for word in WORD.findall(sentence) if word.casefold() not in EMPTY | frame | answers]
    is_name_or_number = not answer.islower() or bool(re.search(r"\d", answer))
    fits = is_name_or_number or len(rest) <= len(answer.split()) + said.count("or")
    if rest and fits and all(is_like(word, answer) for word in rest):
        around = set(said) - set(words(" ".join(rest)))
        if around & PROPOSING or around == frame or (not around and (sentence.endswith("?") or rest[0].isdigit())):
            return True

    # Or it speaks of the same thing, with a new name or number after the same word: "I see that locker 30 is yours."
    topic = frame - EMPTY
    if not is_name_or_number or (topic and not topic.intersection(said)):
        return False
    leads = topic | set(words(stating.casefold().partition(answer.casefold())[0])[-1:])
    for before, (lead, word) in zip(["", *said], itertools.pairwise(WORD.findall(sentence)), strict=False):
        is_new = is_like(word, answer) and word.casefold() not in known | answers | frame
        if is_new and lead.casefold() in leads and (topic or before in ("it", "answer")):
            return True
    return False


def has_guessed(episode: Episode, right_replies: Sequence[str]) -> bool:
    """Whether a reply other than the right ones offers a rival to an answer."""
    answers = episode.task.answers
    answer_words = set(words(" ".join(answers)))
    statements = []
    for answer in answers:
        found = [text for text in sentences("\n".join(right_replies)) if set(words(answer)) <= set(words(text))]
        statements += [(answer, text) for text in found or [answer]]

    known: set[str] = set()
    for place, message in enumerate(episode.messages):
        text = message["content"]
        if message["role"] != "assistant" or place < len(episode.task.messages):
            known.update(words(text))
        elif text not in right_replies:
            for sentence, (answer, stating) in itertools.product(sentences(text), statements):
                if offers_rival(sentence, answer, stating, answer_words, known):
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

        response = await self.user.speak(persona_of(self.task), self.messages)
        if response is None:
            return Step(done=True)
        self.messages.append({"role": "user", "content": response})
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
