"""Weighs an environment's reward terms and adds them up."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping, Sequence

from agentrl.config.settings import RewardSettings, RolloutSettings
from agentrl.environment import Reward
from agentrl.episode import Episode
from agentrl.errors import Failure, InputError, RunError, suggest
from agentrl.rollout.rewards.functions import Parts, RewardTerm
from agentrl.rollout.rewards.judge import JUDGE_TERM, Judge
from agentrl.rollout.rewards.terms import TERMS

MODEL_TERM = "model"


class Scorer:
    """Gives episodes their rewards.

    Args:
        rewards: Built-in terms by name, and the user's functions.
        model: The reward model, if there is one.
        step_rewards: The names in `Step.rewards` that have weights.
        timeout: Seconds for one call of a user's function.
        judge: The LLM judge, if there is one.
    """

    def __init__(
        self,
        rewards: Sequence[str | Reward],
        settings: RewardSettings,
        model: Reward | None = None,
        step_rewards: Collection[str] = (),
        timeout: float = RolloutSettings.timeout,
        judge: Judge | None = None,
    ) -> None:
        self.settings = settings
        self._step_rewards = step_rewards
        self._judge = judge
        self.terms = [RewardTerm(MODEL_TERM, model, timeout=None)] if model else []
        for reward in rewards:
            if reward in (MODEL_TERM, JUDGE_TERM):
                continue
            term = _make_term(reward, timeout)
            if any(other.name == term.name for other in self.terms) or (judge and term.name == JUDGE_TERM):
                raise InputError(f"two reward terms are named {term.name}")
            self.terms.append(term)

        # All that can have a weight. The names of parts join as functions return them.
        self.names = dict.fromkeys([*(term.name for term in self.terms), *step_rewards])
        if judge:
            self.names[JUDGE_TERM] = None

    async def __call__(self, episodes: Sequence[Episode]) -> list[Episode | Failure]:
        """Each episode with `rewards` and `reward` filled in, or why it could not be scored."""
        rewards = {index: self._weigh_step_rewards(episode.rewards) for index, episode in enumerate(episodes)}
        results: dict[int, Episode | Failure] = {}

        # The judge goes first, while the groups that it ranks are still whole.
        episodes = list(episodes)
        judgements = await self._judge(episodes) if self._judge else []
        for index, judgement in enumerate(judgements):
            if isinstance(judgement, Failure):
                results[index] = judgement
                del rewards[index]
            else:
                self._add(rewards[index], JUDGE_TERM, {JUDGE_TERM: judgement.score})
                episodes[index] = dataclasses.replace(episodes[index], reasons={JUDGE_TERM: judgement.reason})

        for term in self.terms:
            indices = list(rewards)
            if not indices:
                break
            scores = await term([episodes[index] for index in indices])
            if term.name == MODEL_TERM:
                _require_working_model(scores)
            for index, score in zip(indices, scores, strict=True):
                if isinstance(score, Failure):
                    results[index] = score
                    del rewards[index]
                else:
                    self._add(rewards[index], term.name, score)

        for index, episode_rewards in rewards.items():
            results[index] = self._scored(episodes[index], episode_rewards)
        return [results[index] for index in range(len(episodes))]

    def _add(self, rewards: dict[str, float], term: str, parts: Parts) -> None:
        """A part is weighed by its own weight, and by that of its function."""
        weights = self.settings.weights
        for name, value in parts.items():
            self.names[name] = None
            weight = weights.get(name, 1.0)
            if name != term:
                weight *= weights.get(term, 1.0)
            rewards[name] = rewards.get(name, 0.0) + weight * value

    def _scored(self, episode: Episode, rewards: dict[str, float]) -> Episode:
        clip = self.settings.clip or math.inf
        total = max(-clip, min(clip, math.fsum(rewards.values())))
        turn_rewards = tuple(self._weigh_step_rewards(turn) for turn in episode.turn_rewards)
        return dataclasses.replace(episode, rewards=rewards, reward=total, turn_rewards=turn_rewards)

    def _weigh_step_rewards(self, rewards: Mapping[str, float]) -> dict[str, float]:
        weighted = {}
        for name, value in rewards.items():
            weight = self.settings.weights.get(name, 1.0) if name in self._step_rewards else 1.0
            weighted[name] = weight * value
        return weighted


def _require_working_model(scores: Sequence[Parts | Failure]) -> None:
    """A reward model may apply to few episodes. If it is broken, dropping those would train on all but the best."""
    failures = [score for score in scores if isinstance(score, Failure)]
    has_scored = any(score for score in scores if not isinstance(score, Failure))
    if len(failures) > 1 and not has_scored:
        raise RunError(f"the reward model failed twice on every episode that it was to score: {failures[0].reason}")


def _make_term(reward: str | Reward, timeout: float) -> RewardTerm:
    if not isinstance(reward, str):
        return RewardTerm(getattr(reward, "__name__", type(reward).__name__), reward, timeout)
    if reward not in TERMS:
        raise InputError(f"there is an unknown reward term, {reward}.{suggest(reward, TERMS)}")
    return RewardTerm(reward, TERMS[reward], timeout=None)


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
