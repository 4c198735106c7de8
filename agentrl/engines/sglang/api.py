"""SGLang's HTTP routes, except those that load weights, which are in `transfer.py` and `broadcast.py`."""

from collections.abc import Sequence
from typing import Any

from agentrl.engines.remote.client import HttpClient, ServerKind
from agentrl.engines.remote.protocol import Generation, GenerationRequest, ServedModel
from agentrl.engines.remote.retries import TransientError
from agentrl.episode import Json
from agentrl.errors import RunError

SGLANG = ServerKind(
    name="SGLang",
    article="an",
    engine="sglang",
    key_variable="SGLANG_API_KEY",
    admin_key_variable="SGLANG_ADMIN_API_KEY",
    grammar_flags="--grammar-backend llguidance --incremental-streaming-output",
)

# How many seconds to wait for an answer, by route.
ABORT_SECONDS = 2
STATUS_SECONDS = 5
INFO_SECONDS = 30
FLUSH_SECONDS = 90

IMPOSSIBLE = -1e38  # for a log-prob of -inf, it sends the least number of fp32


def router_workers(client: HttpClient) -> list[str]:
    """The URLs of the servers behind SGLang's router, or none if `client` does not lead to a router."""
    try:
        reply = client.request("/workers", admin=True, timeout=STATUS_SECONDS)
        return sorted(worker["url"] for worker in reply["workers"])
    except (RunError, LookupError, TypeError):
        return []


class SglangApi:
    """The `ServerApi` of an SGLang server. That protocol says what each method does."""

    generate_route = "/generate"

    def __init__(self, client: HttpClient) -> None:
        self.client = client

    def is_ready(self) -> bool:
        try:
            self.client.request("/ready", timeout=STATUS_SECONDS)
        except TransientError:
            return False
        except RunError:
            pass  # a router may not have this route
        return True

    def served_model(self) -> ServedModel:
        info = self.client.request_with_retries("/model_info", timeout=INFO_SECONDS)
        if not isinstance(info, dict) or "model_path" not in info:
            raise RunError(f"{self.client.url} does not answer like an SGLang server")
        return ServedModel(
            path=info["model_path"],
            model_type=info.get("model_type"),
            weights_label=str(info.get("weight_version")),
        )

    def max_context(self) -> int | None:
        try:
            info = self.client.request("/server_info", timeout=INFO_SECONDS)
        except RunError:
            return None  # a proxy may not have this route
        return info.get("max_req_input_len")

    def prompt_logprobs(self, ids: Sequence[int]) -> list[float]:
        body = {
            "input_ids": ids,
            "sampling_params": {"max_new_tokens": 0},
            "return_logprob": True,
            "logprob_start_len": 0,
        }
        reply = self.client.request_with_retries("/generate", body)
        entries = reply["meta_info"]["input_token_logprobs"]  # each [log-prob, id, text]; the first has no log-prob
        return [entry[0] for entry in entries[1:]]

    def detokenize(self, ids: Sequence[int]) -> str:
        return self.client.request("/detokenize", {"tokens": ids, "skip_special_tokens": False})["text"]

    def generation_body(self, request: GenerationRequest) -> Json:
        sampling = request.sampling
        body: Json = {
            "input_ids": request.prompt_ids,
            "sampling_params": {
                "temperature": sampling.temperature,
                "max_new_tokens": sampling.max_new_tokens,
                "stop_token_ids": sorted(sampling.stop_ids),
                "sampling_seed": sampling.seed,
                # Left out, these would come from the model's generation config.
                "top_p": 1.0,
                "top_k": sampling.top_k or -1,
                "min_p": 0.0,
                "repetition_penalty": 1.0,
            },
            "return_logprob": True,
            "rid": request.request_id,
        }
        if request.adapter is not None:
            body["lora_path"] = request.adapter  # despite its name, the field takes the adapter's name
        if sampling.grammar:
            body["sampling_params"]["ebnf"] = sampling.grammar.text  # llguidance tells Lark from EBNF by itself
        if sampling.top_logprobs:
            body["top_logprobs_num"] = sampling.top_logprobs
        if sampling.on_progress:
            body["stream"] = True
        return body

    def parse_generation(self, request: GenerationRequest, reply: Any) -> Generation:
        meta = reply["meta_info"]
        finish = meta["finish_reason"] or {"type": None}
        if finish["type"] not in ("stop", "length", None):  # an aborted request comes with status 200
            raise TransientError(f"the server aborted the request: {finish.get('message')}")

        entries = meta["output_token_logprobs"]  # each [log-prob, id, text]
        tops = meta["output_top_logprobs"] if request.sampling.top_logprobs else ()  # each a list of such entries
        return Generation(
            output_ids=tuple(reply["output_ids"]),
            logprobs=tuple(entry[0] for entry in entries),
            logprob_ids=tuple(entry[1] for entry in entries),
            finish=finish["type"],
            weights_label=meta["weight_version"] if request.adapter is None else None,
            top_logprobs=tuple(tuple((entry[1], entry[0]) for entry in top if entry[0] > IMPOSSIBLE) for top in tops),
            # Unless it was started with --incremental-streaming-output, each piece has all those before it.
            start=meta["completion_tokens"] - len(entries) if request.sampling.on_progress else None,
        )

    async def abort(self, request_id: str) -> None:
        await self.client.request_async("/abort_request", {"rid": request_id}, admin=True, timeout=ABORT_SECONDS)

    def abort_all(self, id_prefix: str) -> None:
        # SGLang matches the id as a prefix.
        self.client.request("/abort_request", {"rid": id_prefix}, admin=True, timeout=ABORT_SECONDS)

    def wait_until_idle(self) -> None:
        self.client.request("/flush_cache?timeout=60", admin=True, timeout=FLUSH_SECONDS, parse=False)

    def sleep(self, include_weights: bool) -> None:
        self.wait_until_idle()  # a release kills a server that is not idle, as it may not be just after its last reply
        self.client.request("/release_memory_occupation", _memory_tags(include_weights), admin=True)

    def wake_up(self, include_weights: bool) -> None:
        self.client.request("/resume_memory_occupation", _memory_tags(include_weights), admin=True)


def _memory_tags(include_weights: bool) -> Json:
    if include_weights:
        return {"tags": ["kv_cache", "weights"]}
    return {"tags": ["kv_cache"]}
