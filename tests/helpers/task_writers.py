"""A scripted writer of tasks, for `chat_api`."""

import json

from tests.helpers.chat_api import completion, tool_call


def draft_in(body):
    return body["messages"][-1]["content"].rpartition("Draft: ")[2]


def writer(word=lambda draft: f"Please tell me: {draft}", examples=None, solve=None, lead=None):
    """`examples` has values by parameter. `solve` and `lead` take a request's body, and by default give up."""

    def answer(body):
        if "response_format" in body:
            return {"request": word(draft_in(body))}
        first = body["tools"][0]["function"]
        if first["name"] == "save_examples":
            names = first["parameters"]["properties"]["examples"]["items"]["required"]
            rows = zip(*((examples or {}).get(name, ()) for name in names), strict=False)
            return calling("save_examples", examples=[dict(zip(names, row, strict=True)) for row in rows])
        respond = lead if "tool_choice" in body else solve
        return respond(body) if respond else "I can't."

    return answer


def calling(name, /, **arguments):
    return completion(None, "tool_calls", tool_calls=[tool_call(name, json.dumps(arguments))])
