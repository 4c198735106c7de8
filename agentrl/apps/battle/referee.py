"""The `battle` tool, which the environment calls and the model never sees. It keeps the simulator's workers warm."""

import asyncio
import contextlib
import copy
import dataclasses
import functools
import importlib.util
import shlex
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from agentrl.apps.battle.maps import briefing
from agentrl.apps.battle.settings import BattleSettings
from agentrl.config.settings import ToolSettings
from agentrl.environment import Tool
from agentrl.episode import Json
from agentrl.errors import InputError, RunError
from agentrl.tools.pool import ToolError, WorkerPool
from agentrl.tools.sandbox.box import TOO_SLOW, Sandbox

MAX_CACHED_RESULTS = 4096
SEEDS_PER_TASK = 1000  # the upper limit of battle.battles, so that tasks with different seeds share no battle


class Match(NamedTuple):
    """A script on one task. It decides the result."""

    script: str
    map: str
    seed: int


class Referee:
    """Scores scripts in the simulator's workers. Equal scripts for one task are scored once."""

    def __init__(self, settings: BattleSettings, pool: WorkerPool, simulator_arguments: Json) -> None:
        """`simulator_arguments` go to every call of the workers' `fight`, beside the script, the map and the seeds."""
        self._settings = settings
        self._pool = pool
        self._simulator_arguments = simulator_arguments
        self._results: dict[Match, asyncio.Future[Json]] = {}  # the oldest first

    async def __call__(self, request: Json) -> Json:
        """For a request with only a `map`, returns the rules. With a `script` and a `seed` too, returns the result."""
        if "script" not in request:
            return self._rules(request["map"])

        match = Match(request["script"], request["map"], request["seed"])
        # Other episodes may wait for the same result, so this one must neither cancel nor change it.
        shared_result = await asyncio.shield(self._cached_fight(match))
        result = copy.deepcopy(shared_result)
        if self._settings.shaping:
            result["shaping"] = self._settings.shaping * result.get("damage", 0.0)
        return result

    def _rules(self, map_name: str) -> Json:
        text = "" if self._settings.command else briefing(map_name)  # the user's simulator has maps of its own
        return {"briefing": text, "attempts": self._settings.attempts}

    def _cached_fight(self, match: Match) -> asyncio.Future[Json]:
        if match not in self._results:
            self._results[match] = asyncio.ensure_future(self._fight(match))
            self._results[match].add_done_callback(functools.partial(self._forget_if_transient, match))
        future = self._results[match]

        if len(self._results) > MAX_CACHED_RESULTS:
            oldest = next(iter(self._results))
            del self._results[oldest]
        return future

    def _forget_if_transient(self, match: Match, future: asyncio.Future[Json]) -> None:
        """A failure or a time-out may be the busy machine's doing, so it does not stay in the cache."""
        failed = future.cancelled() or future.exception()
        if failed or future.result().get("error", "").startswith(TOO_SLOW):
            self._results.pop(match, None)

    async def _fight(self, match: Match) -> Json:
        seeds = [SEEDS_PER_TASK * match.seed + battle for battle in range(self._settings.battles)]
        arguments = {"script": match.script, "map": match.map, "seeds": seeds, **self._simulator_arguments}
        try:
            return await self._pool.call("fight", False, arguments)
        except ToolError as error:
            raise RunError(f"the simulator failed: {error}") from None


def _command_arguments(command_line: str) -> Json:
    """What `fight` in command.py needs."""
    try:
        command = shlex.split(command_line)
    except ValueError as error:
        raise InputError(f"battle.command: {error}") from None
    program = command[0] if command else ""
    if not program or not shutil.which(program):
        raise InputError(f"battle.command: there is no program {program}")
    return {"command": command}


def _smax_arguments(timeout: float, get_sandbox: Callable[[], Sandbox]) -> Json:
    """What `fight` in smax.py needs."""
    if not importlib.util.find_spec("jaxmarl"):
        raise InputError("battles need their simulator. Run make install EXTRAS=battle, or set --battle.command.")
    sandbox = get_sandbox()
    if timeout <= sandbox.settings.timeout:
        raise InputError("battle.timeout must be above sandbox.timeout, or a slow script would pass for a failure")
    return {"sandbox": dataclasses.asdict(sandbox.settings), "python": sandbox.python}


@contextlib.contextmanager
def open_battle(settings: BattleSettings, get_sandbox: Callable[[], Sandbox]) -> Iterator[Tool]:
    """Starts the workers of the user's simulator or of SMAX, and yields the tool that scores scripts in them."""
    if settings.command:
        worker_file = "command.py"
        simulator_arguments = _command_arguments(settings.command)
    else:
        worker_file = "smax.py"
        simulator_arguments = _smax_arguments(settings.timeout, get_sandbox)

    source = {"kind": "file", "path": str(Path(__file__).with_name(worker_file))}
    pool = WorkerPool([source], ToolSettings(timeout=settings.timeout, workers=settings.workers))
    with contextlib.closing(pool):
        referee = Referee(settings, pool, simulator_arguments)
        yield Tool("battle", "Scores a battle script.", {"type": "object"}, referee)
