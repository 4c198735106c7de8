"""Signs in the metrics that a run is going wrong, each with its likely cause.

A check is a function that takes the `MetricHistory` and returns a warning, or None. To add one, write that function
and list it in `CHECKS`.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from agentrl.episode import Json
from agentrl.runs.best import accuracy, comparable_evals, has_accuracy

WINDOW = 3  # steps that are averaged, so that one odd batch is no trend

# The log-prob gap between sampler and trainer.
MAX_GAP = 1e-3  # in fp32, on the worst token
MAX_MEAN_GAP = 0.05  # in half precision, where single tokens differ by far more with nothing wrong
MAX_GAP_GROWTH = 5  # times the mean gap at the start

MAX_EQUAL_REWARD_SHARE = 0.75
MAX_UNSOLVED_SHARE = 0.5
MIN_ENTROPY_RATIO = 0.25  # to the entropy at the start
MAX_ENTROPY_RATIO = 3  # an explosion is over this, and also over the next
MAX_ENTROPY_RISE = 1.0  # in nats
SOLVED_SUCCESS = 0.85
OUT_OF_REACH_SUCCESS = 0.1
MAX_UNFINISHED_SHARE = 0.75
MAX_UNFINISHED_RISE = 0.15
MAX_CLIPPED_SHARE = 0.25

# A fall in held-out accuracy counts if it is over both of these.
MAX_ACCURACY_FALL = 0.02
MAX_ACCURACY_FALL_IN_STANDARD_ERRORS = 1.5

_GAP_CAUSES = (
    "Likely causes: the server runs in another precision or is quantised; it has stale weights or a stale cache; or "
    "it changes the log-probs, by a penalty or by leaving out the temperature."
)


NO_SUCCESS_ADVICE = (
    "Read a few episodes with agentrl replay, to see that the task can be done and that the checker is right. Then say "
    "how in one sentence, as --curriculum.hint TEXT or as each row's hint. Or give demonstrations as --warm_start.data."
)


class Trend(NamedTuple):
    """A metric's mean over the first WINDOW training steps, and over the latest WINDOW."""

    start: float
    now: float


@dataclass(frozen=True)
class MetricHistory:
    """What a check looks at: the lines of metrics.jsonl so far, and the precision that the run computes in."""

    lines: Sequence[Json]
    half_precision: bool

    @property
    def last(self) -> Json:
        """The line that was just recorded."""
        return self.lines[-1]

    def recent(self, metric: str) -> list[float]:
        """The metric at the latest WINDOW training steps, newest first. A run that has just begun has fewer."""
        values = _training_values(reversed(self.lines), metric)
        return list(itertools.islice(values, WINDOW))

    def mean(self, metric: str) -> float | None:
        """The mean of `recent`. None if the run does not record the metric."""
        values = self.recent(metric)
        return fmean(values) if values else None

    def trend(self, metric: str) -> Trend | None:
        """How the metric has moved. None while the run is so short that the two windows would overlap."""
        values = _training_values(self.lines, metric)
        earliest = list(itertools.islice(values, 2 * WINDOW))
        if len(earliest) < 2 * WINDOW:
            return None
        return Trend(start=fmean(earliest[:WINDOW]), now=fmean(self.recent(metric)))


def _training_values(lines: Iterable[Json], metric: str) -> Iterator[float]:
    for line in lines:
        if line["phase"] == "train" and line.get(metric) is not None:
            yield line[metric]


def large_logprob_gap(history: MetricHistory) -> str | None:
    """The trainer's log-probs of the sampled tokens are not the sampler's."""
    if history.half_precision:
        metric = "logprob_gap_mean"
        limit = MAX_MEAN_GAP
    else:
        metric = "logprob_gap"
        limit = MAX_GAP

    gap = history.last[metric]
    if gap is None:
        if any(history.last.get(name) for name in ("staleness", "hinted", "searched", "respelled")):
            return None  # no token was on-policy, so nothing was measured
        gap = math.nan  # a value that is not finite is stored as null
    if gap < limit:
        return None
    return f"{metric} is {gap:.2g}, over {limit:g}: the trainer is not scoring what sampled. {_GAP_CAUSES}"


