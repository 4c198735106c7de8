"""A two-turn tool loop through each API's own client, streamed. It runs in the environment of the agent SDKs."""

import json

from anthropic import Anthropic
from openai import OpenAI

PARAMETERS = {"type": "object"}


def through_chat(client, messages):
    tools = [{"type": "function", "function": {"name": "add", "parameters": PARAMETERS}}]

    def reply():
        with client.chat.completions.stream(
            model="m", messages=messages, tools=tools, stream_options={"include_usage": True}
        ) as stream:
            return stream.get_final_completion()

    first = reply()
    message = first.choices[0].message
    [call] = message.tool_calls
    messages += [message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "3"}]
    arguments = json.loads(call.function.arguments)
    return [message.reasoning_content, message.content, arguments, reply().choices[0].message.content]


def through_responses(client, messages):
    tools = [{"type": "function", "name": "add", "parameters": PARAMETERS}]

    def reply():
        with client.responses.stream(model="m", input=messages, tools=tools) as stream:
            return stream.get_final_response()

    first = reply()
    reasoning, _, call = first.output
    messages += [*first.output, {"type": "function_call_output", "call_id": call.call_id, "output": "3"}]
    return [reasoning.content[0].text, first.output_text, json.loads(call.arguments), reply().output_text]


def through_messages(client, messages):
    tools = [{"name": "add", "input_schema": PARAMETERS}]

    def reply():
        with client.messages.stream(model="m", max_tokens=200, messages=messages, tools=tools) as stream:
            return stream.get_final_message()

    thinking, text, call = blocks = reply().content
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "3"}
    messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
    return [thinking.thinking, text.text, call.input, reply().content[0].text]


def run(task, llm):
    if task.id == "messages":
        client = Anthropic(base_url=llm.base_url.removesuffix("/v1"), api_key=llm.api_key)
    else:
        client = OpenAI(base_url=llm.base_url, api_key=llm.api_key)
    seen = globals()[f"through_{task.id}"](client, list(task.messages))
    return {"reward": 0, "seen": seen, "models": [model.id for model in client.models.list()]}
