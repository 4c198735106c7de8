"""Reads settings from their defaults, a YAML recipe and flags. Flags win over the recipe, and it over the defaults."""

import argparse
import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jsonargparse

from agentrl.config.config import APPS_FIELD, Config, Setting, all_settings, members
from agentrl.config.help import format_help
from agentrl.config.upgrade import upgraded
from agentrl.errors import InputError, suggest
from agentrl.system.files import strict_yaml
from agentrl.system.files.reading import builtin_folder, locate, read_text

ConfigT = TypeVar("ConfigT")
KnownSettings = Mapping[str, Setting]  # by dotted name, each with its default as its value

MAX_ERROR_CHARS = 300
COMPARED_GROUP = 8  # the default group where rollouts are compared, and no group grows


def parse_config(flags: Sequence[str], prog: str = "agentrl train", base: Path | None = None) -> Config:
    """The settings of a run. `base` is a stored run's config.yaml, whose values take the place of the defaults."""
    config = parse_settings(Config, flags, prog, base)
    if base or config.advantage == "best" or is_given("group", flags):
        return config
    return dataclasses.replace(config, group=COMPARED_GROUP)


def is_given(name: str, flags: Sequence[str]) -> bool:
    """Whether a flag or the recipe sets this setting of a run, even if to its default."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config")
    parser.add_argument(f"--{name}", dest="value")
    options, _ = parser.parse_known_args(flags)
    if options.value is not None or not options.config:
        return options.value is not None
    known = {setting.name: setting for setting in all_settings(Config())}
    return name in _read_recipe(known, _locate_recipe(options.config))


def _locate_recipe(name: str) -> Path:
    return locate(name, builtin_folder("trainer"), ".yaml", "--config")


def parse_settings(kind: type[ConfigT], flags: Sequence[str], prog: str, base: Path | None = None) -> ConfigT:
    """Fills a dataclass of settings, `kind`, from the flags of the command `prog`. `--help` prints help and exits."""
    if "--help" in flags or "-h" in flags:
        print(format_help(kind, prog), end="")
        raise SystemExit(0)

    defaults = kind()
    known = {setting.name: setting for setting in all_settings(defaults)}
    try:
        values = _parse_values(known, _complete_switches(known, flags), base)
    except (argparse.ArgumentError, jsonargparse.ArgumentError) as error:
        raise InputError(_plain_message(error)) from None
    return _instantiate(defaults, values)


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


def _parse_values(known: KnownSettings, flags: Sequence[str], base: Path | None) -> dict[str, Any]:
    """The value of every setting, checked against its type and nested by section."""
    # These flags are taken out first: the others win over --config wherever it stands, and repeated ones add up.
    repeatable = [name for name, setting in known.items() if setting.is_repeatable]
    first_pass = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    first_pass.add_argument("--config")
    for name in repeatable:
        first_pass.add_argument(f"--{name}", action="append")
    first_options, other_flags = first_pass.parse_known_args(flags)

    for flag in other_flags:
        if flag.startswith("--") and " " in flag.partition("=")[0]:
            raise InputError(f"{flag!r} is not a flag. A list of flags is written as '[--name, \"value\"]'.")
        if flag.startswith("--"):
            _require_known(known, flag.removeprefix("--").partition("=")[0])

    values = {}
    if base:
        values.update(_read_recipe(known, base))
    if first_options.config:
        values.update(_read_recipe(known, _locate_recipe(first_options.config)))
    for name in repeatable:
        items = getattr(first_options, name)
        if items:
            values[name] = items

    parser = jsonargparse.ArgumentParser(add_help=False, exit_on_error=False)
    for name, setting in known.items():
        parser.add_argument(f"--{name}", type=setting.field.type, default=setting.value)
    return parser.parse_args(other_flags, namespace=parser.parse_object(values)).as_dict()


def _require_known(known: KnownSettings, name: str, where: str = "") -> None:
    """Raises InputError unless `name` is a setting, or a key in a mapping setting."""
    if name in known:
        return
    if any(setting.is_mapping and name.startswith(f"{setting.name}.") for setting in known.values()):
        return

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

    named = dict(_flatten(known, recipe))
    if path.name == "config.yaml" and path.with_name("run.json").exists():
        named = upgraded(named)

    values = {}
    for name, value in named.items():
        _require_known(known, name, where=f"{path}: ")
        if isinstance(value, str) and name in known and known[name].is_repeatable:
            value = [value]
        values[name] = value
    return values


def _flatten(known: KnownSettings, section: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The items of nested sections, by dotted name. The value of a mapping setting stays whole."""
    for key, value in section.items():
        name = f"{prefix}{key}"
        is_mapping_setting = name in known and known[name].is_mapping
        if isinstance(value, dict) and not is_mapping_setting:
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
