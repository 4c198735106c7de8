"""How far the `support` environment's held-out tasks can be solved without following the policy.

Each fixed policy is handed more than a model gets: it need look nothing up, and it knows the new address.
"""

import copy
from collections.abc import Callable
from functools import partial
from statistics import fmean

from agentrl import Call, Episode, StopReason, Task
from agentrl.system.files.modules import load_module
from agentrl.system.files.reading import builtin_folder
from agentrl.training.setup.tasks import load_tasks

SUPPORT = load_module(builtin_folder("envs") / "support.py")
GENERATOR = load_module(builtin_folder("datasets") / "generate_support.py")
ACTIONS = ("cancel", "refund", "replace", "reroute", "expedite", "trace", "decline")

FixedPolicy = Callable[[Task], list[Call]]


def act(task: Task, action: str, order: str | None = None) -> Call:
    """The action on that order, or else on the one that the customer means."""
    [(meant, changes)] = task.extra["goal"].items()
    arguments = {"order": order or meant}
    if action == "reroute":
        arguments["city"] = changes.get("city", "")
    return Call(action, arguments)


def always(action: str, task: Task) -> list[Call]:
    return [act(task, action)]


def every_action(task: Task) -> list[Call]:
    return [act(task, action) for action in ACTIONS]


def first_record(task: Task) -> list[Call]:
    """The written policy, applied to the customer's first order."""
    state = task.extra["state"]
    order, record = next(iter(state["orders"].items()))
    request = task.extra["kind"].partition("/")[0]
    return [act(task, GENERATOR.right_action(request, record, state["stock"][record["sku"]]), order)]


def without_looking(task: Task) -> list[Call]:
    """The action that is most often right for the request."""
    likeliest = {"unwanted": "cancel", "address": "reroute", "missing": "expedite", "damaged": "replace"}
    return [act(task, likeliest[task.extra["kind"].partition("/")[0]])]


POLICIES: dict[str, FixedPolicy] = {
    "nothing": lambda task: [],
    "every action at once": every_action,
    **{f"always {action}": partial(always, action) for action in ACTIONS},
    "the first record": first_record,
    "the request alone": without_looking,
}


def succeeds(policy: FixedPolicy, task: Task) -> bool:
    state = copy.deepcopy(task.extra["state"])
    for call in policy(task):
        getattr(SUPPORT, call.name)(state, **call.arguments)
    return SUPPORT.Support().succeeded(Episode(task, (), (), StopReason.DONE, state=state))


def successes() -> dict[str, float]:
    tasks = load_tasks("support", "heldout", "data")
    return {name: fmean(succeeds(policy, task) for task in tasks) for name, policy in POLICIES.items()}


if __name__ == "__main__":
    for policy_name, success in successes().items():
        print(f"{policy_name:22} {success:.3f}")
