"""Weighs an environment's reward terms and adds them up."""

import dataclasses
import inspect
import math
from collections.abc import Sequence

from agentrl.environment import Reward, Scores
from agentrl.episode import Episode
from agentrl.errors import InputError, RunError, brief, suggest
from agentrl.rewards.terms import TERMS
from agentrl.settings import RewardSettings


def _built_in(name: str) -> Reward:
    if name not in TERMS:
        raise InputError(f"the environment names an unknown reward term, {name}.{suggest(name, TERMS)}")
    return lambda episodes: [TERMS[name](episode) for episode in episodes]


class Scorer:
    def __init__(self, rewards: Sequence[str | Reward], settings: RewardSettings, model: Reward | None = None) -> None:
        self._settings = settings
        self._terms: dict[str, Reward] = {"model": model} if model else {}
        for reward in rewards:
            name = reward if isinstance(reward, str) else getattr(reward, "__name__", type(reward).__name__)
            if name in self._terms:
                raise InputError(f"two reward terms are named {name}")
            self._terms[name] = _built_in(reward) if isinstance(reward, str) else reward
        for name in settings.weights.keys() - {*self._terms, "model"}:
            raise InputError(f"reward.weights: there is no term {name}. The terms: {', '.join(self._terms)}.")

    async def __call__(self, episodes: Sequence[Episode]) -> list[Episode]:
        """The episodes with `rewards` and `reward` filled in."""
        columns = {name: await self._term(name, episodes) for name in self._terms}
        scored, clip = [], self._settings.clip
        for index, episode in enumerate(episodes):
            rewards = dict(episode.rewards)
            for name, scores in columns.items():
                if (score := scores[index]) is not None:
                    rewards[name] = rewards.get(name, 0.0) + self._settings.weights.get(name, 1.0) * score
            total = max(-clip, min(clip, math.fsum(rewards.values())))
            scored.append(dataclasses.replace(episode, rewards=rewards, reward=total))
        return scored

    async def _term(self, name: str, episodes: Sequence[Episode], retry: bool = True) -> Scores:
        try:
            result = self._terms[name](episodes)
            scores = [
                None if s is None else float(s) for s in (await result if inspect.isawaitable(result) else result)
            ]
            if len(scores) != len(episodes) or not all(score is None or math.isfinite(score) for score in scores):
                raise ValueError("it must return one finite number, or None, for each episode")
        except Exception as error:
            if retry:
                return await self._term(name, episodes, retry=False)
            raise RunError(f"the reward term {name} failed twice: {brief(error)}") from error  # never a score of 0
        return scores
