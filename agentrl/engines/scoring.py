"""A running SGLang or vLLM server that only scores tokens, as a teacher does. Nothing here changes the server."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http import HTTPStatus
from typing import TYPE_CHECKING

import numpy as np

from agentrl.config.llms import ApiSettings
from agentrl.config.settings import ServerSettings
from agentrl.engines.backends import BACKENDS
from agentrl.engines.remote.client import HttpClient, ServerKind
from agentrl.engines.remote.protocol import ServerApi
from agentrl.engines.remote.transport import Refusal
from agentrl.errors import RunError

if TYPE_CHECKING:
    from agentrl.model.policy import Row

CONTEXT_MARGIN = 8  # vLLM needs room for one more token, and SGLang for 7
MAX_LOGPROB = 1e-3  # above 0 only by rounding


@dataclass(frozen=True)
class ModelCard:
    """A server's entry for its base model in /v1/models."""

    engine: str
    name: str
    path: str
    context: int


class ScoringServer:
    """The teacher's server. It is first asked when something is needed of it. Its methods raise `RunError`."""

    def __init__(self, settings: ApiSettings) -> None:
        # Not the keys of the servers that sample, which may be someone else's.
        variable = settings.key_env or ""
        kind = ServerKind("teacher", "a", "teacher", key_variable=variable, admin_key_variable=variable)
        self.url = str(settings.url).rstrip("/").removesuffix("/v1")
        self._client = HttpClient(self.url, kind, settings.timeout, settings.retries)
        self._has_key = bool(settings.key_env)
        self._threads = ThreadPoolExecutor(settings.concurrency)

    @functools.cached_property
    def card(self) -> ModelCard:
        """This route needs no flag on either kind of server, and tells which kind it is."""
        try:
            entry = self._client.request_with_retries("/v1/models")["data"][0]  # any adapters follow it
            if entry["owned_by"] in BACKENDS:
                return ModelCard(entry["owned_by"], entry["id"], entry["root"], int(entry["max_model_len"]))
        except Refusal as refusal:
            if refusal.is_about_key and not self._has_key:
                raise RunError(f"{self.url} needs a key. Name its variable with --teacher.key_env.") from None
            if refusal.status != HTTPStatus.NOT_FOUND:
                raise
        except (LookupError, TypeError):
            pass
        raise RunError(
            f"{self.url} does not answer like an SGLang or vLLM server. Give a server's URL, not a router's."
        )

    @functools.cached_property
    def api(self) -> ServerApi:
        return BACKENDS[self.card.engine](ServerSettings()).api(self._client)

    def max_tokens(self) -> int:
        """The length of the longest row that it scores."""
        return self.card.context - CONTEXT_MARGIN

    def prompt_logprobs(self, ids: Sequence[int]) -> np.ndarray:
        """The log-prob of each id but the first, at temperature 1."""
        try:
            logprobs = np.array(self.api.prompt_logprobs(ids), float)
        except Refusal as refusal:
            if refusal.status in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND) and self.card.engine == "vllm":
                raise RunError(f"{self.url} must be started with --enable-scale-out, to take token ids.") from None
            raise
        except (LookupError, TypeError, ValueError):
            logprobs = np.zeros(0)

        if logprobs.shape != (len(ids) - 1,):
            raise RunError(f"{self._client.description} did not give a log-prob for each token")
        if (logprobs > MAX_LOGPROB).any():
            raise RunError(f"{self._client.description} gives logits in place of log-probs. See its --logprobs-mode.")
        return logprobs

    def score_rows(self, rows: Sequence["Row"]) -> list[np.ndarray]:
        """For each row, the log-probs of its scored tokens. Equal rows are sent once."""
        distinct = list(dict.fromkeys(tuple(row.ids) for row in rows if row.positions))
        logprobs = dict(zip(distinct, self._threads.map(self.prompt_logprobs, distinct), strict=True))

        scored = []
        for row in rows:
            if row.positions:
                scored.append(logprobs[tuple(row.ids)][np.array(row.positions) - 1])
            else:
                scored.append(np.zeros(0))
        return scored

    def close(self) -> None:
        """The server is left running."""
        self._client.close()  # first, which frees the threads that wait for it
        self._threads.shutdown(cancel_futures=True)
