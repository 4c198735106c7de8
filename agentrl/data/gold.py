"""Compares the calls that were made with a task's right calls. Their order never matters."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from agentrl.data import bfcl
from agentrl.episode import Call, Json, Task
from agentrl.system.files.strict_json import MAX_DEPTH, frozen
from agentrl.tools.schemas import call_error


@dataclass(frozen=True)
class ExpectedCall:
    """A call that a task asks for: the tool's name, and a check of the arguments."""

    name: str
    fault: Callable[[Json], str | None]  # what is wrong with these arguments, if anything

    def met_by(self, call: Call) -> bool:
        """Whether `call` is this call."""
        return call.name == self.name and not call.error and self.fault(call.arguments) is None


def expected_calls(task: Task, offered: Sequence[Json] = (), fold: bfcl.Fold = bfcl.fold_loosely) -> list[ExpectedCall]:
    """The task's right calls.

    Arguments must be equal, and one that is left out has its default, by the `offered` schemas or else the task's own.
    A row with BFCL's allowed values is judged by BFCL's rules instead, and its strings are compared after `fold`.
    """
    expected = []
    if "possible_answer" in task.extra:
        for entry in task.extra["possible_answer"]:
            gold = bfcl.read_gold(entry)
            parameters = parameters_of(task, gold.name)
            fault = functools.partial(bfcl.find_fault, allowed=gold.allowed, parameters=parameters, fold=fold)
            expected.append(ExpectedCall(gold.name, fault))
    else:
        for call in task.calls or ():
            parameters = parameters_of(task, call.name, offered)
            fault = functools.partial(_find_difference, gold=call.arguments, schema=parameters, root=parameters)
            expected.append(ExpectedCall(call.name, fault))
    return expected


def match_calls(expected: Sequence[ExpectedCall], made: Sequence[Call]) -> dict[int, int]:
    """Gives as many calls as possible an expected call of their own. Maps indices in `made` to those in `expected`.

    This is a maximum bipartite matching, by augmenting paths. Taking the first fit could leave a call unmatched.
    """
    candidates = []  # for each expected call, the indices of the calls that meet it
    for expected_call in expected:
        candidates.append([index for index, call in enumerate(made) if expected_call.met_by(call)])
    matches: dict[int, int] = {}

    def augment(expected_index: int, visited: set[int]) -> bool:
        unmatched_first = sorted(candidates[expected_index], key=lambda index: index in matches)
        for call_index in unmatched_first:
            if call_index in visited:
                continue
            visited.add(call_index)
            if call_index not in matches or augment(matches[call_index], visited):
                matches[call_index] = expected_index
                return True
        return False

    for expected_index in range(len(expected)):
        augment(expected_index, set())
    return matches


def why_unsatisfiable(task: Task) -> str | None:
    """Why no valid calls can meet the task, as far as its own row tells. None if some can."""
    calls = task.calls or ()
    if "possible_answer" in task.extra:
        for expected, call in zip(expected_calls(task), calls, strict=False):
            fault = expected.fault(call.arguments)
            if fault:
                return f"{call.name}: {fault}"
        return None

    tools = task.tools or ()
    schemas = [tool for tool in tools if isinstance(tool, dict)]
    if not schemas:
        return None
    for call in calls:
        if call.name in tools:  # offered by name, so the row lacks its schema
            continue
        fault = call_error(call, schemas)
        if fault:
            return f"{call.name}: {fault}"
    return None


def parameters_of(task: Task, name: str, offered: Sequence[Json] = ()) -> Json:
    """The schema of the named tool's parameters. Empty if none is offered, and the task has none."""
    for tool in [*offered, *(task.tools or ())]:
        if isinstance(tool, dict) and tool["function"]["name"] == name:
            return tool["function"].get("parameters", {})
    return {}


def _find_difference(arguments: Json, gold: Json, schema: Any, root: Json, depth: int = 0) -> str | None:
    """`schema` is that of the two objects, and `root` that of all parameters, into which its references lead."""
    parts = _parts(schema, root)
    properties = {key: value for part in parts for key, value in part.get("properties", {}).items()}
    required = [key for part in parts if isinstance(part.get("required"), list) for key in part["required"]]

    for key in gold | arguments:
        defaults = [part["default"] for part in _parts(properties.get(key), root) if "default" in part]
        if (key in required or not defaults) and not (key in arguments and key in gold):
            return f"{key} is missing" if key in gold else f"{key} is not expected"
        default = defaults[0] if defaults else None
        if not _is_same(arguments.get(key, default), gold.get(key, default), properties.get(key), root, depth + 1):
            return f"{key} is wrong"
    return None


def _is_same(value: Any, gold: Any, schema: Any, root: Json, depth: int) -> bool:
    if frozen(value) == frozen(gold):
        return True
    if depth > MAX_DEPTH:  # a default can hold itself
        return False
    if isinstance(value, dict) and isinstance(gold, dict):
        return _find_difference(value, gold, schema, root, depth) is None
    if isinstance(value, list) and isinstance(gold, list) and len(value) == len(gold):
        items = next((part["items"] for part in _parts(schema, root) if "items" in part), None)
        return all(_is_same(first, second, items, root, depth + 1) for first, second in zip(value, gold, strict=True))
    return False


def _parts(schema: Any, root: Json) -> list[Json]:
    """The schema, and those that surely apply with it: what it refers to, and its one choice other than null."""
    parts: list[Json] = []
    waiting = [schema]
    while waiting:
        part = waiting.pop()
        if not isinstance(part, dict) or any(part is seen for seen in parts):
            continue
        parts.append(part)
        waiting += part.get("allOf", ())
        choices = [choice for choice in part.get("anyOf") or part.get("oneOf") or () if choice != {"type": "null"}]
        if len(choices) == 1:
            waiting += choices
        if part.get("$ref", "").startswith("#"):
            target: Any = root
            for name in part["$ref"].split("/")[1:]:
                target = target.get(name) if isinstance(target, dict) else None
            waiting.append(target)
    return parts
