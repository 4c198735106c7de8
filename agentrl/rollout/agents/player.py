"""Plays one episode with the user's agent, in the place of an environment."""

import asyncio
import contextlib
import dataclasses
import difflib
import logging
import math
import os
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from agentrl.config.settings import AGENT_TERM, AgentSettings, RolloutSettings
from agentrl.environment import Endpoint
from agentrl.episode import NO_RESULT, Episode, StopReason, Task
from agentrl.errors import InputError, suggest
from agentrl.rollout.agents.api_session import ApiAgentSession
from agentrl.rollout.agents.branches import to_episode
from agentrl.rollout.agents.command import read_result
from agentrl.rollout.agents.in_process import AgentObject
from agentrl.rollout.agents.in_workspace import WorkspaceCommand
from agentrl.rollout.agents.limits import limit_behind
from agentrl.rollout.agents.programs import AgentCommand, AgentCrashed, AgentFunction, AgentProgram
from agentrl.rollout.agents.server import AgentServer, open_server
from agentrl.rollout.agents.session import AgentSession, PolicySession
from agentrl.rollout.preflight import try_starting
from agentrl.rollout.rewards.scorer import Scorer
from agentrl.rollout.session import EnvSpec
from agentrl.rollout.sources import ApiSource, TokenSource
from agentrl.system.files import strict_json
from agentrl.system.files.given import given_object, is_given
from agentrl.system.timeouts.faults import CallFault, CallTimeout

log = logging.getLogger(__name__)

LOG_FILE = "agent.log"
RESULT_KEYS = ("reward", "answer", "success")
LIMITS = {
    StopReason.TURNS: "--rollout.turns, or the agent's own",
    StopReason.LENGTH: "--rollout.max_new_tokens",
    StopReason.CONTEXT: "--rollout.max_tokens",
}
MIN_TURNS_TO_JUDGE = 4  # that follow an episode's first, before a warning of branches


class AgentPlayer(ABC):
    """Runs the agent against an endpoint of its own, and makes an episode of what the model said there."""

    def __init__(self, settings: RolloutSettings) -> None:
        self._settings = settings
        self._slots = asyncio.Semaphore(settings.concurrency) if settings.concurrency else contextlib.nullcontext()
        self._later_turns = 0
        self._later_branches = 0
        self._has_warned = False
        self._has_told_of_fault = False
        self._insists = False  # whether the agent has been seen to go on asking when its turns are used up

    async def play(self, task: Task, source: TokenSource | ApiSource, spec: EnvSpec, is_last_try: bool) -> Episode:
        """The episode, with what is known of its result but not yet scored. Raises if the machinery failed."""
        session = PolicySession(source) if isinstance(source, TokenSource) else ApiAgentSession(source, self._settings)
        async with self._slots:
            session.ends_with_its_turns = self._insists
            try:
                episode = await self._play(task, session, spec, is_last_try)
            finally:
                self._insists |= session.has_insisted_on_a_turn
        self._watch_branches(episode, session.difference)
        return episode

    @abstractmethod
    async def check(self, env_specs: Mapping[str, EnvSpec], tasks: Sequence[Task]) -> None:
        """Refuses now a task that the agent could not start later."""

    @abstractmethod
    async def _play(self, task: Task, session: AgentSession, spec: EnvSpec, is_last_try: bool) -> Episode: ...

    def _watch_branches(self, episode: Episode, difference: str | None) -> None:
        self._later_turns += len(episode.all_turns) - 1
        self._later_branches += len(episode.earlier_branches)
        most_branch = self._later_turns >= MIN_TURNS_TO_JUDGE and 2 * self._later_branches > self._later_turns
        if most_branch and difference and not self._has_warned:
            self._has_warned = True
            log.warning(
                "Most of the agent's requests don't continue the one before, so they share fewer tokens and training "
                "is slower. On task %s, the first such request differs in that %s",
                episode.task.id,
                difference,
            )


class _ProgramPlayer(AgentPlayer):
    """The agent runs on this machine, and gives its own result."""

    def __init__(self, program: AgentProgram, server: AgentServer, settings: RolloutSettings) -> None:
        super().__init__(settings)
        self._program = program
        self._server = server

    async def check(self, env_specs: Mapping[str, EnvSpec], tasks: Sequence[Task]) -> None:
        """It can't be tried without the model."""

    async def _play(self, task: Task, session: AgentSession, spec: EnvSpec, is_last_try: bool) -> Episode:
        result = None
        with self._server.admitting(session) as endpoint:
            try:
                result = await self._run(task, endpoint, session)
            except CallFault as fault:
                # An SDK raises or retries when the model has used up its turns or tokens: the model's doing.
                limit = session.limit_reached
                if not limit and isinstance(fault, AgentCrashed) and session.exchanges:
                    so_far = to_episode(task, session.exchanges, _stop_reason(session))
                    limit = limit_behind(str(fault), so_far, self._settings.turns, is_last_try)
                if not limit and not session.engine_error:
                    raise
                session.limit_reached = limit
                self._tell_of_fault_at_limit(session, fault)

        episode = _with_result(_episode_of(task, session, "Does it use the URL and the key?"), result, spec.scorer)
        if session.limit_reached and not episode.rewards and not episode.success:
            episode = dataclasses.replace(episode, rewards={NO_RESULT: 0.0})
        return episode

    async def _run(self, task: Task, endpoint: Endpoint, session: AgentSession) -> Any:
        result = await self._program.run(task, endpoint, session.wait)
        if not isinstance(self._program, AgentCommand):
            return result
        return read_result(result, [exchange.answer.reply for exchange in session.exchanges])

    def _tell_of_fault_at_limit(self, session: AgentSession, fault: CallFault) -> None:
        """Once, in case the cause is a fault of the agent after all."""
        if session.exchanges and not session.engine_error and not self._has_told_of_fault:
            self._has_told_of_fault = True
            log.warning(
                "The model ran into a limit (%s), and then %s Such episodes count as unfinished, and rank last.",
                LIMITS[_stop_reason(session)],
                "the agent did not end." if isinstance(fault, CallTimeout) else f"{fault}".rstrip(".") + ".",
            )


