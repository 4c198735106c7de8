"""The agent of the stored run v4-agent. By the model's first reply, it gives a reward, gives none, or runs out."""

import json
import urllib.request


def run(task, llm):
    body = json.dumps({"messages": [{"role": "user", "content": task.messages[-1]["content"]}]}).encode()
    request = urllib.request.Request(f"{llm.base_url}/chat/completions", body, {"x-api-key": llm.api_key})
    with urllib.request.urlopen(request) as response:
        number = sum(json.load(response)["choices"][0]["message"]["content"].encode())
    while number % 3 == 0:
        urllib.request.urlopen(request).close()
    return None if number % 3 == 1 else -(number % 100) / 100
