"""Runs the agent again against the replies that an episode has recorded."""

import contextlib
import dataclasses
import tempfile
from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path

from agentrl.config.config import Config
from agentrl.episode import Episode, Json, Message, Turn
from agentrl.errors import Failure, RunError
from agentrl.model.tree.trie import common_prefix
from agentrl.report.replay.resample import had_thinking_on
from agentrl.rollout.agents.player import open_player
from agentrl.rollout.failures import as_failure
from agentrl.rollout.runner import RolloutRunner
from agentrl.rollout.session import EnvSpec
from agentrl.rollout.sources import Extras, Framing, Ids, TokenSource
from agentrl.training.setup.sampling import load_chat

EXCERPT_TOKENS = 24


class _RecordedTurns(TokenSource):
    """Answers each prompt with the turn that followed it in the record, in whatever order the prompts come.

    With `goes_on`, a new prompt gets the next turn that is left. Coding agents put dates and durations into theirs.
    """

    def __init__(self, framing: Framing, recorded: Episode, goes_on: bool) -> None:
        super().__init__(framing)
        self._goes_on = goes_on
        self._turns: dict[Ids, deque[Turn]] = {}  # by prompt
        for turn in sorted(recorded.all_turns, key=lambda turn: turn.repeat):
            self._turns.setdefault(turn.prompt_ids, deque()).append(turn)

    async def write(
        self, ids: Ids, room: int, seed: int, messages: Sequence[Message], tools: Sequence[Json], extras: Extras
    ) -> Turn:
        if self._turns.get(ids):
            return self._turns[ids].popleft()
        if extras.grammar and (begun := self._with_begun_call(ids)):
            return begun
        if self._goes_on and (left := next(filter(None, self._turns.values()), None)):
            return dataclasses.replace(left.popleft(), prompt_ids=ids)
        nearest = max(self._turns, key=lambda prompt: common_prefix(prompt, ids))
        start = max(0, common_prefix(nearest, ids) - EXCERPT_TOKENS // 3)
        decode = self.framing.chat.codec.decode
        old, new = (decode(prompt[start : start + EXCERPT_TOKENS]) for prompt in (nearest, ids))
        raise RunError(f"the agent sends a request that was not recorded. It had {old!r} where it now has {new!r}")

    def _with_begun_call(self, ids: Ids) -> Turn | None:
        """Before version 5 of the episodes' format, the beginning of a forced call was part of the prompt."""
        for prompt, turns in self._turns.items():
            begun = prompt[len(ids) :]
            if (
                turns
                and prompt[: len(ids)] == ids
                and not turns[0].grammar
                and self.framing.chat.stop_ids.isdisjoint(begun)
            ):
                turn = turns.popleft()
                logprobs = (0.0,) * len(begun) + turn.logprobs
                return dataclasses.replace(turn, prompt_ids=ids, output_ids=begun + turn.output_ids, logprobs=logprobs)
        return None


@dataclasses.dataclass(frozen=True)
class AgentReplayer:
    runner: RolloutRunner

    async def __call__(self, recorded: Episode) -> Episode | Failure:
        """The episode that the same replies give today, not yet scored. A request with no recorded reply fails it."""
        chat = self.runner.chat
        framing = Framing(recorded.task, chat, self.runner.settings, had_thinking_on(recorded, chat), "replay")
        goes_on = self.runner.env_specs[recorded.task.env].hosts_agent
        try:
            return await self.runner.play(recorded.task, _RecordedTurns(framing, recorded, goes_on))
        except Exception as error:
            return as_failure(recorded.task, error)


@contextlib.asynccontextmanager
async def open_replayer(
    config: Config, env_specs: Mapping[str, EnvSpec], started: datetime | None
) -> AsyncIterator[AgentReplayer]:
    """It needs the model's tokenizer, and no weights."""
    chat, limits = load_chat(config, started)
    with tempfile.TemporaryDirectory(prefix="agentrl-") as scratch:
        async with open_player(config.agent, limits, Path(scratch), env_specs.values()) as player:
            yield AgentReplayer(RolloutRunner(env_specs, chat, limits, player))
