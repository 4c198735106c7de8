"""Plays episodes with a model behind an API. It gives text and no tokens, so they can't be trained on as they are."""

import asyncio
import itertools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from agentrl.config.settings import RolloutSettings
from agentrl.engines.clients.interface import Llm, LlmContextFull, LlmRequest
from agentrl.episode import Episode, StopReason, Task, Turn
from agentrl.errors import Failure
from agentrl.rollout.agents.api_session import ApiAgentSession
from agentrl.rollout.failures import DropLog, with_retry
from agentrl.rollout.preflight import try_starting
from agentrl.rollout.session import EnvSession, EnvSpec, score
from agentrl.rollout.tool_errors import ToolWatch

if TYPE_CHECKING:
    from agentrl.rollout.agents.player import AgentPlayer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ApiRunner:
    """What `RolloutRunner` is to an engine."""

    env_specs: Mapping[str, EnvSpec]
    llm: Llm
    settings: RolloutSettings
    side_by_side: int  # the most episodes at once
    agent: "AgentPlayer | None" = None

    async def sample(self, tasks: Sequence[Task], group_size: int, seed: str, greedy: bool) -> list[list[Episode]]:
        """A scored group for each task, without the episodes that failed."""
        if not self.agent:  # before anything is paid for
            async for _ in try_starting(self.env_specs, tasks, self.settings, check=lambda session: None):
                pass

        temperature = 0.0 if greedy else self.settings.temperature
        slots = asyncio.Semaphore(self.side_by_side)

        async def play(slot: int, member: int) -> Episode | Failure:
            task = tasks[slot]
            async with slots:
                return await with_retry(task, partial(self._episode, task, f"{seed}/{slot}/{member}", temperature))

        members = list(itertools.product(range(len(tasks)), range(group_size)))
        outcomes = await score(self.env_specs, await asyncio.gather(*itertools.starmap(play, members)))
        DropLog().report([outcome for outcome in outcomes if isinstance(outcome, Failure)], len(outcomes))

        groups: list[list[Episode]] = [[] for _ in tasks]
        for (slot, _), outcome in zip(members, outcomes, strict=True):
            if isinstance(outcome, Episode):
                groups[slot].append(outcome)
        self._warn([episode for group in groups for episode in group])
        return groups

    async def _episode(self, task: Task, seed: str, temperature: float) -> Episode:
        if self.agent:
            return await self.agent.play(task, ApiAgentSession(self.llm, self.settings, temperature))
        async with self.env_specs[task.env].open(task, self.settings, seed) as session:
            return await self._play(session, temperature)

    async def _play(self, session: EnvSession, temperature: float) -> Episode:
        await session.start()
        history = list(session.messages)  # with the replies as the API gave them
        turns: list[Turn] = []
        while not session.stop:
            request = LlmRequest(tuple(history), temperature, self.settings.max_new_tokens, session.tools)
            try:
                answer = await self.llm.complete(request)
            except LlmContextFull:
                if not turns:
                    raise
                break
            turns.append(answer.turn())
            history.append(answer.api_message)
            history += await session.advance(answer.reply, answer.cut_off)
        return await session.finish(turns, otherwise=StopReason.CONTEXT)

    def _warn(self, episodes: Sequence[Episode]) -> None:
        ToolWatch().see(episodes)
        cut_off = sum(episode.stop is StopReason.LENGTH for episode in episodes)
        if cut_off:
            log.warning(
                "%d of %d episodes ended with a reply that was cut off at %d tokens. For a fair baseline, above all "
                "of a model that reasons, raise --rollout.max_new_tokens.",
                cut_off,
                len(episodes),
                self.settings.max_new_tokens,
            )
