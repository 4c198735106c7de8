"""Recognises a row's data format by its keys, and rewrites its prompt, tools and calls as a native row has them.

To add a format, write a reader and list it in `FORMATS`, at the end of this file. A reader takes the row and returns
a native one (see `native`). It keeps the keys that it does not use, among which `conversion` then finds the answer.
For a bad row it raises ValueError, and the caller adds the file and line.
"""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from agentrl.chat.parse import parse_reply
from agentrl.data.conversations import conversation_row, has_tool_calls, match_tool_results
from agentrl.data.loose_schemas import repair_tool
from agentrl.data.messages import read_conversation, text_of
from agentrl.data.native import call_to_json, read_list
from agentrl.data.prompt_tools import split_glaive_tools, split_tagged_tools
from agentrl.data.turns import replayed_row
from agentrl.data.values import as_list, find_key, fold_key
from agentrl.episode import Json, Message
from agentrl.tools.calls import REPLAY_KEY

_GLAIVE_SPEAKER = r"(?:\A\s*|(?<=<\|endoftext\|>)\s*|{gap})(USER|ASSISTANT|FUNCTION RESPONSE):"
_GLAIVE_ROLES = {"USER": "user", "ASSISTANT": "assistant", "FUNCTION RESPONSE": "tool"}


@dataclass(frozen=True)
class DataFormat:
    """A layout of rows, and the function that rewrites one as a native row."""

    name: str
    keys: tuple[str, ...]  # by which its rows are recognised. The first holds the prompt.
    read: Callable[[Json], Json]
    fits: Callable[[Json], bool] = lambda row: True  # where the keys alone don't tell

    @property
    def prompt_key(self) -> str:
        return self.keys[0]


def recognize(row: Any, prompt_column: str | None = None) -> tuple[Json, DataFormat]:
    """The first format that fits, and the row with its keys spelled as that format has them. Raises ValueError."""
    if not isinstance(row, dict):
        raise _unknown_format(row)
    prompt_key = find_key(row, prompt_column)
    if prompt_key:
        return row, _plain_format(prompt_key)

    for candidate in (row, _with_known_spellings(row)):
        for data_format in FORMATS:
            if all(key in candidate for key in data_format.keys) and data_format.fits(candidate):
                return candidate, data_format
    raise _unknown_format(row)


def _with_known_spellings(row: Json) -> Json:
    """The row with "question" for "Question", and so on."""
    renamed = {}
    for key, value in row.items():
        name = fold_key(key)
        renamed[name if name in KNOWN_KEYS and name not in row else key] = value
    return renamed


def _unknown_format(row: Any) -> ValueError:
    message = 'a row is an object with "messages", or with "conversations", "prompt", "question" or "problem".'
    if isinstance(row, dict):
        first_keys = ", ".join(list(row)[:8])
        message += f" This one has {first_keys[:200] or 'no keys'}."
        message += " If another column holds the prompt, pass it as --columns.prompt."
    return ValueError(message)


# The readers


def _read_messages(row: Json) -> Json:
    """A whole conversation, as OpenAI, Anthropic and ms-swift log it. Also native rows, which end before the reply."""
    if row.get("functions") and "tools" not in row:  # OpenAI's older name
        row = _without(row, "functions") | {"tools": row["functions"]}
    messages = read_conversation(row, "messages")
    native = dict(row)
    if isinstance(row.get("system"), str | list):  # anything else is for the user's environment
        messages = _with_system_prompt(row, messages)
        del native["system"]
    if row.get("continuation"):
        native["continuation"] = read_conversation(row, "continuation")

    if row.get(REPLAY_KEY) is True and "continuation" not in row and not row.get("single_turn"):
        return native | replayed_row(messages)
    has_gold = row.get("calls") is not None or row.get("answers")
    if has_gold or messages[-1]["role"] != "assistant":
        return native | {"messages": match_tool_results(messages)}
    return _with_conversation(native, messages)


