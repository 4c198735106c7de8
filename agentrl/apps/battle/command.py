"""Battles in the user's own simulator. This runs in a worker, which is killed with its children on a time-out."""

import json
import subprocess
from typing import Any

from agentrl.environment import tool
from agentrl.episode import Json
from agentrl.system.files import strict_json

# How much of the simulator's output is quoted.
MAX_STDERR_CHARS = 300
MAX_LINE_CHARS = 200
MAX_ERROR_CHARS = 400


def _is_fraction(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value <= 1


def _parse_result(line: str) -> Json | None:
    """The result that a line of the simulator's output states, or None if it is no valid result."""
    try:
        result = strict_json.loads(line)
    except ValueError:
        return None
    if not isinstance(result, dict):
        return None

    error = result.get("error")
    win_rate: Any = result.get("win_rate", 0.0 if error else None)
    damage = result.get("damage", 0.0)
    if not _is_fraction(win_rate) or not _is_fraction(damage):
        return None
    if error:
        return {"win_rate": 0.0, "error": str(error)[:MAX_ERROR_CHARS]}
    return {"win_rate": float(win_rate), "damage": float(damage), "log": result.get("log")}


@tool
def fight(script: str, map: str, seeds: list[int], command: list[str]) -> Json:
    """Scores a script with the command. Whatever is raised here is a failure of the simulator, not of the script."""
    request = json.dumps({"script": script, "map": map, "seeds": seeds})
    process = subprocess.run(command, input=request, capture_output=True, encoding="utf-8", errors="replace")
    if process.returncode:
        stderr = process.stderr.strip()[-MAX_STDERR_CHARS:]
        raise ValueError(f"{command[0]} exited with {process.returncode}: {stderr}")

    last_line = process.stdout.strip().rpartition("\n")[2]
    result = _parse_result(last_line)
    if result is None:
        quoted = last_line[:MAX_LINE_CHARS]
        raise ValueError(f'its last line must be JSON with a "win_rate" from 0 to 1, or an "error". It is: {quoted}')
    return result
