"""Teach language models to use tools by reinforcement learning.

The names in `__all__` are public. All modules below this one are internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from agentrl.environment import Endpoint, Environment, Observation, SimulatedUser, Step, Tool, tool
from agentrl.episode import Call, Episode, Reply, StopReason, Task, Turn
from agentrl.errors import InputError, RunError

if TYPE_CHECKING:
    from agentrl.algorithms.losses import LossInputs
    from agentrl.api.data import Datum
    from agentrl.api.model import Model
    from agentrl.api.policy import LoraPolicy
    from agentrl.api.sampler import Sampler
    from agentrl.library import evaluate, evaluate_async, train, train_async
    from agentrl.report.stored_run import Run
    from agentrl.rollout.log_replay import LogReplay
    from agentrl.rollout.rewards.terms import is_correct
    from agentrl.tools.calls import offered_tools, run_calls
    from agentrl.tools.workspace.workspace import Workspace

__all__ = [
    "Call",
    "Datum",
    "Endpoint",
    "Environment",
    "Episode",
    "InputError",
    "LogReplay",
    "LoraPolicy",
    "LossInputs",
    "Model",
    "Observation",
    "Reply",
    "Run",
    "RunError",
    "Sampler",
    "SimulatedUser",
    "Step",
    "StopReason",
    "Task",
    "Tool",
    "Turn",
    "Workspace",
    "evaluate",
    "evaluate_async",
    "is_correct",
    "offered_tools",
    "run_calls",
    "tool",
    "train",
    "train_async",
]

# Imported late, so that tool workers start fast.
_LATE = {
    "train": "library",
    "train_async": "library",
    "evaluate": "library",
    "evaluate_async": "library",
    "Run": "report.stored_run",
    "Datum": "api.data",
    "LoraPolicy": "api.policy",
    "Model": "api.model",
    "Sampler": "api.sampler",
    "LossInputs": "algorithms.losses",
    "LogReplay": "rollout.log_replay",
    "is_correct": "rollout.rewards.terms",
    "offered_tools": "tools.calls",
    "run_calls": "tools.calls",
    "Workspace": "tools.workspace.workspace",
}


def __getattr__(name: str) -> Any:
    if name not in _LATE:
        raise AttributeError(f"module 'agentrl' has no attribute {name!r}")
    return getattr(importlib.import_module(f"agentrl.{_LATE[name]}"), name)
