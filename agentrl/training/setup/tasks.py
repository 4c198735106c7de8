"""Finds and reads an environment's tasks: to train on, to evaluate on, and to demonstrate."""

import dataclasses
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from agentrl.config.config import Config
from agentrl.config.settings import ColumnSettings, Source
from agentrl.data.conversations import has_only_context, recorded_conversation
from agentrl.data.conversion import ReadOptions
from agentrl.data.logs.reading import is_data_folder
from agentrl.data.pairs import as_pairs, is_pair, with_completion
from agentrl.data.rows import HUB, read_rows
from agentrl.data.tasks import MissingColumn, SplitRule, read_tasks, split
from agentrl.data.turns import is_replayed
from agentrl.episode import Task
from agentrl.errors import InputError
from agentrl.rollout.instance import defines
from agentrl.rollout.rewards.terms import TERMS
from agentrl.system.files.given import is_given
from agentrl.system.files.reading import builtin_folder, locate
from agentrl.training.setup.env_classes import load_environment, own_terms
from agentrl.training.setup.env_tasks import brings_tasks, demonstrable, own_tasks

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TaskSplits:
    """The tasks of one environment in a run."""

    train: list[Task]
    held_out: list[Task]  # played in evaluations
    held_out_recorded: list[Task]  # for SFT and DPO: the loss on their recorded replies is measured


def builtin_task_folder(env: str) -> Path:
    """The folder of a built-in environment's task files."""
    return builtin_folder("datasets") / Path(env).stem


def find_tasks(env: str, name: str, setting: str) -> str | Path:
    """A task file or folder, a hub data set, or one of the environment's files by name. Errors name the `setting`."""
    if is_data_folder(name):
        return Path(name).expanduser().resolve()
    if name == "train" and not builtin_task_folder(env).is_dir():
        raise InputError(f"{env} comes with no tasks. Pass --data FILE, or give it a method load_tasks.")
    if name.startswith(HUB) or is_given(name):
        return name
    if Path(name).expanduser().is_dir() and not (builtin_task_folder(env) / f"{name}.jsonl").is_file():
        next(read_rows(Path(name).expanduser()), None)  # it says why its first file can't be read
        raise InputError(
            f"{setting}: there is no file {name}. As a folder, it must hold tasks with a task.toml, or an agent's logs."
        )
    return locate(name, builtin_task_folder(env), ".jsonl", setting)


def load_tasks(env: str, name: str, setting: str, mix_name: str = "") -> list[Task]:
    """The tasks that `find_tasks` finds. In a mix, they carry the name of their environment."""
    return read_tasks(find_tasks(env, name, setting), env=mix_name)


def is_own_split(source: Source, name: str) -> bool:
    """Whether `name` is for the environment's `load_tasks`: a plain word, where a file has a suffix or a folder."""
    is_word = re.fullmatch(r"[\w-]+", name) is not None
    return is_word and not Path(name).is_file() and not is_data_folder(name) and brings_tasks(source)


def load_split(
    config: Config, source: Source, name: str, setting: str, mix_name: str = "", answers: str | None = None
) -> list[Task]:
    """The tasks that a setting such as `data` names: the environment's own, or those of a file.

    `answers` is BFCL's file of right calls.
    """
    if not is_own_split(source, name):
        file = find_tasks(source.env, name, setting)
        is_built_in = Path(file).is_relative_to(builtin_folder("datasets"))
        options = _read_options(config, source, ColumnSettings() if is_built_in else config.columns)
        return read_tasks(file, answers, mix_name, options, describe=not is_built_in)
    tasks = _load_own_split(config, source, name, mix_name)
    if not tasks:
        raise InputError(f"{setting}: {source.env} gives no tasks for the split {name}, and there is no such file")
    return tasks


def _read_options(config: Config, source: Source, columns: ColumnSettings) -> ReadOptions:
    """An answer is guessed only where success may depend on it. It would keep a reward model from scoring the row."""
    env_class = load_environment(source.env)
    terms = [*own_terms(config, source), *config.reward.functions]
    may_use_answers = _reads_gold(terms) or defines(env_class, "succeeded")
    guess = may_use_answers and not config.reward.model
    return ReadOptions(columns, config.reward.checker, guess, config.logs)


