"""Sampling through an SGLang server, which gets the policy's weights by disk."""

import asyncio
import contextlib
import logging
import math
import shutil
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

import torch

from agentrl.engines.engine import Sampling
from agentrl.engines.sglang.client import Client, TransientError, Unreachable, pause
from agentrl.engines.sglang.server import OwnServer, started_server
from agentrl.episode import Json, Turn
from agentrl.errors import InputError, RunError
from agentrl.learn.loading import fingerprint
from agentrl.learn.policy import Policy, Row
from agentrl.settings import SglangSettings

log = logging.getLogger(__name__)

# Small ids only, since one outside its vocabulary kills the server.
PROBE = tuple(40 + 7 * i % 60 for i in range(32))


class SglangEngine:
    def __init__(
        self, client: Client, settings: SglangSettings, policy: Policy, folder: Path, own: OwnServer | None = None
    ) -> None:
        """`policy` must still be untrained. Weights are written below `folder`."""
        self.context: int | None = None
        self._client, self._settings, self._policy = client, settings, policy
        self._own = own
        self._lost = ""  # why the server was given up on
        self._run = uuid.uuid4().hex[:12]
        self._folder = folder.resolve() / f"weights-{self._run}"
        self._family = f"agentrl-{fingerprint(policy.model)}"
        self._version: int | None = None
        self._label = ""  # the weight version that the server must report
        self._slots = asyncio.Semaphore(settings.concurrency)

    def connect(self) -> None:
        """Check that the server holds our model, and learn its context length."""
        info = self._client.insist("/model_info", timeout=30)
        if not isinstance(info, dict) or "model_path" not in info:
            raise RunError(f"{self._client.url} does not answer like an SGLang server")
        # Weights that an earlier run left there differ from ours, but their label names the model they came from.
        if not str(info.get("weight_version")).startswith(self._family) and (difference := self._difference(info)):
            raise RunError(
                f"the server at {self._client.url} holds {info['model_path']}, which is not {self._policy.name}: "
                f"{difference}. Start it with the same model."
            )
        with contextlib.suppress(RunError):  # a router may not have this route
            self.context = self._client.send("/server_info", timeout=30).get("max_req_input_len")

    def _difference(self, info: Json) -> str | None:
        """Paths are often local folders, so the model is told by how it scores a probe."""
        if info.get("model_type") not in (None, self._policy.model.config.model_type):
            return f"its type is {info['model_type']}"
        body = {"input_ids": PROBE, "sampling_params": {"max_new_tokens": 0}, "return_logprob": True}
        scored = self._client.insist("/generate", body | {"logprob_start_len": 0})["meta_info"]["input_token_logprobs"]
        with torch.no_grad():
            ours = self._policy.score([Row(PROBE, range(1, len(PROBE)))]).logprobs.tolist()
        gap = fmean(abs(mine - theirs[0]) for mine, theirs in zip(ours, scored[1:], strict=True))
        return None if gap < 0.1 * pstdev(ours) else f"a probe's log-probs differ by {gap:.2g}"  # room for bf16

    async def update_weights(self, policy: Policy, version: int) -> None:
        if version != self._version:
            try:
                self.send_weights(policy, str(version))
            except Unreachable:
                self._recover()
            self._version = version

    def send_weights(self, policy: Policy, name: str) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        policy.save_merged(self._folder)
        self._label = f"{self._family}-{self._run}-{name}"
        self._load()

    def _load(self) -> None:
        body = {"model_path": str(self._folder), "weight_version": self._label, "flush_cache": True}
        try:
            self._client.insist("/update_weights_from_disk", body, admin=True)
        except TransientError:
            raise
        except RunError as error:
            raise RunError(f"{error} (it must be able to read {self._folder}; see --sglang.weights_dir)") from None

    def _recover(self) -> None:
        """Waits for the server, and gives it our weights if it lacks them. It blocks, so nothing else is sent."""
        deadline, told = time.monotonic() + self._settings.patience, False
        while not self._lost:
            try:
                if self._own:
                    self._own.ensure_running()
                if not self._client.ready():
                    raise Unreachable(f"cannot reach the SGLang server at {self._client.url}")
                if self._client.send("/model_info", timeout=30).get("weight_version") != self._label:
                    log.warning("The server was restarted or given other weights. Sending ours again.")
                    self._load()
                return
            except RunError as error:
                if not isinstance(error, TransientError) or time.monotonic() >= deadline:
                    self._lost = str(error)  # or every episode would wait as long again
                elif not told:
                    log.warning("%s. Waiting up to %g seconds for it.", error, self._settings.patience)
                told = True
                time.sleep(pause(1))
        raise RunError(self._lost)

    def episode(self) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    async def generate(self, ids: tuple[int, ...], sampling: Sampling) -> Turn:
        if not all(0 <= token < self._policy.config.vocab_size for token in (min(ids), max(ids))):
            raise RunError("a prompt has an id outside the model's vocabulary, which would kill the server")
        async with self._slots:
            for attempt in range(self._settings.retries):
                try:
                    return await self._try(ids, sampling)
                except TransientError as error:
                    log.debug("Trying again: %s", error)
                    if isinstance(error, Unreachable):
                        self._recover()
                    await asyncio.sleep(pause(attempt + 1))
            return await self._try(ids, sampling)

    async def _try(self, ids: tuple[int, ...], sampling: Sampling) -> Turn:
        rid = self._run + uuid.uuid4().hex  # all of one length, since aborts match by prefix
        parameters = {
            "temperature": sampling.temperature,
            "max_new_tokens": sampling.max_new_tokens,
            "stop_token_ids": sorted(sampling.stop_ids),
            "sampling_seed": sampling.seed,
            # Left out, these would come from the model's generation config.
            "top_p": 1.0,
            "top_k": -1,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
        }
        body = {"input_ids": ids, "sampling_params": parameters, "return_logprob": True, "rid": rid}
        try:
            reply = await self._client.send_later("/generate", body)
        except TransientError:
            with contextlib.suppress(RunError):  # or it would go on sampling for nobody
                await self._client.send_later("/abort_request", {"rid": rid}, admin=True, timeout=2)
            raise
        try:
            return self._turn(ids, reply)
        except (LookupError, TypeError) as error:
            raise TransientError(f"the server's reply has an unknown form: {error!r}") from None

    def _turn(self, ids: tuple[int, ...], reply: Any) -> Turn:
        meta = reply["meta_info"]
        if (finish := meta["finish_reason"]["type"]) not in ("stop", "length"):  # it comes with status 200
            raise TransientError(f"the server aborted the request: {meta['finish_reason'].get('message')}")
        if meta["weight_version"] != self._label:
            self._recover()
            raise TransientError("the server answered with other weights than ours")
        logprobs, scored = (tuple(entry[column] for entry in meta["output_token_logprobs"]) for column in (0, 1))
        if not scored or scored != tuple(reply["output_ids"]) or not all(map(math.isfinite, logprobs)):
            raise TransientError("the server's log-probs don't match its tokens")
        assert self._version is not None
        return Turn(ids, scored, logprobs, finish, self._version)

    def expect(self, turns: Sequence[Turn]) -> None:
        """The server has its own ways to guess."""

    def rest(self) -> None:
        """The server keeps its memory."""

    def close(self) -> None:
        if self._label:
            with contextlib.suppress(RunError):
                self._client.send("/abort_request", {"rid": self._run}, admin=True, timeout=2)
        shutil.rmtree(self._folder, ignore_errors=True)


@contextlib.contextmanager
def open_sglang(settings: SglangSettings, policy: Policy, max_tokens: int, folder: Path) -> Iterator[SglangEngine]:
    with contextlib.ExitStack() as stack:
        own = None if settings.url else stack.enter_context(started_server(settings, policy, max_tokens, folder))
        client = own.client if own else stack.enter_context(contextlib.closing(Client(settings.url or "", settings)))
        engine = SglangEngine(client, settings, policy, Path(settings.weights_dir or folder).expanduser(), own)
        stack.callback(engine.close)
        try:
            engine.connect()
            engine.send_weights(policy, "start")  # find out now, not after the warm start, if it can't read them
        except RunError as error:
            raise InputError(str(error)) from None
        yield engine
