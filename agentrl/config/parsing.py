"""Reads settings from their defaults, a YAML recipe, keywords and flags. Each wins over those before it."""

import argparse
import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_args

import jsonargparse

from agentrl.config.config import APPS_FIELD, Config, Setting, all_settings, members
from agentrl.config.help import format_help
from agentrl.config.upgrade import MERGED, upgraded
from agentrl.errors import InputError, suggest
from agentrl.system.files import strict_yaml
from agentrl.system.files.given import FILES_FOLDER, PREFIX, Given, find_given, replace_names
from agentrl.system.files.reading import builtin_folder, locate, read_text

ConfigT = TypeVar("ConfigT")
KnownSettings = Mapping[str, Setting]  # by dotted name, each with its default as its value
Keywords = Mapping[str, Any]  # nested as in a recipe, which "config" may name

MAX_ERROR_CHARS = 300
COMPARED_GROUP = 8  # the default group where rollouts are compared, and no group grows

# The names that TRL and ART give to the commonest settings.
_NAMES_ELSEWHERE = {
    "base_model": "model",
    "train_dataset": "data",
    "eval_dataset": "eval.data",
    "reward_funcs": "reward.functions",
    "environment_factory": "env",
    "output_dir": "out",
    "max_steps": "steps",
    "learning_rate": "optim.lr",
    "num_generations": "group",
    "max_completion_length": "rollout.max_new_tokens",
    "peft_config": "the section lora",
}


class _Parsed(NamedTuple):
    settings: Any
    named: set[str]  # the settings that a flag, a keyword or the recipe has set, even if to their defaults


def parse_config(
    flags: Sequence[str], prog: str = "agentrl train", base: Path | None = None, keywords: Keywords | None = None
) -> Config:
    """`base` is a stored run's config.yaml, whose values take the place of the defaults."""
    return _parse_config(flags, prog, base, keywords or {}).settings


def parse_run(flags: Sequence[str] = (), keywords: Keywords | None = None) -> Config:
    """The settings of a run that is to be trained. Those of a resumed run start from its stored ones."""
    keywords = keywords or {}
    values, _ = _parse_values(Config, flags, "agentrl train", None, keywords)
    if values["resume"] and not values["out"]:
        raise InputError("--resume needs the run's folder as --out")
    stored = Path(values["out"], "config.yaml").expanduser() if values["resume"] else None
    base = stored if stored and stored.is_file() else None

    config, named = _parse_config(flags, "agentrl train", base, keywords)
    if config.api.url:
        raise InputError("api.url is for agentrl eval. A model behind an API can't be trained.")
    if config.tools and config.env == Config.env and not config.mix and not base and "data" not in named:
        raise InputError(
            "--tools needs tasks that use them. Pass --data FILE. To offer them beside the built-in tools, on the "
            "demo's tasks, pass --data train."
        )
    return config


def parse_evaluation(flags: Sequence[str] = (), keywords: Keywords | None = None) -> Config:
    """The settings of an evaluation, whose tasks are `data`. Unless a keyword names those, they are `eval.data`."""
    keywords = keywords or {}
    # One environment is evaluated, even with the recipe of a mixed run.
    config, named = _parse_config(flags, "agentrl eval", None, {**keywords, "mix": []})
    if "data" in keywords:
        return config
    if not named & {"env", "config", "eval.data"} and not config.agent.is_set:
        raise InputError("data needs a value: pass the tasks to evaluate on as --data")
    return dataclasses.replace(config, data=config.eval.data)


def read_settings(path: Path) -> dict[str, Any]:
    """Every setting of a stored run's config.yaml, by dotted name.

    The values are not checked, which makes it several times quicker than `parse_config`.
    """
    known = {setting.name: setting for setting in all_settings(Config())}
    values = {name: setting.value for name, setting in known.items()} | _read_recipe(known, path)
    for name, setting in known.items():
        if setting.entry_class:
            values[name] = [dataclasses.asdict(setting.entry_class(**entry)) for entry in values[name]]
        elif isinstance(values[name], str) and {int, float} & {setting.field.type, *get_args(setting.field.type)}:
            values[name] = strict_yaml.loads(values[name], path)  # to YAML, a typed 1e-4 is text
    return values


