"""Two calls and one rule: list a customer's orders, then cancel the named one if it is pending, or else refund it.

The tools enforce nothing, so a policy that always takes the same action earns half.
"""

import random
from collections.abc import Iterator
from typing import Any

from agentrl import Environment, Episode, Observation, Reply, Step, Task, run_calls, tool

State = dict[str, Any]  # {"customer": NAME, "orders": [{"id": ..., "item": ..., "status": ...}]}

POLICY = (
    "You handle a shop's returns. First list the customer's orders. Then, if the order that they name is pending, "
    "cancel it. If it is delivered, refund it."
)
ACTIONS = {"pending": "cancel_order", "delivered": "refund_order"}
REQUESTS = (
    "This is {customer}. I don't want the {item} any more.",
    "My name is {customer}. I changed my mind about the {item}.",
    "{customer} here. I ordered the {item} by mistake.",
    "I no longer need the {item}. The account is under {customer}.",
)
# No split shares a customer or an item with another.
CUSTOMERS = {
    "train": "Ana Ben Carla Dev Elif Farid Greta Hugo Ines Jon Kira Luis Mei Noor Omar Petra",
    "dev": "Quinn Rosa Sam Tara Umar Vera",
    "heldout": "Wen Ximena Yusuf Zoe Arlo Bea",
}
ITEMS = {
    "train": "lamp desk chair kettle pillow mirror ladder basket candle hammer blanket bucket phone oven rug fan",
    "dev": "sofa clock towel shelf broom teapot",
    "heldout": "carpet helmet toaster jacket printer guitar",
}
SIZES = {"train": 1000, "dev": 48, "heldout": 96}


@tool
def list_orders(state: State, customer: str) -> list[State]:
    """A customer's orders, each with its id, item and status."""
    if customer.casefold() != state["customer"].casefold():
        raise LookupError("no such customer")
    return state["orders"]


@tool
def cancel_order(order_id: str) -> str:
    """Cancel an order."""
    return "cancelled"


@tool
def refund_order(order_id: str) -> str:
    """Refund an order."""
    return "refunded"


class Orders(Environment):
    """A task has the shop's records in `state`, and the one right action in `goal`. The first action ends it."""

    rewards = ("success",)

    def load_tasks(self, split: str) -> Iterator[dict[str, Any]]:
        rng = random.Random(split)
        for index in range(SIZES.get(split, 0)):
            customer = rng.choice(CUSTOMERS[split].split())
            items = rng.sample(ITEMS[split].split(), 3)
            ids = rng.sample(range(100, 1000), 3)
            orders = [
                {"id": f"A{number}", "item": item, "status": rng.choice(list(ACTIONS))}
                for number, item in zip(ids, items, strict=True)
            ]
            named = rng.choice(orders)
            named["status"] = list(ACTIONS)[index % 2]
            request = rng.choice(REQUESTS).format(customer=customer, item=named["item"])
            yield {
                "messages": [{"role": "system", "content": POLICY}, {"role": "user", "content": request}],
                "state": {"customer": customer, "orders": orders},
                "goal": [ACTIONS[named["status"]], {"order_id": named["id"]}],
            }

    async def reset(self, task: Task) -> Observation:
        return Observation(task.messages, self.tools)

    async def step(self, reply: Reply) -> Step:
        results = await run_calls(reply.calls, self.tools)
        has_acted = any(call.name in ACTIONS.values() for call in reply.calls)
        return Step(results, done=has_acted or not reply.calls)

    def succeeded(self, episode: Episode) -> bool:
        actions = [[call.name, call.arguments] for call in episode.calls if call.name in ACTIONS.values()]
        return actions == [episode.task.extra["goal"]]
