"""Finds a reward by its name in the settings."""

import importlib
from pathlib import Path

from agentrl.environment import Reward
from agentrl.errors import InputError, brief, suggest
from agentrl.files import load_module


def load_reward(spec: str) -> str | Reward:
    """`spec` is FILE.py:NAME or MODULE:NAME. A bare name stays one, for a built-in term."""
    where, colon, name = spec.rpartition(":")
    if not colon and not spec.endswith(".py"):
        return spec
    if not where:
        raise InputError(f"reward.functions: name the function too, as in {spec}:my_reward")
    if where.endswith(".py") and not Path(where).expanduser().is_file():
        raise InputError(f"reward.functions: there is no file {where}")
    try:
        module = load_module(Path(where).expanduser()) if where.endswith(".py") else importlib.import_module(where)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"reward.functions: cannot import {where}. {brief(error)}") from error
    if not callable(function := getattr(module, name, None)):
        raise InputError(f"reward.functions: {where} has no function {name}.{suggest(name, vars(module))}")
    return function
