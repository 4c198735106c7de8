"""Which of a run's evaluations is the best, from the lines of its metrics."""

from collections.abc import Sequence

from agentrl.episode import NO_RESULT, Json

# The phase of a line that measures the best model again, since the held-out tasks have changed. It has their digest
# as `tasks`, and no earlier evaluation is compared with it or with later ones.
AGAIN = "eval_again"


def was_evaluated(history: Sequence[Json], step: int) -> bool:
    """It may have been, in a resumed run."""
    return any(line["phase"] == "eval" and line["step"] == step for line in history)


def best_step(history: Sequence[Json]) -> int | None:
    """The step of the best evaluation, or None if there is none."""
    evals = comparable_evals(history)
    if not evals:
        return None
    return max(evals, key=eval_rank)["step"]


def is_out_of_patience(history: Sequence[Json], patience: int | None) -> bool:
    """Whether so many evaluations have followed the best one. One that only equals it is no gain."""
    ranks = [eval_rank(line)[:-1] for line in comparable_evals(history)]
    if patience is None or not ranks:
        return False
    return len(ranks) - 1 - ranks.index(max(ranks)) >= patience


def on_latest_tasks(history: Sequence[Json]) -> list[Json]:
    """The evaluations since the held-out tasks last changed."""
    evals: list[Json] = []
    for line in history:
        if line["phase"] == AGAIN:
            evals = [line]
        elif line["phase"] == "eval":
            evals.append(line)
    return evals


def comparable_evals(history: Sequence[Json]) -> list[Json]:
    """A resumed run may have begun before its environment defined success. Then no evaluation is judged by that."""
    evals = on_latest_tasks(history)
    if all("success" in line for line in evals):
        return evals
    return [line | {"success": None} for line in evals]


def eval_rank(line: Json) -> tuple[float, float, bool, float, int]:
    """By held-out accuracy, then by held-out loss where replies are recorded, then by reward. Of equals, the later.

    Accuracy is taken over all held-out tasks here, or an evaluation that has dropped the hard ones would win.
    Where no episode gave a result, the reward is not on the scale of the others, so such a line comes after them.
    """
    loss = line.get("loss") or 0
    reward = line["reward"] or 0
    has_results = line.get("unfinished") != 1 or f"reward/{NO_RESULT}" not in line
    dropped = line.get("dropped", 0)
    played_share = line["rows"] / (line["rows"] + dropped) if dropped else 1
    return accuracy(line) * played_share, -loss, has_results, reward, line["step"]


def has_accuracy(line: Json) -> bool:
    return any(line.get(name) is not None for name in ("success", "answer_accuracy", "call_accuracy"))


def accuracy(line: Json) -> float:
    """The one figure by which evaluations are compared: success, answer accuracy, call accuracy, or else 0."""
    if line.get("success") is not None:
        return line["accuracy"]  # in a mix, it also counts the environments that don't define success
    if line.get("answer_accuracy") is not None:
        return line["answer_accuracy"]
    return line.get("call_accuracy") or 0
