"""How far the `support` environment's held-out tasks can be solved without following the policy.

Each of its own fixed policies is handed more than a model gets: it need look nothing up, and it knows the new address.
"""

import asyncio
from collections.abc import Callable, Iterable
from functools import partial
from statistics import fmean

from agentrl import Call, Reply, Task
from agentrl.config.parsing import parse_config
from agentrl.rollout.fixed_policies import POLICIES as GENERAL_POLICIES
from agentrl.rollout.session import EnvSpec
from agentrl.rollout.sources import ReplySource, SavedSource
from agentrl.system.files.modules import load_module
from agentrl.system.files.reading import builtin_folder
from agentrl.training.setup.environments import open_env_specs
from agentrl.training.setup.tasks import load_tasks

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
    "every action at once": every_action,
    **{f"always {action}": partial(always, action) for action in ACTIONS},
    "the first record": first_record,
    "the request alone": without_looking,
}


def successes() -> dict[str, float]:
    """Of the policies above, and of those that `--dry_run` tries on any environment."""
    tasks = load_tasks("support", "heldout", "data")
    config = parse_config(["--env=support"])

    async def rate(spec: EnvSpec, sources: Iterable[ReplySource]) -> float:
        solved = []
        for task, source in zip(tasks, sources, strict=True):
            async with spec.open(task, config.rollout) as session:
                solved.append(bool((await session.play(source)).success))
        return fmean(solved)

    async def rates(spec: EnvSpec) -> dict[str, float]:
        sources: dict[str, list[ReplySource]] = {}
        for name, policy_class in GENERAL_POLICIES.items():
            sources[name] = [policy_class(task, tasks) for task in tasks]
        for name, policy in POLICIES.items():
            sources[name] = [SavedSource([Reply(calls=tuple(policy(task)))]) for task in tasks]
        return {name: await rate(spec, own) for name, own in sources.items()}

    with open_env_specs(config) as env_specs:
        return asyncio.run(rates(env_specs[""]))


if __name__ == "__main__":
    for policy_name, success in successes().items():
        print(f"{policy_name:22} {success:.3f}")
