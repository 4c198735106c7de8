"""Writes settings.md, beside this file, from the dataclasses of settings."""

import re
from collections.abc import Sequence
from pathlib import Path

from agentrl.api.tinker_server.settings import ServeConfig
from agentrl.config.config import Config
from agentrl.config.help import SettingHelp, config_flag_text, describe
from agentrl.task_writer.settings import TasksConfig

PAGE = Path(__file__).with_name("settings.md")
COMMANDS = {"agentrl train": Config, "agentrl serve": ServeConfig, "agentrl tasks": TasksConfig}
INTRODUCTION = """\
# Settings

<!-- Generated from the code. Edit the help texts there, then run: python docs/reference/generate_settings.py -->

This page lists every setting of [`agentrl train`](#agentrl-train), [`agentrl serve`](#agentrl-serve) and
[`agentrl tasks`](#agentrl-tasks). Give a setting as a flag, or as a key in a YAML file, which is called a recipe:

```sh
agentrl train --config my_recipe.yaml --optim.lr 1e-4
```

```yaml
# my_recipe.yaml
steps: 50
optim:
  lr: 2.0e-4      # the flag above wins
reward:
  weights: {answer: 2}
```

- A flag wins over the recipe, and the recipe over the default.
- A `bool` takes `true` or `false`. `null` unsets a setting whose type allows it.
- On the command line, a list or a mapping is written in YAML, as in `'[a, b]'`, unless its flag can be repeated.
- An unknown setting, a repeated key and a value out of range are refused.
- Relative paths are read from the working folder, also in a recipe."""


def mark_code(text: str) -> str:
    """Puts backticks around the flags in a help text."""
    return re.sub(r"'\[.*\]'|--\w+(?:\.\w+)*", r"`\g<0>`", text)


def table(settings: Sequence[SettingHelp], heading: str, prefix: str) -> str:
    rows = [f"| {heading} | Type | Default | Range | Meaning |", "|---|---|---|---|---|"]
    for setting in settings:
        type_text = setting.type.replace(",", ", ")
        cells = [f"`{prefix}{setting.name}`", type_text, f"`{setting.default}`", setting.range, mark_code(setting.text)]
        rows.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    return "\n".join(rows)


def render() -> str:
    """The text of the page."""
    blocks = [INTRODUCTION]
    for command, kind in COMMANDS.items():
        blocks.append(f"## {command}")
        blocks.append(f"`--config`: {config_flag_text(kind)}")
        for section in describe(kind()):
            if section.name:
                blocks.append(f"### {section.name}")
            blocks.append(mark_code(section.text))
            blocks.append(table(section.settings, "Flag", prefix="--"))
            for setting in section.settings:
                if setting.entry_keys:
                    blocks.append(f"Each entry of `{setting.name}`:")
                    blocks.append(table(setting.entry_keys, "Key", prefix=""))
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
