"""Builds the models that take part in a run without being trained."""

import functools
import logging
from collections.abc import Callable
from pathlib import Path

from agentrl.chat.loading import check_model_path
from agentrl.config.config import Config
from agentrl.config.llms import ApiSettings
from agentrl.config.settings import ComputeSettings
from agentrl.engines.clients.interface import Llm
from agentrl.engines.clients.user import LlmUser
from agentrl.environment import SimulatedUser
from agentrl.errors import InputError
from agentrl.rollout.rewards.judge import DEFAULT_RUBRIC, Judge
from agentrl.system.files.given import given_object, is_given
from agentrl.system.files.reading import read_text

log = logging.getLogger(__name__)


def load_llm(section: str, settings: ApiSettings, model: str, compute: ComputeSettings) -> Llm:
    """The model behind the section's URL or, without one, in this process."""
    if settings.url:
        from agentrl.engines.clients.api import ApiLlm

        return ApiLlm(section, settings, model)

    try:
        check_model_path(model)
        from agentrl.engines.clients.local import LocalLlm  # only now, since importing torch takes seconds

        log.info("Loading %s as the %s.", model, section)
        return LocalLlm(model, compute, settings.concurrency)
    except InputError as error:
        reason = str(error).removeprefix("model: ").rstrip(".")
        raise InputError(f"{section}.model: {reason}. For a model behind an API, pass --{section}.url.") from error


def load_judge(config: Config) -> Judge | None:
    settings = config.judge
    if not settings.model:
        return None
    rubric = _read_rubric(settings.rubric) if settings.rubric else DEFAULT_RUBRIC
    llm = load_llm("judge", config.connection(settings), settings.model, config.compute)
    return Judge(llm, rubric, settings, config.group, config.seed)


def load_user(config: Config) -> Callable[[str], SimulatedUser]:
    """Makes an episode's simulated user from its seed."""
    llm = load_llm("user", config.connection(config.user), config.user.model or "", config.compute)
    return functools.partial(LlmUser, llm, config.user)


def _read_rubric(name: str) -> str:
    if is_given(name):
        return given_object(name, "judge.rubric").decode().strip()
    path = Path(name).expanduser()
    if not path.exists():
        raise InputError(f"judge.rubric: there is no file {name}")
    rubric = read_text(path).strip()
    if not rubric:
        raise InputError(f"judge.rubric: {name} is empty")
    return rubric
