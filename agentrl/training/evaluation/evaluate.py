"""Evaluates a model or a file of predictions on a task file, and compares it with a baseline."""

import contextlib
import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from agentrl.chat.loading import check_model_path
from agentrl.chat.syntaxes import SYNTAXES
from agentrl.config.config import Config
from agentrl.episode import Groups, Json, Task
from agentrl.errors import InputError
from agentrl.model.distributed import interrupts
from agentrl.rollout.failures import name_tasks
from agentrl.runs.episodes import encode
from agentrl.runs.folder import claiming
from agentrl.runs.monitor.metrics import term_means
from agentrl.runs.records import RESULTS_FILE
from agentrl.system.files.atomic import write_lines
from agentrl.training.evaluation.prediction_files import Predictions, read_predictions, stored_results
from agentrl.training.evaluation.predictions import judge_predictions, needs_tools
from agentrl.training.evaluation.report import build_report, compare
from agentrl.training.evaluation.verdicts import TaskResult, judge_groups
from agentrl.training.setup.environments import open_env_specs, open_env_tools
from agentrl.training.setup.sampling import open_api_runner, open_inference
from agentrl.training.setup.tasks import load_split

log = logging.getLogger(__name__)

REPORT_FILE = "report.json"
EPISODES_FILE = "episodes.jsonl"


@dataclass(frozen=True)
class EvalOptions:
    """What `agentrl eval` takes besides the settings of a run."""

    predictions: str | None = None  # a file to evaluate in place of the settings' model
    syntax: str = "hermes"  # of the calls in predicted text
    score_predictions: bool = False  # whether predictions are played through the environment, for a reward
    answers: str | None = None  # BFCL's possible_answer file for the data
    against: str | None = None  # the baseline: a model, a file of predictions, or earlier results or their folder
    samples: int = 1  # for each task; a single one is greedy
    out: str | None = None  # a new folder for the results and the report

    def __post_init__(self) -> None:
        if not isinstance(self.samples, int) or self.samples < 1:
            raise InputError(f"--samples must be at least 1, not {self.samples!r}")
        if self.syntax not in SYNTAXES:
            raise InputError(f"--syntax must be one of {', '.join(SYNTAXES)}, not {self.syntax}")


def run_evaluation(config: Config, options: EvalOptions) -> Json:
    """Returns the report on the tasks of `config.data`, and writes it and the results to `options.out`."""
    out = Path(options.out).expanduser() if options.out else None
    with claiming(out) if out else contextlib.nullcontext():
        all_tasks = load_split(config, config.sources()[""], config.data, "data", answers=options.answers)
        return interrupts.run(_evaluate(config, options, all_tasks, out))


async def _evaluate(config: Config, options: EvalOptions, all_tasks: Sequence[Task], out: Path | None) -> Json:
    task_ids = {task.id for task in all_tasks}
    tasks = all_tasks[: config.eval.limit]

    # The baseline may be refused, so it is read or checked before the long work.
    baseline = None
    if options.against:
        baseline = await _saved_baseline(options.against, config, options, tasks, task_ids)
        if baseline is None:
            check_model_path(options.against)

    if options.predictions:
        predictions = read_predictions(options.predictions, options.samples, task_ids)
        _warn_if_nothing_to_measure(tasks, options.score_predictions)
        results = await _judge_predictions(predictions, config, options, tasks)
        report = build_report(results, options.samples)
        report["missing"] = sum(task.id not in predictions for task in tasks)
        # A task without a prediction is judged on one empty sample.
        attempted = report["missing"] + sum(len(predictions.get(task.id, ())) for task in tasks)
    else:
        if config.api.url:
            groups = await _play_api_model(config, tasks, options.samples, out)
        else:
            groups = await _play_model(config.model, config, tasks, options.samples, out)
        if out:
            write_lines(out / EPISODES_FILE, encode(groups, None, "eval-0"))
        results = judge_groups(groups)
        report = build_report(results, options.samples) | term_means([each for group in groups for each in group])
        attempted = len(tasks) * options.samples
    report["dropped"] = attempted - sum(len(result.verdicts) for result in results)
    judged = {result.task.id for result in results}
    report["dropped_tasks"] = [task.id for task in tasks if task.id not in judged]
    if report["dropped_tasks"]:
        log.warning("Always dropped, and left out of the figures: %s.", name_tasks(report["dropped_tasks"]))

    if out:
        write_lines(out / RESULTS_FILE, (result.to_json() for result in results))
    if options.against:
        if baseline is None:
            baseline = judge_groups(await _play_model(options.against, config, tasks, options.samples, out))
        report["against"] = compare(results, baseline)
    if out:
        write_lines(out / REPORT_FILE, [report])
    return report


async def _saved_baseline(
    against: str, config: Config, options: EvalOptions, tasks: Sequence[Task], task_ids: set[str]
) -> list[TaskResult] | None:
    """The results in the file or results folder that `against` names. None if it is neither, and so names a model."""
    path = Path(against)
    if (path / RESULTS_FILE).is_file():
        path = path / RESULTS_FILE
    if not path.is_file():
        return None

    predictions = read_predictions(path, options.samples, task_ids)
    results = stored_results(tasks, predictions)
    if results:
        return results
    return await _judge_predictions(predictions, config, options, tasks)


def _warn_if_nothing_to_measure(tasks: Sequence[Task], has_rewards: bool) -> None:
    has_ground_truth = any(task.calls is not None or task.answers for task in tasks)
    if not has_ground_truth and not has_rewards:
        log.warning("No row states calls or answers. For a reward, name the environment with --env.")


async def _judge_predictions(
    predictions: Predictions, config: Config, options: EvalOptions, tasks: Sequence[Task]
) -> list[TaskResult]:
    if not options.score_predictions:
        with open_env_tools(config) if any(map(needs_tools, tasks)) else contextlib.nullcontext(()) as tools:
            schemas = [tool.schema() for tool in tools]
        return await judge_predictions(tasks, predictions, SYNTAXES[options.syntax], tools=schemas)
    with open_env_specs(config, samples=False) as env_specs:
        return await judge_predictions(tasks, predictions, SYNTAXES[options.syntax], env_specs, config.rollout)


async def _play_model(model: str, config: Config, tasks: Sequence[Task], samples: int, out: Path | None) -> Groups:
    """Loads the model, and plays each task `samples` times."""
    seed = f"eval/{config.seed}"
    async with open_inference(dataclasses.replace(config, model=model), tasks, logs=out) as inference:
        return await inference.runner.sample(inference.engine, tasks, samples, seed, greedy=samples == 1)


async def _play_api_model(config: Config, tasks: Sequence[Task], samples: int, out: Path | None) -> Groups:
    async with open_api_runner(config, out) as runner:
        return await runner.sample(tasks, samples, f"eval/{config.seed}", greedy=samples == 1)
