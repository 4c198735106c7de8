"""Describes the settings, for `--help` and for docs/reference/settings.md."""

import argparse
import dataclasses
import json
import math
import textwrap
import types
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import docstring_parser

from agentrl.config.config import Config, Setting, members
from agentrl.config.settings import ValueRange
from agentrl.system.files.reading import builtin_folder

# `agentrl train --help` shows these first.
COMMON_SETTINGS = (
    "env",
    "env_args",
    "agent.run",
    "model",
    "data",
    "eval.data",
    "tools",
    "engine",
    "out",
    "resume",
    "dry_run",
    "steps",
    "batch",
    "group",
    "loss.name",
    "optim.lr",
    "lora.rank",
    "warm_start.steps",
    "rollout.max_new_tokens",
    "track",
    "debug",
)
TRAIN_INTRODUCTION = """\
Train a model on an environment. The common settings come first, then the others by section.

examples:
  agentrl train --env tools
  agentrl train --config grpo --data tasks.jsonl --tools my_tools.py --out runs/first
  agentrl train --resume --out runs/first --steps 100"""
LINE_WIDTH = 76  # of the paragraphs that argparse does not wrap


@dataclass(frozen=True)
class SettingHelp:
    """One setting, in words."""

    name: str
    type: str
    default: str
    range: str  # empty if it has none
    text: str
    placeholder: str  # stands for the value after the flag
    entry_keys: Sequence["SettingHelp"]  # for a list such as `mix`, the keys of an entry


@dataclass(frozen=True)
class SectionHelp:
    """One section of settings, in words."""

    name: str  # empty for the settings that are in no section
    text: str
    settings: Sequence[SettingHelp]


def describe(config: Any, name: str = "") -> list[SectionHelp]:
    """The help for a dataclass of settings, followed by that for each of its sections."""
    prefix = f"{name}." if name else ""
    texts = _field_docstrings(type(config))
    settings = []
    sections = []
    for member in members(config):
        if dataclasses.is_dataclass(member.value):
            sections += describe(member.value, prefix + member.name)
        else:
            settings.append(_describe_setting(member._replace(name=prefix + member.name), texts[member.name]))
    return [SectionHelp(name, _one_line(config.__doc__), settings), *sections]


def _one_line(text: str | None) -> str:
    return " ".join((text or "").split())


def _field_docstrings(kind: type) -> dict[str, str]:
    """The string below each field in the source of a dataclass and of its bases."""
    texts: dict[str, str] = {}
    for owner in filter(dataclasses.is_dataclass, reversed(kind.__mro__)):
        docstring = docstring_parser.parse_from_object(owner, docstring_parser.DocstringStyle.REST)
        texts |= {field.arg_name: _one_line(field.description) for field in docstring.params}
    return texts


def _describe_setting(setting: Setting, text: str) -> SettingHelp:
    entry_keys = []
    if setting.entry_class:
        entry_keys = _describe_entry(setting.entry_class)
        text += f" An entry has the keys {', '.join(key.name for key in entry_keys)}."
    if setting.is_repeatable:
        text += " The flag can be repeated."
    if setting.is_mapping:
        text += f" Set one entry with --{setting.name}.NAME VALUE."

    return SettingHelp(
        name=setting.name,
        type=_type_text(setting.field.type),
        default=_value_text(setting.value),
        range=_range_text(setting.bounds) if setting.bounds else "",
        text=text,
        placeholder=_placeholder(setting),
        entry_keys=entry_keys,
    )


def _describe_entry(entry_class: type) -> list[SettingHelp]:
    texts = _field_docstrings(entry_class)
    keys = []
    for spec in dataclasses.fields(entry_class):
        default = spec.default if spec.default_factory is dataclasses.MISSING else spec.default_factory()
        key = _describe_setting(Setting(spec.name, spec, default), texts[spec.name])
        keys.append(dataclasses.replace(key, text=texts[spec.name]))  # without the advice on flags: a key has none
    return keys


def _type_text(annotation: Any) -> str:
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin is Literal:
        return "{" + ",".join(arguments) + "}"
    if origin in (types.UnionType, typing.Union):
        return " or ".join(_type_text(argument) for argument in arguments)
    if origin is list:
        return f"list of {_type_text(arguments[0])}"
    if annotation is dict:
        return "mapping"
    if origin is dict:
        return f"mapping to {_type_text(arguments[1])}"
    if dataclasses.is_dataclass(annotation):
        return "entries"
    if annotation is types.NoneType:
        return "null"
    return annotation.__name__


def _placeholder(setting: Setting) -> str:
    annotation = setting.field.type
    is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
    if is_union or setting.is_repeatable:
        annotation = typing.get_args(annotation)[0]

    if annotation is bool:
        return "[{true,false}]" if setting.is_switch else "{true,false}"
    if typing.get_origin(annotation) is Literal:
        return _type_text(annotation)
    return _type_text(annotation).split()[0].upper()


def _value_text(value: Any) -> str:
    if value is dataclasses.MISSING:
        return "required"
    return value if isinstance(value, str) else json.dumps(value)


def _range_text(bounds: ValueRange) -> str:
    if bounds.least is not None and bounds.most < math.inf:
        return f"{bounds.least} to {bounds.most}"

    limits = []
    if bounds.least is not None:
        limits.append(f"at least {bounds.least}")
    if bounds.above is not None:
        limits.append(f"above {bounds.above}")
    if bounds.most < math.inf:
        limits.append(f"at most {bounds.most}")
    return ", ".join(limits)


def config_flag_text(kind: type) -> str:
    """The help for `--config`, which is a flag but no setting."""
    text = "A recipe: a YAML file of settings. Other flags win over it."
    if kind is Config:
        recipes = sorted(path.stem for path in builtin_folder("trainer").glob("*.yaml"))
        text += f" Built-in recipes go by name: {', '.join(recipes)}."
    return text


def format_help(kind: type, prog: str) -> str:
    """The text of `--help`, for the command `prog` whose settings are the dataclass `kind`."""
    sections = describe(kind())
    is_train = kind is Config
    common_names = COMMON_SETTINGS if is_train else ()

    # This parser only lays the text out.
    parser = argparse.ArgumentParser(
        prog=prog,
        usage="%(prog)s [--config RECIPE|FILE] [--SETTING VALUE ...]",
        description=TRAIN_INTRODUCTION if is_train else None,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
    )
    common = parser.add_argument_group("common settings" if is_train else "options")
    common.add_argument("-h", "--help", action="help", help="Show this help and exit.")
    common.add_argument("--config", metavar="RECIPE|FILE", help=config_flag_text(kind))
    by_name = {}
    for section in sections:
        by_name.update({setting.name: setting for setting in section.settings})
    for name in common_names:
        _add_flag(common, by_name[name])

    for section in sections:
        group = parser.add_argument_group(section.name or "general", textwrap.fill(section.text, LINE_WIDTH))
        for setting in section.settings:
            if setting.name not in common_names:
                _add_flag(group, setting)
    return parser.format_help()


def _add_flag(group: argparse._ArgumentGroup, setting: SettingHelp) -> None:
    facts = f"default: {setting.default}"
    if setting.range:
        facts += f"; range: {setting.range}"
    text = f"{setting.text} ({facts})".replace("%", "%%")  # argparse takes a help text for a format string
    group.add_argument(f"--{setting.name}", metavar=setting.placeholder, help=text)