def _read_openai_preference(row: Json) -> Json:
    """OpenAI's DPO rows: {"input": {"messages": [...]}, "preferred_output": [...], "non_preferred_output": [...]}."""
    if not isinstance(row["input"], dict):
        raise _unknown_format(row)
    prompt = read_conversation(row["input"], "messages")
    preferred = read_conversation(row, "preferred_output")
    native = _without(row, "input", "preferred_output") | _without(row["input"], "messages")
    return _with_conversation(native, prompt + preferred, cut=len(prompt))


def _has_speakers(row: Json) -> bool:
    """ShareGPT and MiniMind both have "conversations", and only the messages tell them apart."""
    messages = read_list(row, "conversations", _unchanged) or ()
    return any(isinstance(message, dict) and "from" in message for message in messages)


def _read_sharegpt(row: Json) -> Json:
    """ShareGPT, as in LLaMA-Factory: {"conversations": [{"from": "human", "value": ...}, ...], "tools": ...}."""
    messages = _with_system_prompt(row, read_conversation(row, "conversations"))
    native = _without(row, "conversations", "system", "chosen")
    native["tools"] = _tools(row)
    if "chosen" not in row:
        return _with_conversation(native, messages)

    chosen = read_conversation({"chosen": as_list(row["chosen"])}, "chosen")
    return _with_conversation(native, messages + chosen, cut=len(messages))


def _read_glaive(row: Json) -> Json:
    """Glaive: {"system": "SYSTEM: ... FUNCTIONS", "chat": "USER: ... ASSISTANT: <functioncall> ..."}."""
    gap = "\n\n" if "\n\nASSISTANT:" in row["chat"] else "\n"  # between two turns
    before, *parts = re.split(_GLAIVE_SPEAKER.format(gap=gap), row["chat"])
    if before.strip() or not parts:
        raise ValueError('chat must start with "USER:"')
    turns = []
    for speaker, text in zip(parts[::2], parts[1::2], strict=True):
        turns.append({"role": _GLAIVE_ROLES[speaker], "content": text.strip()})

    system = split_glaive_tools(text_of(row.get("system") or ""))
    messages = _with_system_prompt({"system": system.text}, read_conversation({"chat": turns}, "chat"))
    native = _without(row, "chat", "system")
    native["tools"] = _tools(row) or _tools({"tools": system.tools})
    return _with_conversation(native, messages)


def _read_minimind(row: Json) -> Json:
    """MiniMind: {"conversations": [...], "gt": [ANSWER, ...]}, with the tools inside the first message."""
    conversation = _with_system_prompt(row, read_conversation(row, "conversations"))
    native = _without(row, "conversations", "gt", "system")
    native["tools"] = _tools(conversation[0]) or _tools(row)

    messages = []
    for message in conversation:
        if message["role"] == "system" and not message["content"]:
            continue
        filled_in = {key: value for key, value in message.items() if value or key in ("content", "weight")}
        messages.append(_without(filled_in, "tools"))

    if messages and messages[-1] == {"role": "assistant", "content": ""}:  # a placeholder for the model's reply
        return native | {"messages": messages[:-1], "answers": row.get("gt")}
    if row.get("gt"):
        return native | {"messages": messages, "answers": row["gt"]}
    return _with_conversation(native, messages)


def _read_bfcl(row: Json) -> Json:
    """BFCL: {"question": [[MESSAGE, ...]], "function": [TOOL, ...]}. The right calls are in another file."""
    turns = read_list(row, "question", as_list) or ()
    if len(turns) != 1:
        raise ValueError("question: only BFCL's single-turn categories can be read")

    native = _without(row, "question", "function")
    native["messages"] = read_conversation({"question": turns[0]}, "question")
    native["tools"] = _tools(row, key="function", fallback_type="string")
    if "irrelevance" in str(row.get("id")):  # the category in which no call is right
        native["calls"] = []
    native["single_turn"] = True
    return native


def _read_xlam(row: Json) -> Json:
    """xLAM: {"query": ..., "tools": [...], "answers": [CALL, ...]}."""
    calls = read_list(row, "answers", _unchanged)
    native = _without(row, "query", "answers", "system")
    native["messages"] = _question(row, "query")
    native["tools"] = _tools(row)
    native["calls"] = calls
    native["single_turn"] = True
    return native


