"""The model card of an export. It is made to be published, so it holds only what is known to be harmless."""

import re
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from agentrl.chat.loading import split_revision
from agentrl.config.config import Config, all_settings
from agentrl.config.settings import ADVANTAGES, LOSSES
from agentrl.episode import Json
from agentrl.runs.best import on_latest_tasks
from agentrl.runs.lineage import CARD_FILE, CARD_KEY, Trained, read_front_matter, stored_settings
from agentrl.runs.monitor.headline import headline_metrics
from agentrl.runs.records import read_info, read_metrics
from agentrl.system.files.reading import builtin_folder
from agentrl.system.secrets import redacted

MAX_LISTED_TOOLS = 50
_ALWAYS_SHOWN = ("env", "data", "steps", "batch", "group", "seed", "loss.name", "optim.lr", "lora.rank")
_OF_LEARNING = ("rollout", "curriculum", "reward", "loss", "critic", "optim", "lora", "warm_start", "template")
_PLAIN_WORDS = ("auto", "train", "heldout", "chatml", *LOSSES, *ADVANTAGES)
_HUB_NAME = re.compile(r"[\w-][\w.-]*/[\w.-]+(@[\w.-]+)?")

_USAGE = """```python
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(folder)
model = AutoModelForCausalLM.from_pretrained(folder)
prompt = tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True, return_tensors="pt")
prompt_ids = prompt["input_ids"][0]
output_ids = model.generate(**prompt, max_new_tokens=512)[0, len(prompt_ids) :]
message = tokenizer.parse_response(output_ids, prefix=prompt_ids, tools=tools)
```"""


def model_card(base: str | None, trained: Trained | None, tools: Sequence[Json], precision: str) -> str:
    """`base` is the model with which training began, and `precision` a sentence on the weights."""
    from agentrl.model.published import published_file

    base_card = read_front_matter(published_file(base, CARD_FILE) if base else None)
    fields: Json = {key: base_card[key] for key in ("license", "license_name", "license_link") if key in base_card}
    if base and _HUB_NAME.fullmatch(base) and not Path(base).is_dir():
        fields["base_model"] = split_revision(base)[0]
        origin = _code(base)
    elif CARD_KEY in base_card and "base_model" in base_card:  # an earlier export
        fields["base_model"] = base_card["base_model"]
        origin = f"a fine-tune of {_code(base_card['base_model'])}"
    else:
        origin = "a local model"
    fields |= {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["agentrl", "tool-use"]}
    if trained:
        fields[CARD_KEY] = {"run": read_info(trained.run).get("id"), "step": trained.step}

    licence = fields.get("license_name") or fields.get("license")
    lines = [
        f"---\n{yaml.safe_dump(fields, sort_keys=False)}---\n",
        "# A model trained with agentrl\n",
        f"It was trained from {origin}. {precision}\n",
        f"The base model's licence is {_code(licence)}.\n" if licence else "The base model's licence is not known.\n",
    ]
    if trained:
        lines += [*_results(trained), *_tools(tools), *_settings(trained.run)]
    lines += ["## Use\n", _USAGE]
    return redacted("\n".join(lines) + "\n")


def _results(trained: Trained) -> Iterator[str]:
    yield "## Held-out result\n"
    history = read_metrics(trained.run)
    evals = {line["step"]: line for line in on_latest_tasks(history)}
    if trained.step not in evals:
        yield "These weights were not evaluated.\n"
        return

    own = evals[trained.step]
    rows = {f"This model (step {trained.step})": headline_metrics(own)}
    if 0 in evals and trained.step:
        has_warm_start = any(line["phase"] == "warm_start" for line in history)
        rows = {"After the warm start" if has_warm_start else "Before the run": headline_metrics(evals[0])} | rows
    names = list(headline_metrics(own))
    tasks = "1 task" if own["rows"] == 1 else f"{own['rows']} tasks"
    yield f"On {tasks}, as the run measured it before the export.\n"
    yield _row(["", *names])
    yield _row(["---"] * (len(names) + 1))
    yield from (_row([label, *(row.get(name, "") for name in names)]) for label, row in rows.items())
    yield ""


def _tools(tools: Sequence[Json]) -> Iterator[str]:
    """Only names. A description or a default may tell of the machine that a tool ran on."""
    if not tools:
        return
    yield "## Tools\n"
    for tool in tools[:MAX_LISTED_TOOLS]:
        function = tool["function"]
        parameters = ", ".join((function.get("parameters") or {}).get("properties") or ())
        yield "- " + _code(f"{function['name']}({parameters})")
    if len(tools) > MAX_LISTED_TOOLS:
        yield "- and more"
    yield ""


def _settings(run: Path) -> Iterator[str]:
    stored = stored_settings(run)
    version = read_info(run).get("packages", {}).get("agentrl")
    yield "## Settings\n"
    yield f"The main ones{f' of agentrl {version}' if version else ''}, and those of learning that were changed.\n"
    yield "| Setting | Value |\n| --- | --- |"
    for setting in all_settings(Config()):
        value: Any = stored
        for key in setting.name.split("."):
            value = value.get(key, setting.value) if isinstance(value, Mapping) else setting.value
        is_changed = value != setting.value and setting.name.partition(".")[0] in _OF_LEARNING
        if setting.name in _ALWAYS_SHOWN or is_changed:
            yield _row([_code(setting.name), _public(value, typing.get_args(setting.field.type))])
    if stored.get("mix"):
        yield _row(["`mix`", ", ".join(_public(source["env"]) for source in stored["mix"])])
    yield ""


def _public(value: Any, choices: Sequence[Any] = ()) -> str:
    """Free text may be a path, an address, a command or a key. So it is shown only if it is one of our own words."""
    own_words = [*choices, *_PLAIN_WORDS, *(file.stem for file in builtin_folder("envs").glob("*.py"))]
    if value is None or isinstance(value, int | float) or value in own_words:
        return _code(str(value).lower().replace("none", "null") if not isinstance(value, str) else value)
    return "custom"


def _code(text: Any) -> str:
    return "`" + " ".join(str(text).replace("`", "'").split()) + "`"


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"
