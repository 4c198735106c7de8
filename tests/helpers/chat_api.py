"""An OpenAI-compatible API on loopback, whose answers a test scripts. It refuses what OpenAI's own refuses."""

import contextlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk-test/0123456789abcdef"


@dataclass
class Raw:
    """An answer other than a completion. Without a status, the connection is dropped."""

    status: int | None
    body: object = ""
    headers: dict = field(default_factory=dict)


def refusal(status, message, **headers):
    return Raw(status, {"error": {"message": message, "type": "invalid_request_error"}}, headers)


def completion(content=None, finish_reason="stop", **message):
    choice = {"index": 0, "finish_reason": finish_reason, "message": {"role": "assistant", "content": content}}
    choice["message"] |= message
    return Raw(200, {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": "m", "choices": [choice]})


def tool_call(name, arguments, call_id="call_Ab-1"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def protocol_fault(body):
    for tool in body.get("tools", ()):
        if not re.fullmatch(r"[\w-]{1,64}", tool["function"]["name"], re.ASCII):
            return "Invalid 'tools.function.name': string does not match pattern."
    unanswered = set()
    for message in body["messages"]:
        if message["role"] == "tool":
            if message["tool_call_id"] not in unanswered:
                return "messages with role 'tool' must be a response to a preceding message with 'tool_calls'."
            unanswered.remove(message["tool_call_id"])
        elif unanswered:
            break
        for call in message.get("tool_calls", ()):
            json.loads(call["function"]["arguments"])
            unanswered.add(call["id"])
    return "'tool_calls' must be followed by tool messages responding to each 'tool_call_id'." if unanswered else None


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        self.server.authorizations.append(self.headers["Authorization"])
        if self.path != "/v1/chat/completions":
            answer = refusal(404, "no such route")
        elif protocol_fault(body):
            answer = refusal(400, protocol_fault(body))
        else:
            answer = self.server.answer(body)

        if isinstance(answer, dict):
            answer = json.dumps(answer)
        if isinstance(answer, str):
            answer = completion(answer)
        if answer.status is None:
            return
        content = (answer.body if isinstance(answer.body, str) else json.dumps(answer.body)).encode()
        with contextlib.suppress(ConnectionError):  # the client has given up
            self.send_response(answer.status)
            for name, value in {"Content-Length": len(content), **answer.headers}.items():
                self.send_header(name.replace("_", "-"), str(value))
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024


@contextlib.contextmanager
def chat_api(answer):
    """The server, with its `url`, and the `bodies` and `authorizations` that it got.

    `answer` is a function of the request's body, or a list to go through. An answer is a `Raw`, or the reply's
    content as text or as a JSON object.
    """
    server = _Server(("127.0.0.1", 0), _Handler)
    remaining = None if callable(answer) else iter(answer)
    server.answer = answer if callable(answer) else lambda body: next(remaining)
    server.url = f"http://127.0.0.1:{server.server_port}/v1"
    server.bodies = []
    server.authorizations = []
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


def judging(score):
    """A judge for `chat_api`, which gives each quoted episode `score(quote)`."""

    def verdict(quote):
        return {"reason": f"It said <b>{quote['final_answer']}</b>", "score": score(quote)}

    def answer(body):
        document = json.loads(body["messages"][-1]["content"])
        names = body["response_format"]["json_schema"]["schema"]["required"]
        return verdict(document) if "score" in names else {name: verdict(document[name]) for name in names}

    return answer
