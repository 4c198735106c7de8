"""The files that a run's settings name: their full paths, and digests of their content."""

import contextlib
import hashlib
import inspect
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from agentrl.config.config import Config
from agentrl.config.llms import JudgeSettings, UserSettings
from agentrl.config.settings import AgentSettings, CriticSettings, LossSettings, RewardSettings, Source
from agentrl.config.teacher import TeacherSettings
from agentrl.data.logs.reading import is_data_folder
from agentrl.system.files.given import is_given
from agentrl.system.files.reading import file_digest
from agentrl.tools.sources import SCHEMA_SUFFIXES

DIGEST_CHARS = 16


def with_full_paths(config: Config) -> Config:
    """Makes every path in the settings absolute, so that config.yaml repeats the run from any folder.

    A name that is no path, such as that of a built-in environment or of a model on the hub, stays as it is.
    """
    return replace(
        config,
        env=_resolve_env(config.env),
        agent=_resolve_agent(config.agent),
        model=_full_path(config.model, Path.is_dir),
        data=_full_path(config.data, _is_data),
        tools=[_full_path(source, Path.exists) for source in config.tools],
        mix=[_resolve_source(source) for source in config.mix],
        template=_full_path_if_set(config.template),
        warm_start=replace(config.warm_start, data=_full_path_if_set(config.warm_start.data, _is_data)),
        loss=_resolve_loss(config.loss),
        critic=_resolve_critic(config.critic),
        eval=replace(config.eval, data=_full_path(config.eval.data, _is_data)),
        reward=_resolve_reward(config.reward),
        judge=replace(config.judge, model=_resolve_llm(config.judge), rubric=_full_path_if_set(config.judge.rubric)),
        user=replace(config.user, model=_resolve_llm(config.user)),
        teacher=replace(config.teacher, model=_resolve_llm(config.teacher)),
    )


def _full_path(name: str, exists: Callable[[Path], bool] = Path.is_file) -> str:
    path = Path(name).expanduser()
    return str(path.resolve()) if exists(path) else name


def _is_data(path: Path) -> bool:
    return path.is_file() or is_data_folder(path)


def _full_path_if_set(name: str | None, exists: Callable[[Path], bool] = Path.is_file) -> str | None:
    return _full_path(name, exists) if name else name


def _resolve_function(spec: str) -> str:
    """Resolves the file in FILE.py:NAME."""
    file, _, name = spec.rpartition(":")
    return f"{_full_path(file)}:{name}" if file and not is_given(spec) else spec


def _resolve_env(spec: str) -> str:
    """Resolves FILE.py, the file in FILE.py:Class, or a package's folder. A bare word may be a built-in name."""
    if Path(spec).expanduser().is_file():
        return _full_path(spec)
    if ":" in spec:
        return _resolve_function(spec)
    return _full_path(spec, Path.is_dir) if "/" in spec else spec


def _resolve_agent(agent: AgentSettings) -> AgentSettings:
    if agent.python and "/" in agent.python:  # not resolved, since a virtual environment's python is a link
        agent = replace(agent, python=str(Path(agent.python).expanduser().absolute()))
    agent = replace(agent, mounts=[str(Path(name).expanduser().absolute()) for name in agent.mounts])
    return replace(agent, run=_resolve_function(agent.run)) if agent.run else agent


def _resolve_source(source: Source) -> Source:
    data, held_out = _full_path(source.data, _is_data), _full_path(source.eval, _is_data)
    return replace(source, env=_resolve_env(source.env), data=data, eval=held_out)


def _resolve_loss(loss: LossSettings) -> LossSettings:
    advantage = _resolve_function(loss.advantage) if loss.advantage else loss.advantage
    return replace(loss, name=_resolve_function(loss.name), advantage=advantage)


def _resolve_critic(critic: CriticSettings) -> CriticSettings:
    if not critic.model or Path(critic.model) == Path("policy"):  # a keyword, even if a folder has that name
        return critic
    return replace(critic, model=_full_path(critic.model, Path.is_dir))


def _resolve_reward(reward: RewardSettings) -> RewardSettings:
    functions = [_resolve_function(spec) for spec in reward.functions]
    return replace(reward, model=_full_path_if_set(reward.model, Path.is_dir), functions=functions)


def _resolve_llm(settings: JudgeSettings | UserSettings | TeacherSettings) -> str | None:
    """A name at an API is never a path, even if a folder has that name."""
    return settings.model if settings.url else _full_path_if_set(settings.model, Path.is_dir)


def digests(config: Config) -> dict[str, str]:
    """A digest of each of the user's data and code files, by path, so that a resumed run can tell which was edited.

    `config` must come from `with_full_paths`.
    """
    paths = _user_paths(config)
    files = [path for path in paths if path.is_file()]
    for path in paths:
        if path.is_dir():  # a folder of tools
            files += [file for file in path.iterdir() if file.suffix in (".py", *SCHEMA_SUFFIXES) and file.is_file()]
    found = {str(file): file_digest(file)[:DIGEST_CHARS] for file in files}

    for given in config.objects():
        with contextlib.suppress(OSError, TypeError):  # not all code has a source, and rows need none
            found[str(given)] = hashlib.sha256(inspect.getsource(given.value).encode()).hexdigest()[:DIGEST_CHARS]
    return found


def _user_paths(config: Config) -> list[Path]:
    """The user's files and folders that training depends on."""
    names: list[str | None] = []
    for source in config.sources().values():
        names += [source.env, source.env.rpartition(":")[0], source.data]
    names += config.tools
    for spec in [*config.reward.functions, config.loss.name, config.loss.advantage, config.agent.run]:
        if spec:
            names.append(spec.rpartition(":")[0])
    names += [config.template, config.warm_start.data, config.judge.rubric]
    return [Path(name) for name in names if name and Path(name).is_absolute()]