def _load_own_split(config: Config, source: Source, name: str, mix_name: str) -> list[Task]:
    tasks = own_tasks(source, name, config.max_tasks + 1, mix_name, _read_options(config, source, config.columns))
    if len(tasks) > config.max_tasks:
        log.warning("Taking only the first %d tasks of the split %s. See --max_tasks.", config.max_tasks, name)
    return tasks[: config.max_tasks]


def load_splits(config: Config, source: Source, mix_name: str, split_rule: SplitRule = split) -> TaskSplits:
    train = load_split(config, source, source.data, "data", mix_name)
    if config.loss.offline:
        train = _offline_training_tasks(config, source, train)
    elif is_pair(train[0]) and config.steps and not config.reward.model:
        log.warning("The data holds preference pairs, of which RL uses only the prompts. See --config dpo.")
    elif config.steps and _judges_only_by_gold(config, source):
        _warn_of_rows_without_gold(train)

    held_out = (
        None if config.held_out_share(source) else _load_held_out(config, source, mix_name, is_replayed(train[0]))
    )
    if held_out is None:
        train, held_out = split_rule(train, config.eval.split)
        if not train:
            raise InputError("eval.split: all of these few prompts fall to the held-out side. Pass --eval.split 0.")
        log.info("Holding out %d of the %d rows, by eval.split.", len(held_out), len(train) + len(held_out))
        if not held_out:
            log.warning("There will be no evaluation. For one, raise --eval.split or pass --eval.data FILE.")
    held_out = held_out[: config.eval.limit]

    if not config.loss.offline:
        return TaskSplits(train, held_out, [])
    recorded = _offline_held_out_tasks(config, source, held_out)
    if recorded and config.loss.name == "dpo":
        return TaskSplits(train, [], recorded)  # pairs are measured, not played
    return TaskSplits(train, held_out, recorded)


def _judges_only_by_gold(config: Config, source: Source) -> bool:
    """Whether the rows' answers and calls are all that the run knows of right and wrong."""
    if config.agent.is_set or config.reward.model or config.judge.model or config.teacher.model:
        return False
    env_class = load_environment(source.env)
    terms = [*own_terms(config, source), *config.reward.functions, *env_class.step_rewards]
    # Beside `progress`, success is that of the gold. By itself it is the environment's own word.
    if "success" in terms and "progress" not in terms:
        return False
    return _reads_gold(terms) and all(isinstance(term, str) and term in TERMS for term in terms)


def _reads_gold(terms: Sequence[object]) -> bool:
    return "answer" in terms or "progress" in terms


def _warn_of_rows_without_gold(tasks: Sequence[Task]) -> None:
    """That no call is right is gold too, but only where tools are offered."""
    without_gold = []
    for task in tasks:
        must_not_call = task.calls == () and task.tools != ()
        if not task.answers and not task.calls and not must_not_call:
            without_gold.append(task)
    if without_gold:
        log.warning(
            "In %d of %d rows, no reward can tell a right reply from a wrong one, so RL teaches only the "
            "format there. The first has the id %s. Name the answers with --columns.answer, add --judge.model or "
            "--reward.functions, or learn recorded replies with --config sft.",
            len(without_gold),
            len(tasks),
            without_gold[0].id,
        )


def load_demonstration_tasks(config: Config, train: Mapping[str, list[Task]]) -> dict[str, list[Task]]:
    """The tasks of the warm start, by the name of each environment that has any."""
    if not config.warm_start.num_steps:
        return {}
    sources = config.sources()
    candidates = train
    if config.warm_start.data:
        name, source = next(iter(sources.items()))
        try:
            candidates = {name: load_split(config, source, config.warm_start.data, "warm_start.data", name)}
        except MissingColumn:  # demonstrations often come from elsewhere, in a layout of their own
            unnamed = dataclasses.replace(config, columns=ColumnSettings())
            candidates = {name: load_split(unnamed, source, config.warm_start.data, "warm_start.data", name)}

    demonstrations = {}
    for name, tasks in candidates.items():
        if _is_unrelated_to_env(config) and not config.tools:  # it would demonstrate with the wrong tools
            solved = [task for task in tasks if recorded_conversation(task)]
        else:
            solved = demonstrable(sources[name], tasks)
        if solved:
            demonstrations[name] = solved
    if not demonstrations:
        log.warning("Skipping the warm start: no task has a recorded conversation, or a solution from demonstrate().")
    return demonstrations


