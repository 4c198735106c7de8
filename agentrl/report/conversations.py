"""A stored episode as the pages show it: whole, and in order. assets/conversation.js draws it."""

import base64
import functools
import gzip
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from agentrl.episode import Json, Message
from agentrl.model.tree.trie import common_prefix
from agentrl.report.outcomes import outcome, tool_error
from agentrl.rollout.rewards.terms import FREE_TOOLS_KEY
from agentrl.runs.episodes import StoredEpisode
from agentrl.runs.monitor import safe_text
from agentrl.system.files import strict_json

printable = functools.lru_cache(maxsize=256)(safe_text.printable)  # a long system prompt comes again in each episode


def conversation(stored: StoredEpisode, paying: Collection[str] = ()) -> Json:
    """Every message of every branch, and how the episode was scored. No text is cut, and no number rounded.

    The `paying_terms` of its step save time.
    """
    line = stored.line
    task = line["task"]
    free_tools = task.get(FREE_TOOLS_KEY)
    branches = stored.branches
    state = {key: value for key, value in line.get("state", {}).items() if key != "replay"}  # that is a viewer's
    return {
        "id": stored.id,
        "task": printable(task["id"]),
        "env": printable(line.get("env", "")),
        "expectedCalls": [_call(call) for call in task["calls"]] if "calls" in task else None,
        "freeTools": [printable(str(name)) for name in free_tools] if isinstance(free_tools, list) else [],
        "expectedAnswers": [printable(answer) for answer in task.get("answers", ())],
        "branches": [
            _branch(branches[number], stop, branches[:number]) for number, stop in enumerate(stored.branch_stops)
        ],
        "stop": line["stop"],
        "outcome": outcome(stored, paying),
        "hint": printable(line.get("hint", "")),
        "answer": printable(line["answer"]) if "answer" in line else None,
        "state": printable(strict_json.dumps(state)) if state else "",
        "reward": line["reward"],
        "rewards": _terms(line["rewards"]),
        "reasons": [[printable(term), printable(reason)] for term, reason in line.get("reasons", {}).items()],
        "graded": line.get("graded", True),
        "advantage": line["advantage"],
    }


def _branch(branch: Json, stop: str, earlier: Sequence[Json]) -> Json:
    """`repeats` says how many of its first messages are those of an earlier branch, and of which."""
    messages = branch["messages"]
    replies = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    numbered = enumerate(branch["turns"], 1 + sum(len(other["turns"]) for other in earlier))
    turns = dict(zip(replies[-len(branch["turns"]) :], numbered, strict=False))  # the prompt may hold replies too
    shown: Json = {
        "stop": stop,
        "tools": [printable(tool["function"]["name"]) for tool in branch["tools"]],
        "messages": [
            _reply(message, *turns[place]) if place in turns else _message(message)
            for place, message in enumerate(messages)
        ],
    }

    prompt = messages[: min(turns, default=0)]
    shared = [common_prefix(other["messages"], prompt) for other in earlier]
    if any(shared):
        shown["repeats"] = {"count": max(shared), "branch": shared.index(max(shared)) + 1}
    return shown


def _message(message: Message) -> Json:
    shown: Json = {"role": printable(message["role"]), "text": printable(message["content"] or "")}
    if message.get("name"):
        shown["name"] = printable(message["name"])
    if message.get("reasoning_content"):
        shown["reasoning"] = printable(message["reasoning_content"])
    if message.get("tool_calls"):
        shown["calls"] = [_call(call["function"]) for call in message["tool_calls"]]
    if tool_error(message):
        shown["isError"] = True
    return shown


def _reply(message: Message, number: int, turn: Json) -> Json:
    """A message that the model sampled."""
    shown = _message(message)
    reply = turn["reply"]
    is_cut_off = turn["finish"] == "length"
    is_malformed = any(call["error"] for call in reply["calls"])
    if is_malformed:  # the message has only the calls that could be read
        shown["calls"] = [_call(call) for call in reply["calls"]]
    if (is_malformed or is_cut_off or reply.get("unbalanced_tags")) and reply["text"] != message["content"]:
        shown["written"] = printable(reply["text"])
    shown["turn"] = {
        "number": number,
        "tokens": len(turn["logprobs"]),
        "isCutOff": is_cut_off,
        "rewards": _terms(turn.get("rewards", {})),
        "advantage": turn.get("advantage"),
    }
    return shown


def _call(call: Json) -> Json:
    arguments = [[printable(name), _argument(value)] for name, value in call["arguments"].items()]
    return {"name": printable(call["name"]), "arguments": arguments, "error": printable(call.get("error") or "")}


def _argument(value: Any) -> str:
    """JSON, which tells 2 from "2". A text of several lines, such as a file's, is easier to read as it is."""
    is_block = isinstance(value, str) and "\n" in value
    return printable(value if is_block else strict_json.dumps(value))


def _terms(rewards: Mapping[str, float]) -> list[list[object]]:
    return [[printable(name), value] for name, value in rewards.items()]


def pack(conversations: Iterable[Json]) -> str:
    """Them all as one short text, which `unpack` in conversation.js reads. A page opens it only when it is needed."""
    numbers: dict[str, int] = {}  # of the messages' texts. Those that come again are too far apart for gzip.

    def with_numbers(branch: Json) -> Json:
        messages = branch["messages"]
        numbered = [message | {"text": numbers.setdefault(message["text"], len(numbers))} for message in messages]
        return branch | {"messages": numbered}

    episodes = [episode | {"branches": list(map(with_numbers, episode["branches"]))} for episode in conversations]
    content = json.dumps({"texts": list(numbers), "episodes": episodes}, separators=(",", ":"))
    return base64.b64encode(gzip.compress(content.encode(), compresslevel=4, mtime=0)).decode()