class _WorkspacePlayer(AgentPlayer):
    """The agent runs in the environment's workspace, and the environment judges what it leaves.

    Once the model has replied, that holds however the agent ends. The model's commands can crash or stall the agent, so
    dropping such an episode would spare the model its reward.
    """

    def __init__(self, command: WorkspaceCommand, settings: RolloutSettings) -> None:
        super().__init__(settings)
        self._command = command

    async def check(self, env_specs: Mapping[str, EnvSpec], tasks: Sequence[Task]) -> None:
        async for _ in try_starting(env_specs, tasks, self._settings, self._command.check):
            pass

    async def _play(self, task: Task, session: AgentSession, spec: EnvSpec, is_last_try: bool) -> Episode:
        async with spec.open(task, self._settings) as env:
            await env.start()
            fault = await self._command.run(env, session)
            episode = _episode_of(task, session, f"In the workspace, {fault}")
            if fault and episode.stop is StopReason.DONE and not self._has_told_of_fault:
                self._has_told_of_fault = True
                refusal = f" A request was refused: {session.last_refusal}" if session.last_refusal else ""
                log.warning(
                    "On task %s the agent did not end well: %s.%s Such episodes are judged by what they leave.",
                    task.id,
                    fault.rstrip("."),
                    refusal,
                )
            return await env.judged(episode)


def _episode_of(task: Task, session: AgentSession, why_none: str) -> Episode:
    """Raises if the engine has failed, or if the model never replied."""
    if session.engine_error:  # even if the agent has caught it, or the model would be scored on it
        raise session.engine_error
    if not session.exchanges:
        cause = f"Its last request was refused: {session.last_refusal}" if session.last_refusal else why_none
        raise CallFault(f"the agent got no reply from the model. {cause}")
    return to_episode(task, session.exchanges, _stop_reason(session))


def _stop_reason(session: AgentSession) -> StopReason:
    if session.limit_reached:
        return session.limit_reached
    if session.exchanges and session.exchanges[-1].answer.completion.cut_off:
        return StopReason.LENGTH
    return StopReason.DONE


def _with_result(episode: Episode, result: Any, scorer: Scorer) -> Episode:
    """Takes in what the agent returned. The keys of a dict that we don't know are kept as the episode's state."""
    fields = result if isinstance(result, dict) else {"reward": result}
    others = {key: value for key, value in fields.items() if key not in RESULT_KEYS}
    if others and len(others) == len(fields):
        key = next(iter(others))
        hint = suggest(key, RESULT_KEYS)
        raise CallFault(f'the agent\'s result has "{key}", but no "reward", "answer" or "success".{hint}')

    for key, value in others.items():
        if isinstance(value, int | float) and difflib.get_close_matches(key, set(RESULT_KEYS) - set(fields), 1, 0.85):
            raise CallFault(f'the agent\'s result has "{key}".{suggest(key, RESULT_KEYS)}')

    reward = fields.get("reward")
    if reward is not None and not (isinstance(reward, int | float) and math.isfinite(reward)):
        raise CallFault(
            f"the agent's reward must be a finite number or None, not {reward!r:.100}. To hand in its final answer, "
            'return {"answer": ...}.'
        )
    if fields.get("success") not in (True, False, None):
        raise CallFault(f"the agent's success must be true, false or null, not {fields['success']!r:.100}")

    answer = fields.get("answer")
    if not isinstance(answer, str | None):
        answer = strict_json.dumps(answer)
    return dataclasses.replace(
        episode,
        rewards={} if reward is None else scorer.weigh_step({AGENT_TERM: reward}),
        success=None if fields.get("success") is None else bool(fields["success"]),
        final_answer=answer,
        state=strict_json.loads(strict_json.dumps(others)),
    )


@contextlib.asynccontextmanager
async def open_player(
    agent: AgentSettings, rollout: RolloutSettings, folder: Path | None, env_specs: Iterable[EnvSpec] = ()
) -> AsyncIterator[AgentPlayer]:
    """Starts the server and checks the agent, whose output goes to a log in `folder`, if there is one."""
    with (folder / LOG_FILE if folder else Path(os.devnull)).open("ab", buffering=0) as log_file:
        if any(spec.hosts_agent for spec in env_specs):
            yield _WorkspacePlayer(
                WorkspaceCommand(agent.command or "", agent.mounts, rollout.timeout, log_file), rollout
            )
            return
        if agent.mounts:
            raise InputError("agent.mounts is for an agent.command that runs in a workspace, as with --env workspace")

        program: AgentProgram
        if agent.run and is_given(agent.run):
            program = AgentObject(given_object(agent.run, "agent.run"), rollout.timeout)
        elif agent.run:
            program = AgentFunction(agent.run, agent.python, rollout.timeout, log_file)
        else:
            program = AgentCommand(agent.command or "", rollout.timeout, log_file)

        async with open_server() as server:
            try:
                await program.start()
                yield _ProgramPlayer(program, server, rollout)
            finally:
                await program.close()
