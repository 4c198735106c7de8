"""Battles in JaxMARL's SMAX. This runs in a warm worker. Units go into the sandbox, and orders are checked."""

import functools
import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

os.environ["JAX_PLATFORMS"] = "cpu"  # JAX reads it on import

import jax
import numpy as np
from jaxmarl.environments.smax import HeuristicEnemySMAX, map_name_to_scenario

from agentrl.apps.battle import guest as guest_program
from agentrl.config.settings import SandboxSettings
from agentrl.environment import tool
from agentrl.episode import Json
from agentrl.tools.sandbox.box import Guest, OverLimit, Sandbox

ORDERS = [*guest_program.MOVES, "stop"]  # SMAX's first actions, in its order. An attack on each enemy follows them.
MAX_ANSWER_BYTES = 2**20
MAX_ERROR_CHARS = 400

Frame = list[Json]  # all units of one battle at one tick, dead or alive, the allies first


class BadScript(Exception):
    """The script is at fault. The model sees the message."""


class Sides(NamedTuple):
    """The living units of a battle."""

    allies: list[Json]
    enemies: list[Json]


class Battlefield:
    """A map. All battles of a script advance side by side, so that a tick is one exchange with the sandbox."""

    def __init__(self, map_name: str) -> None:
        self.env = HeuristicEnemySMAX(scenario=map_name_to_scenario(map_name))
        self.num_allies = self.env.num_allies
        self._attack_ranges = np.asarray(self.env.unit_type_attack_ranges)
        self.reset = jax.jit(jax.vmap(self._reset_one))  # seeds [battles] -> keys, states
        self.step = jax.jit(jax.vmap(self._step_one))  # keys, states, actions [battles, allies] -> keys, states

    def _reset_one(self, seed: Any) -> tuple[Any, Any]:
        key, reset_key = jax.random.split(jax.random.PRNGKey(seed))
        _, state = self.env.reset(reset_key)
        return key, state

    def _step_one(self, key: Any, state: Any, actions: Any) -> tuple[Any, Any]:
        key, step_key = jax.random.split(key)
        actions_by_agent = dict(zip(self.env.agents, actions, strict=True))
        _, state, *_ = self.env.step_env(step_key, state, actions_by_agent)
        return key, state

    def frames(self, states: Any) -> list[Frame]:
        """The current frame of each battle."""
        types = np.asarray(states.state.unit_types).tolist()  # [battles, units]
        positions = np.asarray(states.state.unit_positions).tolist()  # [battles, units, 2]
        healths = np.asarray(states.state.unit_health).tolist()  # [battles, units]
        cooldowns = np.asarray(states.state.unit_weapon_cooldowns).tolist()  # [battles, units]
        return [self._frame(*battle) for battle in zip(types, positions, healths, cooldowns, strict=True)]

    def _frame(
        self, types: list[int], positions: list[list[float]], healths: list[float], cooldowns: list[float]
    ) -> Frame:
        units = []
        for index, unit_type in enumerate(types):
            x, y = positions[index]
            unit = {
                "id": index if index < self.num_allies else index - self.num_allies,  # within its side
                "kind": self.env.unit_type_names[unit_type],
                "x": x,
                "y": y,
                "health": healths[index],
                "cooldown": max(cooldowns[index], 0.0),
                "range": float(self._attack_ranges[unit_type]),
            }
            units.append(unit)
        return units

    def living_units(self, frame: Frame) -> Sides:
        """The units of a frame that have health left."""
        allies = [unit for unit in frame[: self.num_allies] if unit["health"] > 0]
        enemies = [unit for unit in frame[self.num_allies :] if unit["health"] > 0]
        return Sides(allies, enemies)


@functools.cache
def _battlefield(map_name: str) -> Battlefield:
    """Cached, because JAX takes seconds to compile a map."""
    return Battlefield(map_name)


def _find_target(order: Any, enemies: Sequence[Json]) -> Json:
    if type(order) is int:
        for enemy in enemies:
            if enemy["id"] == order:
                return enemy
    quoted = str(order)[: guest_program.MAX_ORDER_CHARS]
    raise BadScript(f"an order is one of the enemies or of {', '.join(ORDERS)}, not {quoted}")


def _to_action(order: Any, ally: Json, enemies: Sequence[Json]) -> int:
    """SMAX's number for an order. An attack on an enemy that is out of range becomes a move towards it."""
    if isinstance(order, str) and order in ORDERS:
        return ORDERS.index(order)

    target = _find_target(order, enemies)
    east = target["x"] - ally["x"]
    north = target["y"] - ally["y"]
    if math.hypot(east, north) < ally["range"]:
        return len(ORDERS) + target["id"]
    if abs(east) > abs(north):
        return ORDERS.index("east" if east > 0 else "west")
    return ORDERS.index("north" if north > 0 else "south")


