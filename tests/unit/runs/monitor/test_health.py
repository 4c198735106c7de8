"""The warnings that a run's metrics give rise to."""

import pytest

from agentrl.runs.monitor.health import MetricHistory, all_warnings, unsolved_groups

HEALTHY = {
    "reward": 1.0,
    "entropy": 1.0,
    "unfinished": 0.05,
    "equal_reward_groups": 0.3,
    "skipped_updates": 0,
    "clipped": 0,
    "logprob_gap": 5e-5,
    "logprob_gap_mean": 2e-6,
}


def train_line(step, **metrics):
    return {"phase": "train", "step": step, **HEALTHY, **metrics}


def warnings_of_run(accuracies=(), **final_values):
    """Over 12 steps, the metrics move in a line from healthy to `final_values`, which they reach at step 8.

    `accuracies` are those of evaluations at steps 0, 6 and 12.
    """
    lines = []
    for step in range(13):
        progress = min(1, step / 8)
        metrics = {name: HEALTHY[name] + (final - HEALTHY[name]) * progress for name, final in final_values.items()}
        if step > 0:
            lines.append(train_line(step, **metrics))
        if accuracies and step % 6 == 0:
            lines.append({"phase": "eval", "step": step, "rows": 200, "answer_accuracy": accuracies[step // 6]})
    return list(all_warnings(lines, half_precision=False))


def test_a_run_that_learns_gets_no_warning():
    learning = {"reward": 2.8, "entropy": 0.5, "equal_reward_groups": 0.7, "unfinished": 0}
    assert warnings_of_run(accuracies=(0.5, 0.8, 0.78), **learning) == []


@pytest.mark.parametrize(
    ("run", "sign"),
    [
        ({"entropy": 0.05}, "entropy has collapsed"),
        ({"equal_reward_groups": 1}, "groups have equal rewards"),
        ({"unfinished": 0.6}, "unfinished episodes have risen"),
        ({"clipped": 1}, "were clipped"),
        ({"reward": 3, "accuracies": (0.5, 0.8, 0.6)}, "held-out accuracy fell from 0.80 (step 6) to 0.60"),
    ],
)
def test_a_trend_warns_once_with_its_likely_cause(run, sign):
    [warning] = warnings_of_run(**run)
    assert sign in warning
    assert "Likely cause" in warning


@pytest.mark.parametrize(
    ("first_success", "metrics", "cause"),
    [
        (0.5, {"success": 0.95, "identical_groups": 0.9}, "the tasks are solved"),
        (0.4, {"success": 0.45, "identical_groups": 0.8}, "too certain to explore"),
        (0.0, {"success": 0.01, "identical_groups": 0.0}, "tasks are out of reach"),
        (0.4, {"success": 0.01, "identical_groups": 0.0}, "updates have broken the policy"),
        (0.5, {"success": 0.5, "identical_groups": 0.1}, "the reward can't tell"),
    ],
)
def test_equal_rewards_are_put_down_to_their_own_cause(first_success, metrics, cause):
    lines = [train_line(1, success=first_success)]
    lines += [train_line(step, equal_reward_groups=0.9, **metrics) for step in range(2, 8)]
    [warning] = all_warnings(lines, half_precision=False)
    assert cause in warning
    assert ("temperature" in warning) == ("too certain" in cause)


@pytest.mark.parametrize(("episodes", "cause"), [(8, "out of reach"), (200, "broken the policy")])
def test_a_lucky_first_batch_is_no_sign_that_the_updates_broke_the_policy(episodes, cause):
    lines = [train_line(1, success=0.375, episodes=episodes)]
    lines += [train_line(step, equal_reward_groups=0.9, success=0.05) for step in range(2, 8)]
    [warning] = all_warnings(lines, half_precision=False)
    assert cause in warning


@pytest.mark.parametrize(("bonus", "flag"), [(0.025, "--loss.entropy"), (None, "--optim.lr")])
def test_exploding_entropy_is_named_and_what_follows_from_it_is_not(bonus, flag):
    lines = []
    for step, entropy in enumerate([0.07, 0.08, 0.1, 0.3, 1.5, 4, 8, 9.5, 9.8, 9.8], 1):
        broken = float(entropy > 1)
        metrics = {"equal_reward_groups": broken, "unfinished": broken, "entropy_bonus": bonus and bonus * entropy}
        lines.append(train_line(step, entropy=entropy, **metrics))
    [warning] = all_warnings(lines, half_precision=False)
    assert warning.startswith("Step 5: entropy has exploded from 0.07 to 1.5")
    assert flag in warning


def test_entropy_may_fall_once_the_tasks_are_solved():
    lines = [train_line(step, entropy=0.5**step, success=0.95) for step in range(1, 12)]
    assert list(all_warnings(lines, half_precision=False)) == []


def test_a_gap_that_grows_warns_before_it_is_too_large():
    lines = [train_line(step, logprob_gap_mean=1e-6 * 1.6**step) for step in range(1, 12)]
    [warning] = all_warnings(lines, half_precision=False)
    assert "gap has grown" in warning


def test_accuracy_that_falls_with_the_reward_is_no_sign_of_a_hacked_reward():
    assert warnings_of_run(reward=0, accuracies=(0.8, 0.6, 0.4)) == []


@pytest.mark.parametrize(
    ("largest", "mean", "half_precision", "count"),
    [
        (9e-4, 1e-6, False, 0),
        (2e-3, 1e-6, False, 1),
        (None, None, False, 1),
        (0.5, 0.01, True, 0),
        (0.5, 0.1, True, 1),
    ],
)
def test_a_large_gap_warns_with_its_likely_causes(largest, mean, half_precision, count):
    line = train_line(1, logprob_gap=largest, logprob_gap_mean=mean)
    warnings = list(all_warnings([line], half_precision))
    assert len(warnings) == count
    assert all("Likely causes" in warning for warning in warnings)


def test_a_limit_that_is_too_low_from_the_start_warns_at_once():
    [warning] = all_warnings([train_line(1, unfinished=1.0)], half_precision=False)
    assert "max_new_tokens" in warning


@pytest.mark.parametrize(("shares", "warns"), [((0.7, 0.7, 0.7), True), ((0.4, 0.7, 1.0), False)])
def test_tasks_are_called_out_of_reach_only_if_they_were_so_all_along(shares, warns):
    lines = [{"phase": "train", "step": 1, "success": 0.1, "unsolved_groups": share} for share in shares]
    assert bool(unsolved_groups(MetricHistory(lines, half_precision=False))) == warns
