"""An agent's logs, as Chat Completions requests beside their responses."""

import itertools
import json

from agentrl.config.settings import LogSettings
from agentrl.data.conversion import ReadOptions
from agentrl.data.source_row import SourceRow
from agentrl.data.tasks import tasks_from_rows

PARAMETERS = {"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": f"{name} an item.", "parameters": PARAMETERS}}
    for name in ("stock", "order")
]
_numbers = itertools.count()


def user(text):
    return {"role": "user", "content": text}


def says(text):
    return {"role": "assistant", "content": text}


def calls(*triples):
    """A reply with a call for each (tool, item, result), and then the results."""
    ids = [f"call_{next(_numbers)}" for _ in triples]
    functions = [{"name": name, "arguments": json.dumps({"item": item})} for name, item, _ in triples]
    made = [{"id": id, "type": "function", "function": function} for id, function in zip(ids, functions, strict=True)]
    results = [{"role": "tool", "tool_call_id": id, "content": each[2]} for id, each in zip(ids, triples, strict=True)]
    return [{"role": "assistant", "content": None, "tool_calls": made}, *results]


def shopping(item="figs", count=17):
    """Two turns, each with a call."""
    return [
        user(f"How many {item} do you have?"),
        *calls(("stock", item, json.dumps({"count": count}))),
        says(f"We have {count}."),
        user("Order more."),
        *calls(("order", item, "ok")),
        says("Ordered."),
    ]


def record(prompt, reply, system="You run a shop.", tools=TOOLS, finish="stop", **fields):
    number = next(_numbers)
    request = {"model": "m", "messages": [{"role": "system", "content": system}, *prompt], "tools": tools}
    response = {"id": f"r{number}", "created": number, "choices": [{"message": reply, "finish_reason": finish}]}
    return {"request": request, "response": response, **fields}


def records(messages, last=None, **fields):
    """One for each reply. The last also has the fields of `last`."""
    made = [record(messages[:at], reply, **fields) for at, reply in enumerate(messages) if reply["role"] == "assistant"]
    made[-1] |= last or {}
    return made


def read_log(lines, **settings):
    rows = [SourceRow(f"log:{number}", json.loads(json.dumps(line))) for number, line in enumerate(lines, 1)]
    return list(tasks_from_rows(rows, "log", options=ReadOptions(logs=LogSettings(**settings)), describe=True))


def outline(task):
    """Each message after the system prompt in a word or a few. A reply that is only context stands in brackets."""
    words = []
    for message in [*task.messages, *task.extra["continuation"]]:
        functions = [call["function"] for call in message.get("tool_calls", ())]
        text = " ".join(f"{each['name']}:{each['arguments']['item']}" for each in functions) or message["content"]
        words += [f"[{text}]" if message.get("weight") == 0 else text] * (message["role"] != "system")
    return words