def require_setting(name: str) -> None:
    """Raises InputError unless a run has a setting of this dotted name, or it is a key in one."""
    _require_known({setting.name: setting for setting in all_settings(Config())}, name)


def parse_settings(kind: type[ConfigT], flags: Sequence[str], prog: str) -> ConfigT:
    """Fills a dataclass of settings, `kind`, from the flags of the command `prog`. `--help` prints help and exits."""
    return _instantiate(kind(), _parse_values(kind, flags, prog, None, {}).settings)


def _parse_config(flags: Sequence[str], prog: str, base: Path | None, keywords: Keywords) -> _Parsed:
    values, named = _parse_values(Config, flags, prog, base, keywords)
    config = _instantiate(Config(), values)
    if not base and config.advantage != "best" and "group" not in named:
        config = dataclasses.replace(config, group=COMPARED_GROUP)
    return _Parsed(config, named)


def _complete_switches(known: KnownSettings, flags: Sequence[str]) -> list[str]:
    """Turns a switch that has no value after it, such as `--debug`, into `--debug=true`."""
    switches = [f"--{name}" for name, setting in known.items() if setting.is_switch]
    completed = []
    for index, flag in enumerate(flags):
        has_value = index + 1 < len(flags) and not flags[index + 1].startswith("-")
        if flag in switches and not has_value:
            flag = f"{flag}=true"
        completed.append(flag)
    return completed


def _parse_values(kind: type, flags: Sequence[str], prog: str, base: Path | None, keywords: Keywords) -> _Parsed:
    """The value of every setting, checked against its type and nested by section."""
    if "--help" in flags or "-h" in flags:
        print(format_help(kind, prog), end="")
        raise SystemExit(0)

    known = {setting.name: setting for setting in all_settings(kind())}
    try:
        values, other_flags = _split_flags(known, _complete_switches(known, flags))
        values |= _flatten(known, keywords)
        named = {*values, *(flag.removeprefix("--").partition("=")[0] for flag in other_flags if flag.startswith("--"))}
        recipe = values.pop("config", None)
        values = _checked(known, values)
        if recipe:
            values = _read_recipe(known, locate(str(recipe), builtin_folder("trainer"), ".yaml", "--config")) | values
        named |= set(values)
        if base:
            values = _read_recipe(known, base) | values

        parser = jsonargparse.ArgumentParser(add_help=False, exit_on_error=False)
        for name, setting in known.items():
            parser.add_argument(f"--{name}", type=setting.field.type, default=setting.value)
        names_only = parser.parse_object(replace_names(values, str))
        parsed = parser.parse_args(other_flags, namespace=names_only).as_dict()
    except (argparse.ArgumentError, jsonargparse.ArgumentError) as error:
        raise InputError(_plain_message(error)) from None

    objects = {str(given): given for given in find_given(values)}
    return _Parsed(replace_names(parsed, lambda name: objects.get(name, name)), named)


