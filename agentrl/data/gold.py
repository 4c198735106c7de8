"""Compares the calls that were made with a task's right calls. Their order never matters."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from agentrl.data import bfcl
from agentrl.episode import Call, Json, Task
from agentrl.system.files.strict_json import frozen
from agentrl.tools.schemas import call_error


@dataclass(frozen=True)
class ExpectedCall:
    """A call that a task asks for: the tool's name, and a check of the arguments."""

    name: str
    fault: Callable[[Json], str | None]  # what is wrong with these arguments, if anything

    def met_by(self, call: Call) -> bool:
        """Whether `call` is this call."""
        return call.name == self.name and not call.error and self.fault(call.arguments) is None


def expected_calls(task: Task, fold: bfcl.Fold = bfcl.fold_loosely) -> list[ExpectedCall]:
    """The task's right calls.

    Arguments must be equal, unless the row has BFCL's allowed values. Then strings are compared after `fold`.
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
            fault = functools.partial(_find_difference, gold=call.arguments)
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


def parameters_of(task: Task, name: str) -> Json:
    """The schema of the named tool's parameters. Empty if the task has none for it."""
    for tool in task.tools or ():
        if isinstance(tool, dict) and tool["function"]["name"] == name:
            return tool["function"].get("parameters", {})
    return {}


def _find_difference(arguments: Json, gold: Json) -> str | None:
    for key, value in gold.items():
        if key not in arguments:
            return f"{key} is missing"
        if frozen(arguments[key]) != frozen(value):
            return f"{key} is wrong"
    for key in arguments:
        if key not in gold:
            return f"{key} is not expected"
    return None