def cut_demonstrations(history: MetricHistory) -> str | None:
    """Demonstrations were too long, for the first time in the run."""
    share = history.last.get("cut")
    if not share or any(line.get("cut") for line in history.lines[:-1]):
        return None
    return (
        f"{share:.0%} of the demonstrations were cut short. Raise --rollout.max_tokens or, for an "
        "environment's own solutions, --rollout.max_new_tokens or --rollout.turns."
    )


def skipped_updates(history: MetricHistory) -> str | None:
    """A gradient was not finite."""
    count = history.last.get("skipped_updates")
    if not count:
        return None
    return f"skipped {count} updates whose gradient was not finite."


def growing_logprob_gap(history: MetricHistory) -> str | None:
    """The sampler and the trainer drift apart."""
    gap = history.trend("logprob_gap_mean")
    negligible = MAX_MEAN_GAP / 5 if history.half_precision else MAX_GAP / 50
    if gap is None or gap.now <= max(MAX_GAP_GROWTH * gap.start, negligible):
        return None
    return f"the mean log-prob gap has grown from {gap.start:.1e} to {gap.now:.1e}. {_GAP_CAUSES}"


def equal_rewards(history: MetricHistory) -> str | None:
    """In most groups all rewards are equal, so their advantages are zero."""
    shares = history.recent("equal_reward_groups")
    if len(shares) < WINDOW or fmean(shares) <= MAX_EQUAL_REWARD_SHARE or entropy_explosion(history):
        return None
    cause = _cause_of_equal_rewards(history, fmean(shares))
    return f"{fmean(shares):.0%} of the groups have equal rewards, and teach nothing. Likely cause: {cause}"


def _cause_of_equal_rewards(history: MetricHistory, share: float) -> str:
    success = history.mean("success")
    if success is not None and success >= SOLVED_SUCCESS:
        return (
            f"at a success of {success:.0%}, the tasks are solved. Stop, or keep to harder ones, by "
            "--curriculum.refill or agentrl data --results."
        )

    identical = history.mean("identical_groups") or 0.0
    if identical > share / 2:
        return (
            f"the policy is too certain to explore: in {identical:.0%} of the groups, all rollouts are the same. Lower "
            "--warm_start.steps or --optim.lr, raise --rollout.temperature, or take --loss.advantage best."
        )

    if success is not None and success <= OUT_OF_REACH_SUCCESS:
        first_success = next(_training_values(history.lines, "success"))
        first_episodes = next(_training_values(history.lines, "episodes"), math.inf)
        standard_error = math.sqrt(first_success * (1 - first_success) / first_episodes)
        if first_success - 2 * standard_error > 2 * OUT_OF_REACH_SUCCESS:  # a small batch may just have been lucky
            return f"the updates have broken the policy, whose success began at {first_success:.0%}. Lower --optim.lr."
        return (
            f"the rollouts differ, but {1 - success:.0%} fail, so the tasks are out of reach. Add a "
            "--curriculum.hint, demonstrations, easier tasks, a reward for partial progress, or --curriculum.max_group."
        )

    reward = next(iter(history.recent("reward")), None)
    if reward is None:
        return "no reward term has graded them."
    return (
        f"at a mean reward of {reward:+.2f}, each task is either solved or out of reach, or the reward can't tell "
        "its rollouts apart. Read some with agentrl replay. --curriculum.max_group finds rarer successes."
    )


def no_success(history: MetricHistory) -> str | None:
    """Nothing has succeeded from the first step on, not even with a hint."""
    steps = [line for line in history.lines if line["phase"] == "train"]
    if not steps or any(line.get("unsolved_groups", 0) < 1 or line.get("hinted_success") for line in steps):
        return None
    if "teacher_kl" in steps[-1]:
        return None  # a teacher has as much to teach in failures
    outcome = "succeeded" if "success" in steps[-1] else "succeeded or outscored its group"
    with_hint = ", even with the hint" if steps[-1].get("hinted") else ""
    return f"none of the {steps[-1]['episodes']} rollouts has {outcome}{with_hint}. {NO_SUCCESS_ADVICE}"


