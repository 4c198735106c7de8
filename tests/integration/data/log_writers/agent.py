"""One small agent, on each of the three APIs. `create` sends a request."""

import json

KEY = "sk-test-4f9a7c1e22b84d0f"
SYSTEM = "You run a shop."
CUSTOMERS = [["Any apples or figs?", "And pears?"], ["Any figs?"], ["Any plums?"]]
PARAMETERS = {"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]}
FUNCTION = {"name": "stock", "description": "Counts an item.", "parameters": PARAMETERS}


def stock(item: str) -> str:
    """Counts an item."""
    return f"{len(item)} left"


def tried_twice(create, **request):
    try:
        return create(**request)
    except Exception:
        return create(**request)


def on_chat(create, questions):
    messages = [{"role": "system", "content": SYSTEM}]
    tools = [{"type": "function", "function": FUNCTION}]
    for question in questions:
        messages.append({"role": "user", "content": question})
        while messages[-1]["role"] != "assistant":
            reply = tried_twice(create, model="gpt-4o", messages=list(messages), tools=tools).choices[0].message
            messages.append(reply.model_dump(exclude_none=True))
            for call in reply.tool_calls or ():
                result = stock(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def on_responses(create, questions, stored=False):
    """If the responses are `stored`, a request has only what is new."""
    items, previous = [], {}
    tools = [{"type": "function", **FUNCTION}]
    for question in questions:
        new = [{"role": "user", "content": question}]
        while new:
            items = new if stored else items + new
            response = tried_twice(create, model="gpt-4o", instructions=SYSTEM, input=items, tools=tools, **previous)
            items = items + [item.model_dump(exclude_none=True) for item in response.output]
            previous = {"previous_response_id": response.id} if stored else {}
            new = [
                {"type": "function_call_output", "call_id": item.call_id, "output": stock(**json.loads(item.arguments))}
                for item in response.output
                if item.type == "function_call"
            ]


def on_messages(create, questions):
    messages = []
    tools = [{"name": "stock", "description": FUNCTION["description"], "input_schema": PARAMETERS}]
    system = [{"type": "text", "text": SYSTEM, "cache_control": {"type": "ephemeral"}}]
    for content in questions:
        while content:
            messages.append({"role": "user", "content": content})
            reply = tried_twice(create, model="claude", max_tokens=99, system=system, messages=[*messages], tools=tools)
            blocks = reply["content"] if isinstance(reply, dict) else reply.model_dump(exclude_none=True)["content"]
            messages.append({"role": "assistant", "content": blocks})
            content = [
                {"type": "tool_result", "tool_use_id": block["id"], "content": stock(**block["input"])}
                for block in blocks
                if block["type"] == "tool_use"
            ]
