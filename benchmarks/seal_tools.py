"""RL and its control, SFT, on tasks made from Seal-Tools, which shares no request with BFCL.

Both are scored on a tuning split. leaderboard.py then scores their last models on BFCL. The last line is JSON.
docs/reference/results.md has the method. Run it again to go on. Other flags are settings for every run.
"""

import argparse
import json
import random
import re
from collections import defaultdict
from collections.abc import Mapping, Set
from pathlib import Path

from leaderboard import DATA, PUBLISHED, read_lines
from trials import Benchmark, Trial

from agentrl.config.config import Config
from agentrl.data.loose_schemas import repair_tool
from agentrl.data.native import task_to_row
from agentrl.episode import Call, Json
from agentrl.report.replay.export_data import training_groups
from agentrl.system.files.atomic import write_lines
from agentrl.tools.schemas import call_error

SPLITS = ("dev", "test_in_domain", "test_out_domain")
TUNING_TASKS = 96
STEPS = 10  # as many as fit in an hour
MOST_TOOLS = 4  # that distractors fill a task up to
REFUSAL = "None of my tools can do that."  # what SFT learns to say. RL is paid for any reply without a call.


class Catalogue:
    """Seal-Tools' tools, without those that are `banned`."""

    def __init__(self, path: Path, banned: Set[str]) -> None:
        self.schemas: dict[str, Json] = {}
        self._fields: dict[str, str] = {}
        self._by_field = defaultdict(list)
        for tool in read_lines(path):
            if (name := tool["api_name"]) not in banned:
                self.schemas[name] = _schema(tool)
                self._fields[name] = tool["field"].split("/")[0]
                self._by_field[self._fields[name]].append(name)

    def distractors(self, needed: Set[str]) -> list[str]:
        """Tools of the same fields. One whose name shares a word beyond the verb might fit too, and is left out."""
        taken = set().union(*map(_words, needed))
        related = {name for own in needed for name in self._by_field[self._fields[own]]}
        return sorted(name for name in related - needed if not _words(name) & taken)

    def is_sound(self, row: Json) -> bool:
        """Whether the calls fit their schemas, and the request states every argument, so that none is a result."""
        return all(
            call.name in self.schemas
            and not call_error(call, [self.schemas[call.name]])
            and all(isinstance(value, bool) or str(value) in row["query"] for value in call.arguments.values())
            for call in _calls(row)
        )


def _schema(tool: Json) -> Json:
    """A parameter keeps its type and description. The few other keys are not all JSON Schema."""
    properties = {
        name: {key: parameter[key] for key in ("type", "description") if key in parameter}
        for name, parameter in tool["parameters"].items()
    }
    parameters = {"type": "object", "properties": properties, "required": tool["required"]}
    function = {"name": tool["api_name"], "description": tool["api_description"], "parameters": parameters}
    return {"type": "function", "function": repair_tool(function)}


def _words(name: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)[1:]}


def _calls(row: Json) -> list[Call]:
    return [Call(call["api"], call["parameters"]) for call in row["calling"]]


def make_task(row: Json, catalogue: Catalogue, fits: bool, rng: random.Random) -> Json:
    """The request with its tools among distractors or, unless it `fits`, with distractors alone."""
    calls = _calls(row) if fits else []
    offered = sorted({call.name for call in calls})
    others = catalogue.distractors({call.name for call in _calls(row)})
    count = rng.randint(0, max(MOST_TOOLS - len(offered), 0)) if fits else rng.randint(1, 2)
    offered += rng.sample(others, min(count, len(others)))
    rng.shuffle(offered)
    return {
        "id": row["id"],
        "messages": [{"role": "user", "content": row["query"]}],
        "tools": [catalogue.schemas[name] for name in offered],
        "calls": [{"name": call.name, "arguments": call.arguments} for call in calls],
        "single_turn": True,
    } | ({} if fits else {"reply": REFUSAL})


def make_tasks(source: Path) -> Mapping[str, list[Json]]:
    """A quarter need one call, a half several, and a quarter none."""
    in_bfcl = [row for category in PUBLISHED for row in read_lines(DATA / f"BFCL_v4_{category}.json")]
    catalogue = Catalogue(source / "tool.jsonl", {function["name"] for row in in_bfcl for function in row["function"]})
    by_query = {row["query"]: row for split in SPLITS for row in read_lines(source / f"{split}.jsonl")}
    rows = list(filter(catalogue.is_sound, by_query.values()))
    rng = random.Random(0)
    rng.shuffle(rows)

    single = [row for row in rows if len(row["calling"]) == 1]
    several = [row for row in rows if len(row["calling"]) > 1][: len(single)]
    tasks = [make_task(row, catalogue, bool(index % 2), rng) for index, row in enumerate(single)]
    tasks += [make_task(row, catalogue, True, rng) for row in several]
    tasks = [task for task in tasks if task["tools"]]
    rng.shuffle(tasks)
    return {"train": tasks[TUNING_TASKS:], "tuning": tasks[:TUNING_TASKS]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("source", type=Path, help=f"a folder with Seal-Tools' tool.jsonl, and {', '.join(SPLITS)}")
    parser.add_argument("--model", default=Config.model)
    parser.add_argument("--out", type=Path, default=Path("runs/seal"))
    args, settings = parser.parse_known_args()

    out = args.out.resolve()
    benchmark = Benchmark("tools", str(out / "train.jsonl"), str(out / "tuning.jsonl"), steps=STEPS)
    trial = Trial(benchmark, out, settings, args.model)
    trial.claim_folder()
    for split, tasks in make_tasks(args.source).items():
        write_lines(out / f"{split}.jsonl", tasks)

    rl = trial.train("rl")
    seen = [task_to_row(group.episodes[0].task) for group in training_groups(rl, None)]
    write_lines(out / "sft.jsonl", seen)
    sft = trial.imitate("sft", out / "sft.jsonl", len(seen))

    tuning = {"start": trial.evaluate("start", trial.model)["accuracy"]}
    tuning |= {run.name: trial.evaluate(run.name, run / "model", against="start")["accuracy"] for run in (rl, sft)}
    print(json.dumps({"tuning": tuning, "models": {run.name: str(run / "model") for run in (rl, sft)}}))


if __name__ == "__main__":
    main()
