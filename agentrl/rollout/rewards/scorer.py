"""Weighs an environment's reward terms and adds them up."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping, Sequence

from agentrl.config.settings import AGENT_TERM, RewardSettings, RolloutSettings
from agentrl.environment import Reward
from agentrl.episode import NO_RESULT, SUCCESS_TERM, Episode, StopReason
from agentrl.errors import Failure, InputError, suggest
from agentrl.rollout.rewards.functions import FunctionTerm, Grade, Term
from agentrl.rollout.rewards.judge import JUDGE_TERM
from agentrl.rollout.rewards.terms import PENALTIES, TERMS, solves

MODEL_TERM = "model"
LOADED_TERMS = (MODEL_TERM, JUDGE_TERM)  # an environment may name these, but only the settings bring them in


class Scorer:
    """Gives episodes their rewards.

    Args:
        rewards: Built-in terms by name, the user's functions, and terms that were loaded, in the order in which they
            grade. An episode on which one fails reaches no later one.
        step_rewards: The names in `Step.rewards` that have weights.
        timeout: Seconds for one call of a user's function.
    """

    def __init__(
        self,
        rewards: Sequence[str | Reward | Term],
        settings: RewardSettings,
        step_rewards: Collection[str] = (),
        timeout: float = RolloutSettings.timeout,
    ) -> None:
        self.settings = settings
        self._step_rewards = step_rewards
        self.terms = [_make_term(reward, timeout) for reward in rewards if reward not in LOADED_TERMS]
        names = [term.name for term in self.terms]
        for name in names:
            if names.count(name) > 1:
                raise InputError(f"two reward terms are named {name}")

        self._graders = [name for name in names if name not in PENALTIES or name not in rewards]
        # What `step` hands out is summed over the turns, so that none at all is a known 0.
        self._pays_by_step = AGENT_TERM not in step_rewards and (bool(step_rewards) or not self._graders)

        # All that can have a weight. The names of parts join as functions return them.
        self.names = dict.fromkeys([*names, *step_rewards])

    def weigh_step(self, rewards: Mapping[str, float]) -> dict[str, float]:
        """What an environment or an agent hands out during an episode, as it enters `Episode.rewards`."""
        weighted = {}
        for name, value in rewards.items():
            if not math.isfinite(value):
                raise ValueError(f"the reward {name} is {value}")
            weight = self.settings.weights.get(name, 1.0) if name in self._step_rewards else 1.0
            weighted[name] = weight * float(value)
        return weighted

    async def __call__(self, episodes: Sequence[Episode]) -> list[Episode | Failure]:
        """Each episode with all its terms and their sum, or why it could not be scored."""
        grades: dict[int, dict[str, Grade]] = {index: {} for index in range(len(episodes))}  # and then by term
        results: dict[int, Episode | Failure] = {}
        for term in self.terms:
            if not grades:
                break
            indices = list(grades)
            for index, grade in zip(indices, await term.grade([episodes[index] for index in indices]), strict=True):
                if isinstance(grade, Failure):
                    results[index] = grade
                    del grades[index]
                else:
                    grades[index][term.name] = grade

        results |= {index: self._scored(episodes[index], own) for index, own in grades.items()}
        return [results[index] for index in range(len(episodes))]

    def _scored(self, episode: Episode, grades: Mapping[str, Grade]) -> Episode:
        """A part is weighed by its own weight, and by that of its term."""
        weights = self.settings.weights
        rewards = dict(episode.rewards)
        for term, grade in grades.items():
            for name, value in grade.parts.items():
                self.names[name] = None
                weight = weights.get(name, 1.0) * (1.0 if name == term else weights.get(term, 1.0))
                rewards[name] = rewards.get(name, 0.0) + weight * value

        graded = self._is_graded(episode, grades)
        if self._is_cut_off_unpaid(episode, grades):
            rewards[NO_RESULT] = 0.0
            graded = False
        elif not graded and (solved := solves(episode)) is not None:
            rewards[SUCCESS_TERM] = weights.get(SUCCESS_TERM, 1.0) * solved

        clip = self.settings.clip or math.inf
        total = max(-clip, min(clip, math.fsum(rewards.values())))
        reasons = {term: grade.reason for term, grade in grades.items() if grade.reason is not None}
        return dataclasses.replace(episode, rewards=rewards, reward=total, reasons=reasons, graded=graded)

    def _is_cut_off_unpaid(self, episode: Episode, grades: Mapping[str, Grade]) -> bool:
        """Whether a limit came before `step` paid anything, as it does where only the end is paid."""
        is_paid = bool(episode.rewards) or any(grades[name].parts for name in self._graders)
        return self._pays_by_step and episode.stop is not StopReason.DONE and not is_paid and not solves(episode)

    def _is_graded(self, episode: Episode, grades: Mapping[str, Grade]) -> bool:
        if episode.lacks_result:
            return False
        if self.settings.skip_unfinished and episode.stop is not StopReason.DONE:
            return True  # the penalty is meant to stand for the reward model's score
        return self._pays_by_step or bool(episode.rewards) or any(grades[name].parts for name in self._graders)


def _make_term(reward: str | Reward | Term, timeout: float) -> Term:
    if isinstance(reward, Term):
        return reward
    if not isinstance(reward, str):
        return FunctionTerm(getattr(reward, "__name__", type(reward).__name__), reward, timeout)
    if reward not in TERMS:
        raise InputError(f"there is an unknown reward term, {reward}.{suggest(reward, TERMS)}")
    return FunctionTerm(reward, TERMS[reward], timeout=None)


def unused_weight(scorers: Iterable[Scorer], later_terms: Iterable[str] = ()) -> str | None:
    """A message about a weight whose name none of a run's scorers knows so far."""
    names = dict.fromkeys(later_terms)
    weights: Mapping[str, float] = {}
    for scorer in scorers:
        names |= scorer.names
        weights = scorer.settings.weights

    for name in weights:
        if name not in names and name != MODEL_TERM:
            return (
                f"reward.weights: there is no term {name}. The terms: {', '.join(names)}. "
                "A reward given by step() must be listed in the environment's step_rewards."
            )
    return None


def check_weights(scorers: Sequence[Scorer], later_terms: Iterable[str] = ()) -> None:
    """Refuses a weight that has no term, unless it may be that of a part, which only a call can tell.

    `later_terms` names those that the scorers don't have yet.
    """
    message = unused_weight(scorers, later_terms)
    if message and not any(term.may_have_parts for scorer in scorers for term in scorer.terms):
        raise InputError(message)
