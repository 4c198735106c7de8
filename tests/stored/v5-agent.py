"""The agent of the stored runs v5-agent and v4-forced. It forces a call, and may then ask twice for JSON."""

import json
import urllib.request

DIGIT = {"type": "object", "properties": {"a": {"enum": [1, 2, 3]}}, "required": ["a"], "additionalProperties": False}


def post(llm, **body):
    request = urllib.request.Request(
        f"{llm.base_url}/chat/completions", json.dumps(body).encode(), {"x-api-key": llm.api_key}
    )
    with urllib.request.urlopen(request) as response:
        return [choice["message"] for choice in json.load(response)["choices"]]


def forcing(task, llm):
    tools = [{"type": "function", "function": {"name": "pick", "parameters": DIGIT}}]
    [first] = post(llm, messages=task.messages, tools=tools, tool_choice="required", parallel_tool_calls=False)
    [second] = post(
        llm, messages=[*task.messages, first, {"role": "user", "content": "On."}], tools=tools, max_tokens=3
    )
    return sum(json.dumps([first["content"], second["content"]]).encode()) % 100 / 100


def run(task, llm):
    as_json = {"type": "json_schema", "json_schema": {"name": "digit", "schema": DIGIT}}
    first, second = post(llm, messages=task.messages, response_format=as_json, n=2, logprobs=True, top_logprobs=2)
    return forcing(task, llm) + json.loads(first["content"])["a"] - json.loads(second["content"])["a"]
