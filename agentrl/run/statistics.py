"""What a step's episodes and metrics say about the run."""

import logging
from collections.abc import Sequence
from statistics import fmean

from agentrl.episode import Episode, Json, StopReason

log = logging.getLogger(__name__)

MAX_GAP = 1e-3  # fp32, on the worst token
MAX_MEAN_GAP = 0.05  # half precision, where single tokens differ by far more with nothing wrong


def episode_metrics(groups: Sequence[Sequence[Episode]], started: int) -> Json:
    """A term that does not apply to an episode counts as 0, so the terms add up to the unclipped reward."""
    episodes = [episode for group in groups for episode in group]
    terms = sorted({name for episode in episodes for name in episode.rewards})
    by_env = {env: [e.reward for e in episodes if e.task.env == env] for env in {e.task.env for e in episodes} - {""}}
    return {
        "reward": fmean(episode.reward for episode in episodes),
        **{f"reward/{name}": fmean(episode.rewards.get(name, 0.0) for episode in episodes) for name in terms},
        **{f"env/{env}/reward": fmean(by_env[env]) for env in sorted(by_env)},
        **{f"env/{env}/episodes": len(by_env[env]) for env in sorted(by_env)},
        "episodes": len(episodes),
        "dropped": started - len(episodes),
        "unfinished": fmean(episode.stop is not StopReason.DONE for episode in episodes),
        "equal_reward_groups": fmean(len({episode.reward for episode in group}) == 1 for group in groups),
        "turns": fmean(len(episode.turns) for episode in episodes),
        "tokens_sampled": sum(len(episode.logprobs) for episode in episodes),
    }


def warn_of_faults(metrics: Json, step: int, half_precision: bool) -> None:
    name, bound = ("logprob_gap_mean", MAX_MEAN_GAP) if half_precision else ("logprob_gap", MAX_GAP)
    if not metrics[name] < bound:
        log.warning(
            "Step %d: %s is %.2g, over %g, so the trainer is not scoring the policy that sampled. Likely causes: the "
            "server runs in another precision or is quantised; it has stale weights or a stale cache; or it changes "
            "the log-probs, by a penalty or by leaving out the temperature.",
            *(step, name, metrics[name], bound),
        )
    if metrics["skipped_updates"]:
        log.warning("Step %d: skipped %d updates whose gradient was not finite.", step, metrics["skipped_updates"])
