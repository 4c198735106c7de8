"""Keeps an agent in this process from the public APIs, which a client calls when it is given no address.

Such a client takes its address from `os.environ`. The rewards and the user's other threads need the real one at the
same time, so only the agent's code sees other values there.
"""

import contextlib
import os
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any
from unittest.mock import patch

from agentrl.rollout.agents.command import client_variables
from agentrl.rollout.agents.programs import NOWHERE
from agentrl.system.secrets import child_environment

_ADDRESSES = {name: value for name, value in client_variables(NOWHERE, "").items() if not name.endswith("_KEY")}

# An episode's own values of those variables, which its agent may change. None in all other code.
_addresses: ContextVar[dict[str, str] | None] = ContextVar("addresses")
_addresses_of_threads: weakref.WeakKeyDictionary[threading.Thread, dict[str, str]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def keeping_agents_from_public_apis() -> Iterator[None]:
    """For the block in which code runs `as_agent`."""
    start_thread, start_process = threading.Thread.start, subprocess.Popen.__init__

    def start_agents_thread(thread: threading.Thread) -> None:
        if (addresses := _own_addresses()) is not None:  # a thread inherits no context
            _addresses_of_threads[thread] = addresses
        start_thread(thread)

    def start_agents_process(process: subprocess.Popen[Any], *arguments: Any, **options: Any) -> None:
        if _own_addresses() is not None and options.get("env") is None:
            options["env"] = child_environment()
        start_process(process, *arguments, **options)

    with contextlib.ExitStack() as undo:
        undo.callback(_forget_default_client)
        undo.callback(_addresses_of_threads.clear)
        undo.callback(setattr, os.environ, "__class__", type(os.environ))
        os.environ.__class__ = _Environ
        undo.enter_context(patch.object(threading.Thread, "start", start_agents_thread))
        undo.enter_context(patch.object(subprocess.Popen, "__init__", start_agents_process))
        _addresses.set(None)  # a reward may be handed to a pool's thread that an agent has started
        yield


@contextlib.contextmanager
def as_agent() -> Iterator[None]:
    """Marks the code of one episode's agent, and the tasks that start in the block."""
    token = _addresses.set(dict(_ADDRESSES))
    try:
        yield
    finally:
        _addresses.reset(token)


def _own_addresses() -> dict[str, str] | None:
    return _addresses.get(_addresses_of_threads.get(threading.current_thread()))


class _Environ(os._Environ):
    """`os.environ`, with an agent's own addresses."""

    def _holder(self, name: str) -> Any:
        own = _own_addresses() if name in _ADDRESSES else None
        return super() if own is None else own

    def __getitem__(self, name: str) -> Any:
        return self._holder(name).__getitem__(name)

    def __setitem__(self, name: str, value: str) -> None:
        self._holder(name).__setitem__(name, value)

    def __delitem__(self, name: str) -> None:
        self._holder(name).__delitem__(name)

    def __iter__(self) -> Iterator[str]:
        own = _own_addresses()
        names = list(super().__iter__())
        return iter(names if own is None else [*(name for name in names if name not in _ADDRESSES), *own])

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _forget_default_client() -> None:
    """`openai.chat` and the like keep the client of their first use, which may have been an agent's."""
    openai = sys.modules.get("openai")
    client = getattr(openai, "_client", None)
    if openai and str(getattr(client, "base_url", "")).startswith(NOWHERE):
        openai._reset_client()