def _ask_for_orders(guest: Guest, running: dict[int, Sides]) -> list[list[Any]]:
    """For each running battle, an order for each ally. The script can write anything, so the answer is checked."""
    try:
        guest.send(list(running.items()))
        line = guest.read(MAX_ANSWER_BYTES, line=True)
        answer = json.loads(line) if line else "it crashed"
    except OverLimit as error:
        raise BadScript(str(error)) from None
    except (ValueError, RecursionError):
        answer = None

    if isinstance(answer, str):
        raise BadScript(answer[:MAX_ERROR_CHARS])
    if not isinstance(answer, list) or len(answer) != len(running):
        raise BadScript("it wrote something other than orders")
    for orders, sides in zip(answer, running.values(), strict=True):
        if not isinstance(orders, list) or len(orders) != len(sides.allies):
            raise BadScript(f"act must return one order for each of the {len(sides.allies)} allies")
    return answer


def _running_battles(field: Battlefield, histories: Sequence[list[Frame]]) -> dict[int, Sides]:
    """The battles in which both sides still have units, by number."""
    running = {}
    for battle, history in enumerate(histories):
        sides = field.living_units(history[-1])
        if sides.allies and sides.enemies:
            running[battle] = sides
    return running


def _play_battles(field: Battlefield, guest: Guest, seeds: Sequence[int]) -> list[list[Frame]]:
    """Plays a battle for each seed, and returns each one's history: its frame at every tick."""
    keys, states = field.reset(np.array(seeds, np.uint32))
    histories = [[frame] for frame in field.frames(states)]
    for _ in range(field.env.max_steps):
        running = _running_battles(field, histories)
        if not running:
            break

        actions = np.full((len(seeds), field.num_allies), ORDERS.index("stop"), np.int32)
        for battle, orders in zip(running, _ask_for_orders(guest, running), strict=True):
            sides = running[battle]
            for ally, order in zip(sides.allies, orders, strict=True):
                actions[battle, ally["id"]] = _to_action(order, ally, sides.enemies)

        keys, states = field.step(keys, states, actions)
        frames = field.frames(states)
        for battle in running:
            histories[battle].append(frames[battle])
    return histories


def _outcome(field: Battlefield, seed: int, history: list[Frame]) -> Json:
    """How one battle ended. `damage` is the fraction of the enemies' health that they lost."""
    allies, enemies = field.living_units(history[-1])
    health_at_start = sum(unit["health"] for unit in history[0][field.num_allies :])
    health_at_end = sum(unit["health"] for unit in enemies)
    return {
        "seed": seed,
        "won": bool(allies) and not enemies,
        "damage": round(1 - health_at_end / health_at_start, 4),
        "allies_left": len(allies),
        "enemies_left": len(enemies),
        "ticks": len(history) - 1,
    }


def _recording(field: Battlefield, history: list[Frame]) -> Json:
    """One battle, in the form that viewer.js plays."""
    frames = []
    for frame in history:
        frames.append([[round(unit["x"], 1), round(unit["y"], 1), round(unit["health"])] for unit in frame])
    kinds = [unit["kind"] for unit in history[0]]
    return {"size": field.env.map_width, "allies": field.num_allies, "kinds": kinds, "frames": frames}


@tool
def fight(script: str, map: str, seeds: list[int], sandbox: dict[str, Any], python: str) -> Json:
    """Scores a script in SMAX. Whatever is raised here is a failure of the simulator, not of the script."""
    field = _battlefield(map)
    program = Path(guest_program.__file__).read_text("utf-8")
    try:
        with Sandbox(SandboxSettings(**sandbox), python).started(program) as guest:
            guest.send(script)
            histories = _play_battles(field, guest, seeds)
    except (BadScript, OverLimit) as error:
        reason = str(error).encode(errors="replace").decode()  # the script's own message may hold lone surrogates
        return {"win_rate": 0.0, "error": reason}

    outcomes = [_outcome(field, seed, history) for seed, history in zip(seeds, histories, strict=True)]
    return {
        "win_rate": sum(outcome["won"] for outcome in outcomes) / len(outcomes),
        "damage": sum(outcome["damage"] for outcome in outcomes) / len(outcomes),
        "battles": outcomes,
        "replay": _recording(field, histories[0]),
    }
