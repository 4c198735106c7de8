"""Training and evaluation from Python. Keywords are the settings, with a dict for a section."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal, overload

from agentrl.config.config import Config
from agentrl.config.parsing import parse_evaluation, parse_run
from agentrl.episode import Json
from agentrl.errors import InputError
from agentrl.report.stored_run import Run
from agentrl.runs.monitor.safe_text import printable
from agentrl.training import background
from agentrl.training.dry_run import dry_run
from agentrl.training.evaluation.evaluate import EvalOptions, run_evaluation
from agentrl.training.keywords import recipe_from
from agentrl.training.on_ray import train_on_ray_apart
from agentrl.training.run import run_training

EVAL_OPTIONS = ("predictions", "syntax", "answers", "against", "samples", "out")


@overload
def train(*, dry_run: Literal[True], **settings: Any) -> None: ...
@overload
def train(**settings: Any) -> Run: ...
def train(**settings: Any) -> Run | None:
    """Trains a model, as `agentrl train` does, and returns the run.

        run = agentrl.train(tools=[stock], data=rows, eval={"data": held_out}, out="runs/first")

    Where a setting names a file or a function, it also takes the object: functions as `tools`, `reward.functions`
    and `agent.run`, a class as `env`, and rows as `data`. `config` names a recipe, which the keywords win over.

    Bad input raises `InputError`, and a run that fails `RunError`. An interrupt saves the run, and is then raised.
    """
    with _short_traceback():
        return background.call(partial(_train, parse_run(keywords=recipe_from(settings))))


@overload
async def train_async(*, dry_run: Literal[True], **settings: Any) -> None: ...
@overload
async def train_async(**settings: Any) -> Run: ...
async def train_async(**settings: Any) -> Run | None:
    """`train`, without blocking the event loop. Your async functions run in that loop. Cancelling it saves the run."""
    with _short_traceback():
        config = parse_run(keywords=recipe_from(settings, asyncio.get_running_loop()))
        return await background.call_async(partial(_train, config))


def evaluate(**settings: Any) -> Json:
    """Measures a `model` or `predictions` on `data`, and returns what `agentrl eval --json` prints.

    It takes the keywords of `train`, and `against`, `samples`, `answers`, `syntax` and `out` as the command does.
    """
    with _short_traceback():
        return background.call(_evaluation(recipe_from(settings)))


async def evaluate_async(**settings: Any) -> Json:
    """`evaluate`, without blocking the event loop. Your async functions run in that loop."""
    with _short_traceback():
        return await background.call_async(_evaluation(recipe_from(settings, asyncio.get_running_loop())))


@contextlib.contextmanager
def _short_traceback() -> Iterator[None]:
    """The message of bad input says it all, and a notebook would put dozens of our frames above it."""
    try:
        yield
    except InputError as error:
        raise InputError(str(error)) from None


def _train(config: Config) -> Run | None:
    if config.dry_run:
        print(printable(dry_run(config)))
        return None
    if config.parallel.launcher == "ray":
        return Run(train_on_ray_apart(config))
    return Run(run_training(config).path)


def _evaluation(values: dict[str, Any]) -> Callable[[], Json]:
    if ("model" in values) == ("predictions" in values):
        raise InputError("pass either model or predictions")
    options = {name: values.pop(name) for name in EVAL_OPTIONS if name in values}
    if "eval.data" in values or "data" in (values.get("eval") or {}):  # these are a run's keywords, and data trained it
        values.pop("data", None)
    return partial(
        run_evaluation, parse_evaluation(keywords=values), EvalOptions(**options, score_predictions="env" in values)
    )
