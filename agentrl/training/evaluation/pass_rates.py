"""Chooses tasks by how often a model solved them. One that is always or never solved gives RL no signal."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from agentrl.data.rows import read_rows
from agentrl.episode import Task
from agentrl.errors import InputError
from agentrl.training.evaluation.evaluate import RESULTS_FILE
from agentrl.training.evaluation.verdicts import fingerprint

log = logging.getLogger(__name__)


class PassRate(NamedTuple):
    task: str | None  # its fingerprint
    rate: float | None  # None if nothing could tell right from wrong
    samples: int


def read_pass_rates(results: Path) -> dict[str, PassRate]:
    """By task id, from the folder of an `agentrl eval --out` or from its results.jsonl."""
    path = results / RESULTS_FILE if results.is_dir() else results
    if not path.is_file():
        raise InputError(f"results: there is no {path}. It is what agentrl eval --samples 8 --out DIR writes.")

    rates = {}
    for location, line in read_rows(path):
        try:
            verdicts = [sample["correct"] for sample in line.get("samples", [line])]
            known = [bool(correct) for correct in verdicts if correct is not None]
            rates[str(line["id"])] = PassRate(line.get("task"), fmean(known) if known else None, len(known))
        except (AttributeError, LookupError, TypeError):
            raise InputError(f"{location}: this is no result of agentrl eval") from None

    most_samples = max((entry.samples for entry in rates.values()), default=0)
    if not most_samples:
        raise InputError(f"results: {path} has no verdicts. Its tasks need answers or calls, or a notion of success.")
    if most_samples == 1:
        log.warning("Each task was played once, so its pass rate is 0 or 1. Evaluate with --samples 8.")
    return rates


def tasks_in_range(tasks: Iterable[Task], rates: dict[str, PassRate], least: float, most: float) -> Iterator[Task]:
    """The tasks whose pass rate is from `least` to `most`, both included. It logs what became of the others."""
    counts: Counter[str] = Counter()
    for task in tasks:
        result = rates.get(task.id)
        without_answers = dataclasses.replace(task, answers=())  # as an environment that judges by itself has it
        if result and result.task not in (None, fingerprint(task), fingerprint(without_answers)):
            raise InputError(
                f"results: their row {task.id} was another task, so they are results on other data. If the evaluation "
                "had --columns flags, pass the same ones."
            )

        if result is None or result.rate is None:
            counts["without a result"] += 1
        elif result.rate < least:
            counts["below"] += 1
        elif result.rate > most:
            counts["above"] += 1
        else:
            counts["kept"] += 1
            yield task

    left_out = ", ".join(f"{counts[name]} {name}" for name in ("below", "above", "without a result"))
    if not counts["kept"]:
        raise InputError(f"no task has a pass rate from {least:g} to {most:g}: {left_out}.")
    log.info("Kept %d of %d tasks. Left out: %s.", counts["kept"], counts.total(), left_out)
