"""A stand-in for an SGLang server, on loopback. It records its requests, and fails on demand."""

import asyncio
import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

from agentrl.config.settings import ServerSettings
from agentrl.engines.remote import retries
from agentrl.engines.remote.opening import open_remote_engine
from agentrl.engines.sglang.backend import SglangBackend
from tests.helpers.models import plain_logprobs, plain_model

ADMIN_ROUTES = ("/flush_cache?timeout=60", "/update_weights_from_disk", "/abort_request")
INITIAL_VERSION = "default"


class Received(NamedTuple):
    route: str
    body: Any


class StandInServer(ThreadingHTTPServer):
    """Answers like an SGLang server that holds the policy's model.

    Each request for a reply takes the next entry of `script`, which is one of:

    - a list of ids, to reply with,
    - `(status, body)`, to answer with as it is,
    - "abort", to report the request as aborted,
    - "drop", to close the connection without an answer,
    - "hang", to answer only as the server closes,
    - "uneven", to give a log-prob too few,
    - "stream", to send three tokens as events that each hold all so far, or "break", to leave out the last event,
    - "restart", to forget its weights and reply.

    A test may also replace `answer`.
    """

    request_queue_size = 1024  # past the default of 5, a connection waits a second for the client's next try

    def __init__(self, policy):
        super().__init__(("127.0.0.1", 0), StandInHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.model = plain_model(policy)
        self.weight_version = INITIAL_VERSION
        self.key = None
        self.admin_key = None
        self.script = []

        self.received = []
        self.client_ports = set()
        self.closing = threading.Event()  # it ends the waits of requests that hang

    def bodies(self, route):
        """Those of the requests to `route` so far."""
        return [request.body for request in self.received if request.route == route]

    def sampled_prompts(self):
        """The prompts that it was asked to reply to. The identity probe is not among them."""
        return [body["input_ids"] for body in self.bodies("/generate") if "rid" in body]

    def forget_weights(self):
        self.weight_version = INITIAL_VERSION

    def answer(self, route, body):
        """The status and the body, or None to close the connection."""
        if route == "/model_info":
            return 200, {"model_path": "elsewhere", "weight_version": self.weight_version, "model_type": "llama"}
        if route == "/generate" and "logprob_start_len" in body:
            return self._score(body["input_ids"])
        if route == "/generate":
            return self._generate(self.script.pop(0))
        if route == "/update_weights_from_disk":
            self.weight_version = body["weight_version"]
        return 200, {"max_req_input_len": 2042}

    def _score(self, ids):
        logprobs = plain_logprobs(self.model, ids, range(1, len(ids))).tolist()
        entries = [[logprob] for logprob in [None, *logprobs]]
        return 200, {"meta_info": {"input_token_logprobs": entries}}

    def _generate(self, action):
        if isinstance(action, tuple):
            return action
        if action == "drop":
            return None
        if action == "hang":
            self.closing.wait()
        if action == "restart":
            self.forget_weights()

        ids = action if isinstance(action, list) else [7, 7, 7]
        scored_ids = ids[1:] if action == "uneven" else ids
        meta = {
            "finish_reason": {"type": "abort" if action == "abort" else "stop"},
            "weight_version": self.weight_version,
            "output_token_logprobs": [[-0.5, token, None] for token in scored_ids],
        }
        if action in ("stream", "break"):
            events = []
            for length in range(1, len(ids) + (action == "stream")):
                so_far = meta | {
                    "completion_tokens": length,
                    "output_token_logprobs": meta["output_token_logprobs"][:length],
                }
                so_far["finish_reason"] = meta["finish_reason"] if length == len(ids) else None
                events.append(f"data: {json.dumps({'output_ids': ids[:length], 'meta_info': so_far})}\n\n")
            return 200, "".join(events)
        return 200, {"output_ids": ids, "meta_info": meta}


class StandInHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.loads(content) if content else None
        self.server.received.append(Received(self.path, body))
        self.server.client_ports.add(self.client_address[1])

        if not self._has_the_key():
            self._send(401, {"error": "Unauthorized"})
            return
        answer = self.server.answer(self.path, body)
        if answer is None:
            self.close_connection = True
        else:
            self._send(*answer)

    do_GET = do_POST

    def log_message(self, *_):
        pass

    def _has_the_key(self):
        key = self.server.admin_key if self.path in ADMIN_ROUTES else self.server.key
        expected = f"Bearer {key}" if key else None
        return self.headers.get("Authorization") == expected

    def _send(self, status, body):
        text = body if isinstance(body, str) else json.dumps(body)
        content = text.encode()
        with contextlib.suppress(OSError):  # the client may have given up
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)


def never_answer(route, body):
    """In place of `StandInServer.answer`, it makes the server look down."""
    return None


def let_time_out(engine, index=0):
    """The clock of one server's client jumps by an hour, so that its requests under way time out."""
    loop = engine._pool.servers[index].api.client._loop
    clock = loop.time
    loop.call_soon_threadsafe(setattr, loop, "time", lambda: clock() + 3600)


def skip_backoff(monkeypatch):
    """Failed requests are tried again at once."""
    monkeypatch.setattr(retries, "BASE_DELAY_SECONDS", 0)


@contextlib.contextmanager
def running_stand_in(policy, script=()):
    """A `StandInServer` that serves until the block ends."""
    with StandInServer(policy) as server:
        server.script = list(script)
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


@contextlib.contextmanager
def engine_on(servers, policy, folder, **settings):
    """An engine whose `servers` have version 0 of the policy's weights."""
    urls = ", ".join(server.url for server in servers)
    with open_remote_engine(SglangBackend(ServerSettings(url=urls, **settings)), policy, 2048, folder) as engine:
        asyncio.run(engine.update_weights(policy, 0))
        yield engine
