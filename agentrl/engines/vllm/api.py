"""vLLM's HTTP routes, except those that load weights, which are in `transfer.py` and `broadcast.py`."""

import math
from collections.abc import Sequence
from typing import Any

from agentrl.engines.remote.client import HttpClient, ServerKind
from agentrl.engines.remote.protocol import Generation, GenerationRequest, ServedModel
from agentrl.engines.remote.retries import TransientError
from agentrl.engines.vllm.setup import GENERATE_ROUTE, INFO_SECONDS, check_setup, read_setup
from agentrl.episode import Json, TopLogprobs
from agentrl.errors import RunError

VLLM = ServerKind(
    name="vLLM",
    article="a",
    engine="vllm",
    key_variable="VLLM_API_KEY",
    admin_key_variable="VLLM_API_KEY",
    grammar_flags="--structured-outputs-config.backend guidance",
)

# How many seconds to wait for an answer, by route.
ABORT_SECONDS = 2
STATUS_SECONDS = 5

REQUEST_ID_PREFIX = "generate-tokens-"  # the server puts it before ours
SEED_LIMIT = 2**63
MAX_LOGPROBS = 20
IMPOSSIBLE = -9999.0  # what it sends for a log-prob of -inf or NaN


class VllmApi:
    """The `ServerApi` of a vLLM server. That protocol says what each method does."""

    generate_route = GENERATE_ROUTE

    def __init__(self, client: HttpClient, weights: str, lora_rank: int) -> None:
        self.client = client
        self._weights = weights
        self._lora_rank = lora_rank

    def is_ready(self) -> bool:
        try:
            self.client.request("/health", timeout=STATUS_SECONDS)
        except RunError:
            return False
        return True

    def served_model(self) -> ServedModel:
        """It also checks the server's flags, since one that has restarted may have others."""
        setup = check_setup(self.client, self._weights, self._lora_rank)
        label = self.client.request_with_retries("/weight_info", timeout=INFO_SECONDS)["weight_version"]
        return ServedModel(path=setup.model, model_type=None, weights_label=str(label), dtype=setup.dtype)

    def max_context(self) -> int:
        return read_setup(self.client).context

    def prompt_logprobs(self, ids: Sequence[int]) -> list[float]:
        body = {"token_ids": ids, "sampling_params": {"max_tokens": 1, "prompt_logprobs": 0, "detokenize": False}}
        entries = self.client.request_with_retries(GENERATE_ROUTE, body)["prompt_logprobs"]  # each maps ids to details
        return [entry[str(token)]["logprob"] for token, entry in zip(ids[1:], entries[1:], strict=True)]

    def detokenize(self, ids: Sequence[int]) -> str:
        return self.client.request("/detokenize", {"tokens": ids})["prompt"]

    def generation_body(self, request: GenerationRequest) -> Json:
        sampling = request.sampling
        body: Json = {
            "request_id": request.request_id,
            "model": request.adapter,
            "token_ids": request.prompt_ids,
            "sampling_params": {
                "temperature": sampling.temperature,
                "top_k": sampling.top_k,
                "max_tokens": sampling.max_new_tokens,
                "stop_token_ids": sorted(sampling.stop_ids),
                "ignore_eos": True,  # so that only our stop tokens end a reply
                "seed": sampling.seed % SEED_LIMIT,
                # The sampled token is always listed, and takes the place of one of the likeliest.
                "logprobs": min(sampling.top_logprobs + 1, MAX_LOGPROBS) if sampling.top_logprobs else 0,
                "detokenize": False,
            },
        }
        if sampling.grammar:
            body["sampling_params"]["structured_outputs"] = {"grammar": sampling.grammar.text}
        if sampling.on_progress:
            body["stream"] = True
        return body

    def parse_generation(self, request: GenerationRequest, reply: Any) -> Generation:
        choice = reply["choices"][0]
        if choice["finish_reason"] not in ("stop", "length", None):  # an aborted request comes with status 200
            raise TransientError("the server aborted the request")

        entries = choice["logprobs"]["content"]
        labels = {span["version"] for span in choice["weight_versions"] or ()}  # only the last piece has any
        top = request.sampling.top_logprobs
        return Generation(
            output_ids=tuple(choice["token_ids"]),
            # NaN comes without a rank.
            logprobs=tuple(entry["logprob"] if entry["rank"] else math.nan for entry in entries),
            logprob_ids=tuple(entry["token_id"] for entry in entries),
            finish=choice["finish_reason"],
            weights_label=labels.pop() if len(labels) == 1 and request.adapter is None else None,
            top_logprobs=tuple(_likeliest(entry, top) for entry in entries) if top else (),
        )

    async def abort(self, request_id: str) -> None:
        body = {"request_ids": [REQUEST_ID_PREFIX + request_id]}
        await self.client.request_async("/abort_requests", body, admin=True, timeout=ABORT_SECONDS)

    def abort_all(self, id_prefix: str) -> None:
        """Does nothing: vLLM drops a request when its connection closes, and ours close with the client."""

    def wait_until_idle(self) -> None:
        """Does nothing: vLLM sleeps and empties its cache whatever is running."""

    def sleep(self, include_weights: bool) -> None:
        level = 2 if include_weights else 1  # level 1 moves the weights to the host's memory
        self.client.request(f"/sleep?level={level}", {}, admin=True)

    def wake_up(self, include_weights: bool) -> None:
        self.client.request("/wake_up", {}, admin=True)


def _likeliest(entry: Json, count: int) -> TopLogprobs:
    possible = [item for item in entry["top_logprobs"] if item["logprob"] > IMPOSSIBLE and item["rank"] <= count]
    return tuple((item["token_id"], item["logprob"]) for item in sorted(possible, key=lambda item: item["rank"]))