def rolled_back(history: MetricHistory) -> str | None:
    """The policy has collapsed, and the run has gone back."""
    step = history.last.get("rolled_back_to")
    if step is None:
        return None
    return f"the policy has collapsed. Its weights are back at step {step}, and go on from there in smaller steps."


def unsolved_groups(history: MetricHistory) -> str | None:
    """Most groups end without a success, which costs the most and teaches nothing."""
    shares = history.recent("unsolved_groups")
    if len(shares) < WINDOW or min(shares) <= MAX_UNSOLVED_SHARE or entropy_explosion(history):
        return None
    if no_success(history) or history.mean("hinted_success") or history.mean("success") is None:
        return None
    return (
        f"{fmean(shares):.0%} of the groups find no success. Likely cause: the tasks are out of reach, and need a "
        "--curriculum.hint, demonstrations, or a larger --curriculum.max_group."
    )


def entropy_collapse(history: MetricHistory) -> str | None:
    """The policy has stopped exploring, though it has not solved its tasks."""
    entropy = history.trend("entropy")
    is_solved = (history.mean("success") or 0.0) >= SOLVED_SUCCESS
    if entropy is None or entropy.now >= MIN_ENTROPY_RATIO * entropy.start or is_solved:
        return None
    if "equal_reward_groups" not in history.last and history.last.get("unsolved_groups", 1) <= MAX_UNSOLVED_SHARE:
        return None  # imitation lowers the entropy by design, and the groups still find their successes
    return (
        f"entropy has collapsed from {entropy.start:.2g} to {entropy.now:.2g}, so the policy hardly explores. Likely "
        "cause: too high an --optim.lr or --optim.target_kl, or too many passes over few tasks. --loss.beta holds "
        "it nearer its start."
    )


def entropy_explosion(history: MetricHistory) -> str | None:
    """The policy is turning into noise. The checks for what follows keep silent, as their advice would harm."""
    start = next(_training_values(history.lines, "entropy"), None)
    if start is None:
        return None
    now = history.recent("entropy")[0]
    if now <= max(MAX_ENTROPY_RATIO * start, start + MAX_ENTROPY_RISE):
        return None

    if history.mean("entropy_bonus"):
        cause = "the entropy bonus outweighs the advantages, most of all where rewards are equal. Lower --loss.entropy"
    else:
        cause = "too high an --optim.lr or --optim.target_kl, or a loss that pays for entropy. Lower that"
    return (
        f"entropy has exploded from {start:.2g} to {now:.2g}, so the policy is turning into noise. Likely cause: "
        f"{cause}, and start again from before the rise."
    )


def unfinished_episodes(history: MetricHistory) -> str | None:
    """Most episodes run into a limit, or many more than at the start."""
    if entropy_explosion(history):
        return None
    shares = history.recent("unfinished")
    if shares and fmean(shares) > MAX_UNFINISHED_SHARE:
        return (
            f"{fmean(shares):.0%} of the episodes are unfinished. Likely cause: --rollout.max_new_tokens or "
            "--rollout.turns is too low. A reply that is cut off never reaches the environment's step()."
        )

    share = history.trend("unfinished")
    if share is None or share.now <= share.start + MAX_UNFINISHED_RISE:
        return None
    return (
        f"unfinished episodes have risen from {share.start:.0%} to {share.now:.0%}. Likely cause: the policy loops, or "
        "its replies have outgrown --rollout.max_new_tokens or --rollout.turns. See agentrl replay --stop length."
    )


def clipped_rewards(history: MetricHistory) -> str | None:
    """Many rewards lie outside --reward.clip."""
    shares = history.recent("clipped")
    if not shares or fmean(shares) <= MAX_CLIPPED_SHARE:
        return None
    return (
        f"the rewards of {fmean(shares):.0%} of the episodes were clipped, which hides their differences. Likely "
        "cause: they are on a larger scale than --reward.clip."
    )