def _split_flags(known: KnownSettings, flags: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """The values of --config and of the flags that add up when they are repeated, and all other flags."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--config")
    for name, setting in known.items():
        if setting.is_repeatable:
            parser.add_argument(f"--{name}", action="append")
    options, other_flags = parser.parse_known_args(flags)

    for flag in other_flags:
        if flag.startswith("--") and " " in flag.partition("=")[0]:
            raise InputError(f"{flag!r} is not a flag. A list of flags is written as '[--name, \"value\"]'.")
        if flag.startswith("--"):
            _require_known(known, flag.removeprefix("--").partition("=")[0])
    return {name: value for name, value in vars(options).items() if value}, other_flags


def _require_known(known: KnownSettings, name: str, where: str = "") -> None:
    """Raises InputError unless `name` is a setting, or a key in a mapping setting."""
    if name in known:
        return
    if any(setting.is_mapping and name.startswith(f"{setting.name}.") for setting in known.values()):
        return

    if name in _NAMES_ELSEWHERE:
        raise InputError(f"{where}unknown setting {name}. Here it is {_NAMES_ELSEWHERE[name]}.")
    if name in MERGED:
        raise InputError(f"{where}{name} is no longer a setting. Use {MERGED[name]}.")
    in_section = [other for other in known if other.startswith(f"{name}.")]
    if in_section:
        raise InputError(f"{where}unknown setting {name}. It is a section, with {', '.join(in_section)}.")
    raise InputError(f"{where}unknown setting {name}.{suggest(name, known)}")


def _read_recipe(known: KnownSettings, path: Path) -> dict[str, Any]:
    """A recipe's values, by dotted name."""
    recipe = strict_yaml.loads(read_text(path), path, strict_yaml.UniqueKeys)
    if recipe is None:
        raise InputError(f"{path} is empty. A recipe holds settings, as in `steps: 10`.")
    if not isinstance(recipe, dict):
        raise InputError(f"{path}: a recipe holds settings, as in `steps: 10`")

    values = dict(_flatten(known, recipe))
    if path.name == "config.yaml" and path.with_name("run.json").exists():
        values = replace_names(upgraded(values), functools.partial(_with_stored_file, path.with_name(FILES_FOLDER)))
    return _checked(known, values, where=f"{path}: ")


def _with_stored_file(folder: Path, name: str) -> str:
    """A run keeps the rows and texts that Python has handed in. Of other objects it has only the names."""
    file = folder / Path(name.removeprefix(PREFIX)).name
    return Given(file.name, file.read_bytes()) if file.is_file() else name


def _checked(known: KnownSettings, values: Mapping[str, Any], where: str = "") -> dict[str, Any]:
    """Refuses unknown names. A single item may stand for a list of one."""
    checked = {}
    for name, value in values.items():
        _require_known(known, name, where)
        is_single_item = isinstance(value, str) and name in known and known[name].is_repeatable
        checked[name] = [value] if is_single_item else value
    return checked


def _flatten(known: KnownSettings, section: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The items of nested sections, by dotted name. The value of a mapping setting stays whole."""
    for key, value in section.items():
        name = f"{prefix}{key}"
        is_mapping_setting = name in known and known[name].is_mapping
        is_section = any(other.startswith(f"{name}.") for other in known)
        if isinstance(value, dict) and not is_mapping_setting and (value or is_section):
            yield from _flatten(known, value, f"{name}.")
        else:
            yield name, value


def _plain_message(error: Exception) -> str:
    """A parser's error on one line, without Python's names for types."""
    message = str(error).replace("Parser key", "setting")
    message = re.sub(r"<class '(\w+)'>|typing\.Literal", r"\1", message)
    message = message.replace("Expected a ", "expected ")
    message = " ".join(message.split())[:MAX_ERROR_CHARS]
    if re.search(r"expected str\. Got value: -?\d", message):
        message += " Put the number in quotes."
    return message


def _instantiate(defaults: Any, values: Mapping[str, Any]) -> Any:
    """A dataclass like `defaults`, with the nested `values` in it."""
    fields: dict[str, Any] = {}
    for member in members(defaults):
        value = values[member.name]
        if dataclasses.is_dataclass(member.value):
            value = _instantiate(member.value, value)
        elif member.entry_class:
            value = [member.entry_class(**entry) for entry in value]

        if member.field.name == APPS_FIELD:
            fields.setdefault(APPS_FIELD, {})[member.name] = value
        else:
            fields[member.name] = value
    return type(defaults)(**fields)
