"""From the tree of a log's requests to the conversations that are worth teaching."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from agentrl.data.logs.history import Frame, Node, Request
from agentrl.episode import Message

_OPENING_CHARS = 20  # a shorter first message, such as "Hello", does not say what a conversation is about
_TELLING_CHARS = 100  # many conversations have "Thanks" and then "You are welcome"


class LeftOut(StrEnum):
    """Why a request or a conversation is not taught. A count follows each value."""

    FAILED_REQUEST = "requests that failed or were cut off"
    RETRY = "replies that another try replaced"
    FAILED_RUN = "conversations of a run that failed"
    DUPLICATE = "conversations that repeat another"


class RunScore(NamedTuple):
    passed: bool | None  # None if nothing tells
    score: float | None


@dataclass(frozen=True)
class LoggedConversation:
    """A reply that is only context has a weight of 0."""

    where: str
    frame: Frame
    messages: list[Message]  # after the system prompt
    score: float | None
    opening: str  # the same for all parts of a run, and for other runs of its task


def opening_of(messages: Sequence[Message]) -> str:
    words = ""
    for message in messages:
        if message["role"] == "user" and len(words) < _OPENING_CHARS:
            words += " ".join(message["content"].casefold().split()) + "\n"
    return words


class Joiner:
    """A conversation ends at a reply that no request continues under the same system prompt and tools.

    So a run that changes those, as in a handoff, or that drops old messages, has several conversations. Each reply is
    taught in the one that shows what the model saw, and all share the run's fate.
    """

    def __init__(self, requests: Sequence[Request], judge: Callable[[Request], RunScore]) -> None:
        self.left_out: Counter[LeftOut] = Counter()
        self._requests = [request for request in requests if request.prompt]
        self._verdicts = {request: judge(request) for request in self._requests}
        self._authors: dict[Node, list[Request]] = defaultdict(list)  # of each reply that the log shows being made
        self._by_likeness: dict[Hashable, set[Node]] = defaultdict(set)
        for request in self._requests:
            if request.reply:
                self._authors[request.reply].append(request)
                self._by_likeness[_likeness(request.reply)].add(request.reply)
        self._answered = [request for request in self._requests if request.reply and not request.cut_off]
        self._earlier: dict[Node, Node | None] = {}
        self._lineages: dict[Node, tuple[Node, bool]] = {}

        readable = sum(request.fault is None for request in requests)
        self.left_out[LeftOut.FAILED_REQUEST] = readable - len(self._answered)

    def conversations(self) -> Iterator[LoggedConversation]:
        ends = self._without_retries()
        doomed = self._leading_only_to_failure(ends)
        examples = self._shared_examples()
        for end in ends:
            assert end.reply
            verdict = self._verdicts[end]
            first_reply, follows_failure = self._lineage(end.reply)
            if verdict.passed is False or follows_failure or (end.reply in doomed and not verdict.passed):
                self.left_out[LeftOut.FAILED_RUN] += 1
                continue

            path = list(end.reply.upwards())[::-1]
            messages = [
                node.message | ({"weight": 0} if self._is_context(node, end, examples) else {}) for node in path
            ]
            start = path if first_reply in path else list(first_reply.upwards())[::-1]
            last_example = max((index for index, node in enumerate(start) if node in examples), default=-1)
            opening = opening_of([node.message for node in start[last_example + 1 :]])
            yield LoggedConversation(end.where, end.frame, messages, verdict.score, opening)

    # Where conversations end

    def _without_retries(self) -> list[Request]:
        """The requests whose replies end a conversation, but for those that the agent threw away."""
        continued: set[tuple[Node, Hashable]] = set()
        for request in self._answered:
            assert request.prompt
            for node in request.prompt.upwards():
                if (node, request.frame.timeless) in continued:
                    break
                continued.add((node, request.frame.timeless))
        moved_on = {(node.parent, frame) for node, frame in continued if node.is_reply}

        tries: dict[Hashable, list[Request]] = defaultdict(list)
        for request in self._answered:
            assert request.prompt and request.reply
            if (request.reply, request.frame.timeless) in continued:
                continue
            # Other users may open with the same words, and their conversations are no retries.
            is_opening = not any(node.is_reply for node in request.prompt.upwards())
            is_own_run = (
                is_opening and "tool_calls" not in request.reply.message and self._verdicts[request].passed is not None
            )
            if (request.prompt, request.frame.timeless) in moved_on and not is_own_run:
                self.left_out[LeftOut.RETRY] += 1
            else:
                trace = next((mark for mark in request.marks if mark.kind == "trace"), request.reply)
                tries[request.prompt, request.frame.timeless, trace if is_opening else None].append(request)

        self.left_out[LeftOut.RETRY] += sum(len(group) - 1 for group in tries.values())
        return [max(reversed(group), key=self._standing) for group in tries.values()]

    def _standing(self, request: Request) -> tuple[bool, bool, float]:
        """Of several tries, the one that was scored counts, or else the last."""
        passed = self._verdicts[request].passed
        return passed is not None, bool(passed), request.time

    # Which runs failed

    def _leading_only_to_failure(self, ends: Sequence[Request]) -> set[Node]:
        followed = {self._reply_before(request.prompt) for request in self._answered}
        last = [end for end in ends if end.reply not in followed]
        failed = [end for end in last if self._verdicts[end].passed is False]
        sound = [end for end in last if self._verdicts[end].passed is not False]

        followed.discard(None)
        answered_prompts = {request.prompt for request in self._answered}
        for request in self._requests:
            assert request.prompt
            died_at_work = request.prompt.message["role"] == "tool" and request.reply not in followed
            if request.prompt not in answered_prompts and (died_at_work or self._verdicts[request].passed is False):
                failed.append(request)
        return self._replies_before(failed) - self._replies_before(sound)

    def _replies_before(self, requests: Sequence[Request]) -> set[Node]:
        found: set[Node] = set()
        for request in requests:
            reply = self._reply_before(request.prompt)
            while reply and reply not in found:
                found.add(reply)
                reply = self._reply_before(reply.parent)
        return found

    def _lineage(self, reply: Node) -> tuple[Node, bool]:
        """The run's first logged reply, and whether any up to this one has a failing score."""
        chain: dict[Node, None] = {}
        node: Node | None = reply
        while node and node not in self._lineages and node not in chain:
            chain[node] = None
            node = self._reply_before(node.parent)

        first, has_failed = self._lineages[node] if node in self._lineages else (next(reversed(chain)), False)
        for node in reversed(chain):
            has_failed |= all(self._verdicts[author].passed is False for author in self._authors[node])
            self._lineages[node] = (first, has_failed)
        return self._lineages[reply]

    def _reply_before(self, prompt: Node | None) -> Node | None:
        """The last logged reply in the prompt, at the place in the tree where it was made."""
        passed = []
        found = None
        for node in prompt.upwards() if prompt else ():
            found = self._earlier[node] if node in self._earlier else self._original(node)
            if found or node in self._earlier:
                break
            passed.append(node)
        self._earlier.update(dict.fromkeys(passed, found))
        return found

    def _original(self, node: Node) -> Node | None:
        """An agent that drops or shortens old messages sends a reply after another history than it was made in."""
        if node in self._authors:
            return node
        alike = self._by_likeness.get(_likeness(node), ()) if node.is_reply else ()
        return next(iter(alike)) if len(alike) == 1 else None

    # Which replies are taught

    def _shared_examples(self) -> set[Node]:
        """The replies that no request made, and with which several conversations begin: the prompt's examples."""
        first_prompts = {request.prompt for request in self._answered if not self._reply_before(request.prompt)}
        uses = Counter(node for prompt in first_prompts if prompt for node in prompt.upwards() if node.is_reply)
        return {node for node, count in uses.items() if count > 1}

    def _is_context(self, node: Node, end: Request, examples: set[Node]) -> bool:
        """A reply that stands only in a history is taught, since some logs keep only a run's last request."""
        if node in self._authors:
            return not any(
                author.frame.timeless == end.frame.timeless and not author.cut_off for author in self._authors[node]
            )
        return node in examples or self._original(node) is not None


def _likeness(reply: Node) -> Hashable:
    """What tells a reply from all others: the id of a call in it or before it, or else enough text. Or its place."""
    before = reply.parent.message if reply.parent else {"content": ""}
    if any(call["id"] for call in reply.message.get("tool_calls", ())):
        return reply.key
    if before.get("tool_call_id"):
        return reply.key, before["tool_call_id"]
    is_telling = len(before["content"] + reply.message["content"]) >= _TELLING_CHARS
    return (reply.key, before["content"]) if is_telling else reply