def _has_reply_as_gold(row: Json) -> bool:
    gold = row["reward_model"].get("ground_truth") if isinstance(row["reward_model"], dict) else None
    return isinstance(gold, str) and ("<tool_call>" in gold or "<response>" in gold)


def _read_toolrl(row: Json) -> Json:
    """ToolRL: verl's columns, with the tools in the prompt's prose, and a whole reply as the ground truth."""
    calls = _calls_in_gold_reply(row["reward_model"]["ground_truth"])
    return {"tools": []} | _read_plain(row, "prompt") | {"calls": calls, "single_turn": True}


def _calls_in_gold_reply(text: str) -> list[Json]:
    calls = []
    for call in parse_reply(text).calls:
        if call.error:
            raise ValueError(f"reward_model.ground_truth: {call.error}")
        calls.append(call_to_json(call))
    return calls


def _read_plain(row: Json, key: str) -> Json:
    """A question, or a list of messages, under `key`."""
    native = _without(row, key, "system")
    if not isinstance(row[key], list):
        return native | {"messages": _question(row, key)}
    messages = _with_system_prompt(row, read_conversation(row, key))
    if key != "prompt" and messages[-1]["role"] == "assistant":
        return _with_conversation(native, messages)
    return native | {"messages": match_tool_results(messages)}


def _plain_format(key: str) -> DataFormat:
    return DataFormat("plain", (key,), functools.partial(_read_plain, key=key))


def _read_alpaca(row: Json) -> Json:
    """Alpaca: {"instruction": ..., "input": ..., "output": ...}. Dolly calls the last two "context" and "response"."""
    input_key = "input" if "input" in row else "context"
    reply_key = "output" if "output" in row else "response"
    parts = [str(row[key]) for key in ("instruction", input_key) if row.get(key) not in (None, "")]
    question = _question({"instruction": "\n\n".join(parts)}, "instruction")

    turns = []
    for pair in read_list(row, "history", as_list) or ():  # LLaMA-Factory's earlier questions and replies
        if len(pair) != 2:
            raise ValueError("history lists pairs of a question and its reply")
        turns += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    turns += question
    if row.get(reply_key) not in (None, ""):
        turns.append({"role": "assistant", "content": str(row[reply_key])})

    messages = _with_system_prompt(row, read_conversation({"instruction": turns}, "instruction"))
    native = _without(row, "instruction", input_key, reply_key, "history", "system")
    if messages[-1]["role"] != "assistant":
        return native | {"messages": messages}
    return _with_conversation(native, messages)


def _read_persona(row: Json) -> Json:
    """Only what a simulated user needs, who then opens the conversation."""
    system = {"role": "system", "content": text_of(row.get("system") or "You are a helpful assistant.")}
    return _without(row, "system") | {"messages": [system]}


def _has_no_other_prompt(row: Json) -> bool:
    return isinstance(row["chosen"], list) or not row.keys() & {"problem", "query", "input"}


def _read_implicit_prompt_pair(row: Json) -> Json:
    """TRL's pair of whole conversations, "chosen" and "rejected". The prompt is what they share, up to a reply."""
    if isinstance(row["chosen"], str):
        raise ValueError('a pair of texts needs its "prompt"')
    chosen = read_conversation(row, "chosen", repair=False)
    rejected = read_conversation(row, "rejected", repair=False)

    for cut in reversed(range(1, len(chosen))):
        if chosen[cut]["role"] == "assistant" and chosen[:cut] == rejected[:cut]:
            prompt = _with_system_prompt(row, match_tool_results(chosen[:cut]))
            return _without(row, "system") | {"messages": prompt, "chosen": chosen[cut:], "rejected": rejected[cut:]}
    raise ValueError('without a "prompt", "chosen" and "rejected" must start with the same messages')


# What the readers share


def _without(row: Json, *keys: str) -> Json:
    return {key: value for key, value in row.items() if key not in keys}


