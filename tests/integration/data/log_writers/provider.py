"""A provider on loopback, whose model looks up each item that the user names, and then says what it found.

It is overloaded at the first try of each request about pears, and always for plums.
"""

import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

numbers = itertools.count()
refused = set()
score_batches = []  # that Langfuse's client has sent


def decide(last):
    """The text and the calls in reply to the last message, in whichever API's form."""
    text = json.dumps(last)
    if "left" in text:
        return "There are some.", []
    return "", [(f"call_{next(numbers)}", {"item": item}) for item in ("apples", "pears", "figs") if item in text]


def chat_completion(body):
    text, calls = decide(body["messages"][-1])
    message = {"role": "assistant", "content": text or None}
    if calls:
        message["tool_calls"] = [
            {"index": index, "id": id, "type": "function", "function": {"name": "stock", "arguments": json.dumps(item)}}
            for index, (id, item) in enumerate(calls)
        ]
    key, kind = ("delta", "chat.completion.chunk") if body.get("stream") else ("message", "chat.completion")
    choice = {"index": 0, key: message, "finish_reason": "tool_calls" if calls else "stop"}
    usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
    return {"id": f"chatcmpl-{next(numbers)}", "object": kind, "created": 1, "choices": [choice], "usage": usage}


def response(body):
    text, calls = decide(body["input"] if isinstance(body["input"], str) else body["input"][-1])
    output = [{"type": "reasoning", "id": f"rs_{next(numbers)}", "summary": [], "encrypted_content": "opaque"}]
    for id, item in calls:
        call = {"type": "function_call", "id": f"fc_{id}", "call_id": id, "name": "stock", "status": "completed"}
        output.append(call | {"arguments": json.dumps(item)})
    if text:
        content = [{"type": "output_text", "text": text, "annotations": []}]
        output.append({"type": "message", "id": "m", "role": "assistant", "status": "completed", "content": content})
    echoed = {key: body.get(key) for key in ("instructions", "tools", "previous_response_id")}
    usage = {"input_tokens": 1, "output_tokens": 1, "total_tokens": 2}
    head = {"id": f"resp_{next(numbers)}", "object": "response", "created_at": 1, "status": "completed"}
    return head | echoed | {"output": output, "usage": usage, "tool_choice": "auto", "parallel_tool_calls": True}


def anthropic_message(body):
    text, calls = decide(body["messages"][-1])
    content = [{"type": "tool_use", "id": id, "name": "stock", "input": item} for id, item in calls]
    return {
        "id": f"msg_{next(numbers)}",
        "type": "message",
        "role": "assistant",
        "content": content or [{"type": "text", "text": text}],
        "stop_reason": "tool_use" if calls else "end_turn",
        "usage": {"input_tokens": 1, "output_tokens": 1},
    }


ROUTES = {"/v1/chat/completions": chat_completion, "/v1/responses": response, "/v1/messages": anthropic_message}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        data = self.rfile.read(int(self.headers["Content-Length"]))
        path = self.path.partition("?")[0]
        if path not in ROUTES:
            score_batches.append(json.loads(data))
            return self.send(200, json.dumps({"successes": [], "errors": []}))

        if b"plums" in data or (b"pears" in data and data not in refused):
            refused.add(data)
            return self.send(500, json.dumps({"type": "error", "error": {"type": "api_error", "message": "Busy."}}))
        refused.discard(data)
        body = json.loads(data)
        answer = json.dumps(ROUTES[path](body) | {"model": body["model"]})
        if body.get("stream"):
            return self.send(200, f"data: {answer}\n\ndata: [DONE]\n\n", "text/event-stream")
        return self.send(200, answer)

    def send(self, status, text, kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(text)))
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


def start():
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"
