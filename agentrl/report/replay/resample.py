"""Samples a stored episode again from one of its turns."""

import dataclasses
from collections.abc import Sequence
from datetime import datetime
from typing import Any, cast

from agentrl.chat.template import Chat
from agentrl.config.config import Config
from agentrl.engines.engine import Engine, SamplingParams
from agentrl.episode import Episode, Turn, reply_places
from agentrl.errors import InputError
from agentrl.training.setup.sampling import open_inference


class _ReplayingEngine:
    """An engine that repeats recorded turns before it samples. Tools run again on them, which restores their state."""

    def __init__(self, engine: Engine, turns: Sequence[Turn]) -> None:
        self._engine = engine
        self._turn_by_prompt = {turn.prompt_ids: turn for turn in turns}

    async def generate(self, ids: tuple[int, ...], sampling: SamplingParams) -> Turn:
        if ids in self._turn_by_prompt:
            return self._turn_by_prompt[ids]
        return await self._engine.generate(ids, sampling)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)


async def resample(config: Config, stored: Episode, turn: int, samples: int, started: datetime) -> list[Episode]:
    """Episodes that go as the stored one did until `turn`, counted from 1. From there, `config.model` samples."""
    if not 1 <= turn <= len(stored.turns):
        raise InputError(f"--turn must be from 1 to {len(stored.turns)} for this episode")

    async with open_inference(config, [stored.task], started) as inference:
        thinking = 1.0 if had_thinking_on(stored, inference.runner.chat) else 0.0
        settings = dataclasses.replace(inference.runner.settings, thinking=thinking)
        runner = dataclasses.replace(inference.runner, settings=settings)
        engine = cast(
            Engine,
            _ReplayingEngine(inference.engine, [*stored.all_turns[: -len(stored.turns)], *stored.turns[: turn - 1]]),
        )
        [group] = await runner.sample(engine, [stored.task], samples, f"replay/{config.seed}")

    recorded_context = stored.turns[turn - 1].prompt_ids
    for episode in group:
        if len(episode.turns) < turn or episode.turns[turn - 1].prompt_ids != recorded_context:
            raise InputError(
                f"the context of turn {turn} is not the recorded one. Either the model has another tokenizer or "
                "template, or the tools answer differently today, which --check would show."
            )
    return group


def had_thinking_on(episode: Episode, chat: Chat) -> bool:
    """It is not stored, but shows in the first prompt."""
    episode = min(episode.branches, key=lambda branch: len(branch.turns[0].prompt_ids))
    opening = episode.messages[: reply_places(episode)[0]]
    without = chat.prompt_ids(opening, episode.tools)
    with_thinking = chat.prompt_ids(opening, episode.tools, thinking=True)
    prompt = episode.turns[0].prompt_ids  # in an older run, a forced call may follow either
    if prompt[: len(without)] == without and len(without) >= len(with_thinking):
        return False
    return prompt[: len(with_thinking)] == with_thinking