def _question(row: Json, key: str) -> list[Message]:
    """The text under `key` as the user's message, after any system prompt."""
    question = row[key]
    if not isinstance(question, str) or not question.strip():
        raise ValueError(f"{key} must be a string that is not empty")
    return _with_system_prompt(row, [{"role": "user", "content": question}])


def _with_system_prompt(row: Json, messages: list[Message]) -> list[Message]:
    """The row's "system" comes first. It joins a system message that is there, since many templates take only one."""
    if not row.get("system"):
        return messages
    try:
        text = text_of(row["system"])
    except ValueError as error:
        raise ValueError(f"system: {error}") from None

    first, *rest = messages
    if first["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    if text in first["content"]:
        return messages
    return [first | {"content": f"{text}\n\n{first['content']}".strip()}, *rest]


def _tools(row: Json, key: str = "tools", fallback_type: str | None = None) -> list[Any]:
    """The tools under `key`, with their parameters in JSON Schema."""
    if not row.get(key):
        return []
    tools = read_list(row, key, lambda tool: repair_tool(tool, fallback_type))
    return list(tools or ())


def _with_conversation(row: Json, messages: list[Message], cut: int | None = None) -> Json:
    """The row as a task that asks for one of the conversation's replies."""
    if messages[0]["role"] == "system":
        row, messages = _move_tools_out_of_prompt(row, messages)
    if "tools" not in row and not has_tool_calls(messages):
        row = row | {"tools": []}  # it was recorded without tools, so the environment must not offer its own
    return row | conversation_row(messages, cut)


def _move_tools_out_of_prompt(row: Json, messages: list[Message]) -> tuple[Json, list[Message]]:
    """Or the model would see them twice, since the chat template lists the row's tools."""
    text = messages[0]["content"]
    system = split_glaive_tools(text) if text.startswith("SYSTEM:") else split_tagged_tools(text)
    if not system.tools:
        return row, messages
    if not row.get("tools"):
        row = row | {"tools": _tools({"tools": system.tools})}
    return row, [messages[0] | {"content": system.text}, *messages[1:]]


def _unchanged(value: Any) -> Any:
    return value


TOOLRL = DataFormat("ToolRL", ("prompt", "reward_model"), _read_toolrl, _has_reply_as_gold)
BFCL = DataFormat("BFCL", ("question", "function"), _read_bfcl)

# The first format that fits a row reads it. So a format goes before any whose keys are a subset of its own.
FORMATS = [
    DataFormat("messages", ("messages",), _read_messages),
    DataFormat("ShareGPT", ("conversations",), _read_sharegpt, _has_speakers),
    DataFormat("MiniMind", ("conversations",), _read_minimind),
    BFCL,
    DataFormat("xLAM", ("query", "tools"), _read_xlam),
    TOOLRL,
    DataFormat("verl", ("prompt", "reward_model"), functools.partial(_read_plain, key="prompt")),
    _plain_format("prompt"),
    _plain_format("question"),
    DataFormat("Alpaca", ("instruction",), _read_alpaca, lambda row: not isinstance(row.get("chosen"), list)),
    DataFormat("pair of conversations", ("chosen", "rejected"), _read_implicit_prompt_pair, _has_no_other_prompt),
    DataFormat("OpenAI preference", ("input", "preferred_output"), _read_openai_preference),
    DataFormat("Glaive", ("chat",), _read_glaive, lambda row: isinstance(row["chat"], str)),
    *map(_plain_format, ("problem", "query", "question_text", "input")),
    DataFormat("messages", ("conversation",), functools.partial(_read_plain, key="conversation")),
    DataFormat("persona", ("persona",), _read_persona),
]

# These are understood in any case, and with spaces for underscores.
KNOWN_KEYS = {key for data_format in FORMATS for key in data_format.keys}
KNOWN_KEYS |= {"id", "system", "calls", "answer", "answers", "single_turn", "checker", "state", "continuation", "gt"}
KNOWN_KEYS |= {"output", "response", "completion", "context", "answer_aliases"}