def reward_hacking(history: MetricHistory) -> str | None:
    """The reward has risen while held-out accuracy fell from its peak. Overfitting looks the same."""
    evals = [line for line in comparable_evals(history.lines) if has_accuracy(line)]
    if len(evals) < 2:
        return None
    latest = evals[-1]
    peak = max(evals[:-1], key=accuracy)

    now = accuracy(latest)
    best = accuracy(peak)
    standard_error = math.sqrt((best * (1 - best) + now * (1 - now)) / latest["rows"])  # of their difference
    if best - now <= max(MAX_ACCURACY_FALL, MAX_ACCURACY_FALL_IN_STANDARD_ERRORS * standard_error):
        return None

    since_peak = [line for line in history.lines if peak["step"] < line["step"] <= latest["step"]]
    rewards = list(_training_values(since_peak, "reward"))
    if len(rewards) < 2:
        return None
    middle = len(rewards) // 2
    if fmean(rewards[middle:]) <= fmean(rewards[:middle]):
        return None
    return (
        f"reward has risen while held-out accuracy fell from {best:.2f} (step {peak['step']}) to {now:.2f}. Likely "
        "cause: the reward pays for something other than the task, or the policy has learned the training tasks by "
        "heart. Compare the reward terms, and read high-reward episodes with agentrl replay."
    )


def _is_any_line(line: Json) -> bool:
    return True


def _is_rl_step(line: Json) -> bool:
    """SFT and DPO steps sample nothing, and have a null reward."""
    return line["phase"] == "train" and (line.get("reward", 0) is not None or "episodes" in line)


def _is_eval(line: Json) -> bool:
    return line["phase"] == "eval"


@dataclass(frozen=True)
class HealthCheck:
    """A check, and when it is run."""

    warning: Callable[[MetricHistory], str | None]
    after: Callable[[Json], bool]  # the lines of metrics after which it is run
    only_at_onset: bool = False  # warn when the condition first holds, and not again while it lasts


CHECKS = [
    HealthCheck(large_logprob_gap, after=_is_rl_step),
    HealthCheck(cut_demonstrations, after=_is_any_line),
    HealthCheck(skipped_updates, after=_is_any_line),
    HealthCheck(growing_logprob_gap, after=_is_rl_step, only_at_onset=True),
    HealthCheck(equal_rewards, after=_is_rl_step, only_at_onset=True),
    HealthCheck(rolled_back, after=_is_rl_step),
    HealthCheck(no_success, after=_is_rl_step, only_at_onset=True),
    HealthCheck(unsolved_groups, after=_is_rl_step, only_at_onset=True),
    HealthCheck(entropy_collapse, after=_is_rl_step, only_at_onset=True),
    HealthCheck(entropy_explosion, after=_is_rl_step, only_at_onset=True),
    HealthCheck(unfinished_episodes, after=_is_rl_step, only_at_onset=True),
    HealthCheck(clipped_rewards, after=_is_rl_step, only_at_onset=True),
    HealthCheck(reward_hacking, after=_is_eval, only_at_onset=True),
]


def warnings(history: Sequence[Json], half_precision: bool) -> Iterator[str]:
    """The warnings that the last line of `history` gives rise to."""
    line = history[-1]
    so_far = MetricHistory(history, half_precision)
    for check in CHECKS:
        if not check.after(line):
            continue
        message = check.warning(so_far)
        if message is None:
            continue
        if check.only_at_onset and check.warning(MetricHistory(history[:-1], half_precision)):
            continue
        yield f"Step {line['step']}: {message}"


def all_warnings(history: Sequence[Json], half_precision: bool) -> Iterator[str]:
    """Every warning that the run gave, in order."""
    so_far: list[Json] = []
    for line in history:
        so_far.append(line)
        yield from warnings(so_far, half_precision)
