"""Runs the agent again against the replies that an episode has recorded."""

import contextlib
import dataclasses
import tempfile
from collections import deque
from collections.abc import AsyncIterator
from datetime import datetime
from pathlib import Path

from agentrl.chat.template import Chat
from agentrl.config.config import Config
from agentrl.config.settings import RolloutSettings
from agentrl.episode import Episode, Turn
from agentrl.errors import Failure, RunError
from agentrl.model.tree.trie import common_prefix
from agentrl.report.replay.resample import had_thinking_on
from agentrl.rollout.agents.player import AgentPlayer, open_player
from agentrl.rollout.agents.session import PolicySession
from agentrl.rollout.failures import as_failure
from agentrl.training.setup.sampling import load_chat

EXCERPT_TOKENS = 24


@dataclasses.dataclass(frozen=True)
class AgentReplayer:
    player: AgentPlayer
    chat: Chat
    settings: RolloutSettings

    async def __call__(self, recorded: Episode) -> Episode | Failure:
        """The episode that the same replies give today, not yet scored. A request with no recorded reply fails it."""
        replies: dict[tuple[int, ...], deque[Turn]] = {}  # by prompt
        for turn in recorded.all_turns:
            replies.setdefault(turn.prompt_ids, deque()).append(turn)

        async def recorded_turn(ids: tuple[int, ...], *_: object) -> Turn:
            if replies.get(ids):
                return replies[ids].popleft()
            raise RunError(self._describe_new_prompt(ids, list(replies)))

        thinking = had_thinking_on(recorded, self.chat)
        try:
            session = PolicySession(self.chat, self.settings, recorded_turn, "replay", thinking)
            return await self.player.play(recorded.task, session)
        except Exception as error:
            return as_failure(recorded.task, error)

    def _describe_new_prompt(self, ids: tuple[int, ...], recorded_prompts: list[tuple[int, ...]]) -> str:
        nearest = max(recorded_prompts, key=lambda prompt: common_prefix(prompt, ids))
        start = max(0, common_prefix(nearest, ids) - EXCERPT_TOKENS // 3)
        old, new = (self.chat.codec.decode(prompt[start : start + EXCERPT_TOKENS]) for prompt in (nearest, ids))
        return f"the agent sends a request that was not recorded. It had {old!r} where it now has {new!r}"


@contextlib.asynccontextmanager
async def open_replayer(config: Config, started: datetime | None) -> AsyncIterator[AgentReplayer]:
    """It needs the model's tokenizer, and no weights."""
    chat, limits = load_chat(config, started)
    with tempfile.TemporaryDirectory(prefix="agentrl-") as scratch:
        async with open_player(config.agent, limits, Path(scratch)) as player:
            yield AgentReplayer(player, chat, limits)