def _is_unrelated_to_env(config: Config) -> bool:
    """An agent with its own data has nothing to do with the default environment's tools and held-out tasks."""
    return config.agent.is_set and config.env == Config.env and config.data != Config.data


def _is_own_job(config: Config, source: Source) -> bool:
    """Tasks for tools or an agent of the user's. The built-in held-out ones would measure something else."""
    has_own_tools = bool(config.tools) or not config.tool.builtin
    return _is_unrelated_to_env(config) or (has_own_tools and not _is_built_in(source, source.data))


def _is_built_in(source: Source, name: str) -> bool:
    return not Path(name).is_file() and (builtin_task_folder(source.env) / f"{name}.jsonl").is_file()


def _load_held_out(config: Config, source: Source, mix_name: str, is_log: bool) -> list[Task] | None:
    """None where they are to be split off the training tasks."""
    if not config.eval.every:
        return []
    if source.eval != "heldout":
        return load_split(config, source, source.eval, "eval.data", mix_name)

    tasks = []
    if is_own_split(source, source.eval):
        tasks = _load_own_split(config, source, source.eval, mix_name)
        if not tasks and config.eval.split:
            return None
    elif builtin_task_folder(source.env).is_dir() and not _is_own_job(config, source) and not is_log:
        tasks = load_split(config, source, source.eval, "eval.data", mix_name)

    advice = f"give {mix_name} an `eval` file" if mix_name else "pass --eval.data FILE"
    if is_log and not mix_name:
        advice = "hold out some conversations with --eval.split 0.1"
    if not tasks:
        subject = f"evaluation of {mix_name}" if mix_name else "evaluation"
        log.warning("There will be no %s. For one, %s.", subject, advice)
    elif not _is_built_in(source, source.data) and not is_own_split(source, source.data):
        log.warning("Evaluating on the built-in held-out tasks, whatever the training data. For your own, %s.", advice)
    return tasks


def _offline_training_tasks(config: Config, source: Source, tasks: Sequence[Task]) -> list[Task]:
    """The tasks as SFT or DPO takes them. Every one must have a reply to learn from."""
    try:
        if config.loss.name == "dpo":
            return as_pairs(tasks)
        tasks = _without_context_only([with_completion(task) for task in tasks])
        usable = demonstrable(source, tasks)
    except ValueError as error:
        raise InputError(f"data: {error}") from None

    usable_ids = {task.id for task in usable}
    lacking = [task for task in tasks if task.id not in usable_ids]
    if lacking:
        raise InputError(
            f"data: SFT needs a reply to learn from, and {len(lacking)} of {len(tasks)} rows have none. The first: "
            f'{lacking[0].id}. Give conversations that end with the assistant\'s message, or "prompt" and "completion".'
        )
    return usable


def _without_context_only(tasks: Sequence[Task]) -> list[Task]:
    left_out = [task for task in tasks if has_only_context(task)]
    if len(left_out) == len(tasks):
        raise ValueError("SFT needs a reply to learn from, and every reply has a weight of 0")
    if left_out:
        log.warning(
            "Leaving out %d rows whose replies all have a weight of 0. The first: %s.", len(left_out), left_out[0].id
        )
    return [task for task in tasks if not has_only_context(task)]


def _offline_held_out_tasks(config: Config, source: Source, tasks: Sequence[Task]) -> list[Task]:
    """Those of the held-out tasks on which the loss of SFT or DPO can be measured."""
    try:
        if config.loss.name != "dpo":
            return demonstrable(source, [with_completion(task) for task in tasks])
        if any(is_pair(task) for task in tasks):
            return as_pairs(tasks)
        return []
    except ValueError as error:
        raise InputError(f"eval.data: {error}") from None
