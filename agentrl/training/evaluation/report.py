"""Turns verdicts into figures: those of report.json, and those that a training run logs for its held-out tasks."""

from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean

from agentrl.episode import Episode, Json, StopReason, Task
from agentrl.errors import InputError
from agentrl.runs.monitor.metrics import success_metrics, term_means
from agentrl.training.evaluation.statistics import paired_test, pass_at_k, wilson_interval
from agentrl.training.evaluation.verdicts import TaskResult, Verdict, judge_groups

MAX_MISTAKES = 10

# Reads one value from a sample's verdict. None means that the metric does not apply to the sample.
Metric = Callable[[Task, Verdict], float | None]


def _accuracy(task: Task, verdict: Verdict) -> bool | None:
    if task.calls is None and not task.answers and "success" not in verdict:
        return None
    return verdict["correct"]


def _argument_accuracy(task: Task, verdict: Verdict) -> bool | None:
    """Only where calls are expected and the right tools were called."""
    if not task.calls or not verdict["names_correct"]:
        return None
    return verdict["calls_correct"]


def _has_malformed_call(task: Task, verdict: Verdict) -> bool:
    return any("error" in call for call in verdict["calls"])


def _has_needless_call(task: Task, verdict: Verdict) -> bool | None:
    """Only where the task states that no call is right."""
    if task.calls != ():
        return None
    return bool(verdict["calls"])


RATES: dict[str, Metric] = {
    "accuracy": _accuracy,
    "answer_accuracy": lambda task, verdict: verdict["answer_correct"],
    "call_accuracy": lambda task, verdict: verdict["calls_correct"],
    "name_accuracy": lambda task, verdict: verdict["names_correct"],
    "argument_accuracy": _argument_accuracy,
    "malformed_rate": _has_malformed_call,
    "needless_call_rate": _has_needless_call,
    "unfinished": lambda task, verdict: verdict["stop"] != StopReason.DONE,
}
_METRICS: dict[str, Metric] = {**RATES, "reward": lambda task, verdict: verdict["reward"]}


def sample_value(metric: str, task: Task, verdict: Verdict) -> float | None:
    """One sample's value of a rate or of the reward, or None if that does not apply to it."""
    return _METRICS[metric](task, verdict)


def mean_metrics(results: Sequence[TaskResult]) -> Json:
    """The number of tasks, each rate's mean over tasks, and the mean reward over samples."""
    metrics: Json = {"rows": len(results)}
    for rate in RATES:
        metrics[rate] = _mean(_task_means(results, rate))

    rewards = []
    for result in results:
        rewards += _sample_values(result, "reward")
    metrics["reward"] = _mean(rewards)
    return metrics


def held_out_metrics(groups: Sequence[Sequence[Episode]]) -> Json:
    """The figures of an `eval` line of a run's metrics.jsonl: over all tasks, then for each environment of a mix."""
    results = judge_groups(groups)
    metrics = mean_metrics(results)
    metrics["dropped"] = len(groups) - len(results)
    episodes = [episode for group in groups for episode in group]
    metrics |= success_metrics(episodes) | term_means(episodes)

    envs = {result.task.env for result in results if result.task.env}
    for env in sorted(envs):
        env_results = [result for result in results if result.task.env == env]
        for name, value in mean_metrics(env_results).items():
            metrics[f"env/{env}/{name}"] = value
    return metrics


def build_report(results: Sequence[TaskResult], samples: int = 1) -> Json:
    """The means and pass@k with their 95% intervals, the figures for each tool, and the commonest mistakes."""
    report = mean_metrics(results)
    per_task = {rate: _task_means(results, rate) for rate in RATES}

    powers_of_two = [2**exponent for exponent in range(samples.bit_length())]
    for k in sorted({*powers_of_two, samples}):
        chances = _pass_chances(results, k)
        per_task[f"pass@{k}"] = chances
        report[f"pass@{k}"] = _mean(chances)

    report["intervals"] = {name: wilson_interval(values) for name, values in per_task.items()}
    report["counts"] = {name: len(values) for name, values in per_task.items()}
    report["tools"] = _tool_metrics(results)
    report["mistakes"] = _commonest_mistakes(results)
    return report


def compare(results: Sequence[TaskResult], baseline: Sequence[TaskResult]) -> Json:
    """A paired test of the accuracies and the reward, on the tasks that both sides have."""
    baseline_by_id = {result.task.id: result for result in baseline}
    shared = [result for result in results if result.task.id in baseline_by_id]

    comparison: Json = {}
    for metric in ("accuracy", "answer_accuracy", "call_accuracy", "reward"):
        scores = []
        baseline_scores = []
        for result in shared:
            values = _sample_values(result, metric)
            baseline_values = _sample_values(baseline_by_id[result.task.id], metric)
            if values and baseline_values:
                scores.append(fmean(values))
                baseline_scores.append(fmean(baseline_values))
        if scores:
            comparison[metric] = {
                "rows": len(scores),
                "this": fmean(scores),
                "other": fmean(baseline_scores),
                **paired_test(scores, baseline_scores, are_rates=metric in RATES),
            }

    if not comparison:
        raise InputError("against: the two have no row in common that states calls or answers, or has a reward")
    return comparison


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None


def _sample_values(result: TaskResult, metric: str) -> list[float]:
    """The metric for each of a task's samples to which it applies."""
    values = [sample_value(metric, result.task, verdict) for verdict in result.verdicts]
    return [value for value in values if value is not None]


def _task_means(results: Sequence[TaskResult], metric: str) -> list[float]:
    """The metric's mean over samples, for each task to which it applies."""
    means = []
    for result in results:
        values = _sample_values(result, metric)
        if values:
            means.append(fmean(values))
    return means


def _pass_chances(results: Sequence[TaskResult], k: int) -> list[float]:
    """pass@k for each task that has at least k samples that are known to be right or wrong."""
    chances = []
    for result in results:
        known = _sample_values(result, "accuracy")
        if len(known) >= k:
            chances.append(pass_at_k(k, len(known), int(sum(known))))
    return chances


def _tool_metrics(results: Sequence[TaskResult]) -> Json:
    """The accuracies of the tasks that expect each tool. The tool with the most tasks comes first."""
    by_tool: dict[str, list[TaskResult]] = {}
    for result in results:
        expected_tools = {call.name for call in result.task.calls or ()}
        for tool in expected_tools:
            by_tool.setdefault(tool, []).append(result)

    metrics: Json = {}
    for tool in sorted(by_tool, key=lambda name: (-len(by_tool[name]), name)):
        tool_results = by_tool[tool]
        call_accuracies = _task_means(tool_results, "call_accuracy")
        metrics[tool] = {
            "rows": len(tool_results),
            "name_accuracy": _mean(_task_means(tool_results, "name_accuracy")),
            "call_accuracy": _mean(call_accuracies),
            "answer_accuracy": _mean(_task_means(tool_results, "answer_accuracy")),
            "interval": wilson_interval(call_accuracies),
        }
    return metrics


def _commonest_mistakes(results: Sequence[TaskResult]) -> list[Json]:
    counts: Counter[str] = Counter()
    for result in results:
        for verdict in result.verdicts:
            counts.update(verdict["mistakes"])
    return [{"mistake": mistake, "count": count} for mistake, count in counts.most_common(MAX_MISTAKES)]
