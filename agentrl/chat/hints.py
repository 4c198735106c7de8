"""Help that only the sampler sees. The environment, the rewards and the trainer get the episode without it."""

from collections.abc import Sequence

from agentrl.chat.template import Chat
from agentrl.episode import Json, Message

Ids = tuple[int, ...]


def with_hint(messages: Sequence[Message], hint: str) -> list[Message]:
    """The hint ends the user's last message, or becomes one if there is none."""
    for index in reversed(range(len(messages))):
        if messages[index]["role"] == "user":
            hinted = {**messages[index], "content": f"{messages[index]['content']}\n\n{hint}"}
            return [*messages[:index], hinted, *messages[index + 1 :]]
    return [*messages, {"role": "user", "content": hint}]


class Hint:
    """Puts one episode's hint, if it has one, into each of its prompts."""

    def __init__(self, text: str | None, chat: Chat, thinking: bool, max_tokens: int) -> None:
        self._text = text
        self._chat = chat
        self._thinking = thinking
        self._max_tokens = max_tokens
        self._openings: dict[Ids, Ids] = {}  # the first prompt of each branch, without the hint and with it

    def put_into(self, ids: Ids, messages: Sequence[Message], tools: Sequence[Json]) -> Ids:
        """The prompt to sample from in place of `ids`. What was sampled since the first prompt keeps its ids.

        A context that has no room for the hint goes without it.
        """
        if not self._text:
            return ids
        opening = next((known for known in self._openings if ids[: len(known)] == known), None)
        if opening is None:
            opening = self._chat.prompt_ids(messages, tools, self._thinking)
            if ids[: len(opening)] != opening:
                return ids
            self._openings[opening] = self._chat.prompt_ids(with_hint(messages, self._text), tools, self._thinking)
        hinted = self._openings[opening] + ids[len(opening) :]
        return hinted if len(hinted) < self._max_tokens else ids
