"""Puts together a `RemoteEngine` from a kind of server and its settings."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from agentrl.engines.remote.backend import Backend
from agentrl.engines.remote.connecting import connect_to_servers
from agentrl.engines.remote.engine import RemoteEngine, new_run_id
from agentrl.engines.remote.identity import ModelIdentity
from agentrl.engines.remote.launching import start_servers
from agentrl.engines.remote.pool import ServerPool
from agentrl.engines.remote.process import last_output
from agentrl.engines.remote.retries import RetryRule
from agentrl.engines.remote.server import RemoteServer
from agentrl.errors import InputError
from agentrl.model.policy import Policy


@contextlib.contextmanager
def open_remote_engine(
    backend: Backend,
    policy: Policy,
    max_tokens: int,
    folder: Path,
    device: torch.device | None = None,
    tokenizer: Any = None,
) -> Iterator[RemoteEngine]:
    """An engine on the servers at the `url` setting, or else on servers that run until the block ends.

    Args:
        policy: must still be untrained, since the servers' model is checked against it.
        max_tokens: the length of the longest episode.
        folder: takes the servers' log and, by default, the weights on their way to them.
        device: the trainer's, if the policy itself waits on the CPU.
        tokenizer: the policy's, if the servers that are started must take grammars.
    """
    device = device or policy.device
    with contextlib.ExitStack() as stack:
        if backend.settings.url:
            servers = stack.enter_context(connect_to_servers(backend))
        else:
            servers = stack.enter_context(start_servers(backend, policy, device, max_tokens, folder, tokenizer))

        engine = build_engine(servers, backend, policy, folder, device)
        stack.callback(engine.close)
        try:
            engine.connect(policy)
        except InputError as error:
            if backend.settings.url:
                raise
            # The log goes with the folder of a run that never began.
            output = last_output(folder / f"{backend.kind.engine}.log")
            raise InputError(f"{error}\nThe server's last output:\n{output}") from None
        yield engine


def build_engine(
    servers: Sequence[RemoteServer], backend: Backend, policy: Policy, folder: Path, device: torch.device
) -> RemoteEngine:
    """An engine for `servers`, which has not yet sent them anything. The arguments are as in `open_remote_engine`."""
    settings = backend.settings
    run_id = new_run_id()
    weights_folder = Path(settings.weights_dir or folder).expanduser().resolve() / f"weights-{run_id}"

    pool = ServerPool(servers, ModelIdentity(policy), backend.transfer(weights_folder, device), settings.patience)
    return RemoteEngine(
        pool,
        run_id,
        vocab_size=policy.config.vocab_size,
        concurrency=settings.concurrency,
        retry=RetryRule(settings.retries, settings.timeout),
        take_turns=settings.take_turns,
    )
