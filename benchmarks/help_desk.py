"""The agent workload: a long system prompt, 20 tools, and tasks of four dependent calls and an answer.

The tools keep no state, and make their records up from the id, so that TRL can call the same functions.
"""

import random
from collections.abc import Sequence
from typing import Any

from agentrl import Call, Environment, Episode, Observation, Reply, Step, Task, run_calls, tool

Record = dict[str, Any]

NUM_TASKS = 200
SYSTEM_PROMPT = """\
You are the help desk agent of an online shop for furniture and household goods. You work on one ticket at a time, and \
you have tools to read and to change the shop's records.

How to work
1. Read the ticket first. It names the customer and the order that it is about.
2. Read the customer's record, so that you know their name, their plan and the language that they speak.
3. Read the order. Never rely on what the customer remembers of it, since people mix their orders up.
4. If the question is about a delivery, read the order's shipment, which has the carrier and the expected day.
5. Answer in one or two plain sentences. Say only what the records show.

Rules on money
- A refund is possible within thirty days of delivery, or at any time if the goods arrived damaged.
- A refund of more than five hundred euros needs the approval of a supervisor. Escalate such a ticket, and say so.
- Offer a voucher only for a delay of more than a week, and for no more than a tenth of the order's value.
- Never ask for a card number, and never repeat one that a customer has written.

Rules on deliveries
- An address can be changed until the parcel has left the warehouse. After that, only the carrier can redirect it.
- A parcel counts as lost when the carrier has not scanned it for ten working days. Open a claim and send a new one.
- Large furniture is delivered by appointment. Offer the earliest free slot, and book it only when the customer agrees.

Rules on returns
- Goods may be returned within thirty days if they are unused. Furniture that was made to measure can't be returned.
- Assembled furniture need not be taken apart. Our drivers collect it, at no cost if it was faulty or not as described.
- Ask for a photograph of any damage, but do not make the return depend on it.
- A customer who returns a part of an order gets back the price of that part, and not the cost of the delivery.

Rules on the warranty
- Everything has a warranty of two years from its delivery, and sofas and mattresses have one of five years.
- The warranty covers faults of material and of workmanship. It does not cover wear, stains, or damage by pets.
- Offer a spare part before a replacement, and a replacement before a refund.
- If the same item fails for a second time, let the customer choose between a replacement and a refund.

Rules on privacy
- Speak of an order only with the customer who placed it.
- Internal notes are for colleagues. Do not quote them to the customer.
- If a customer asks for their data to be erased, escalate the ticket to the privacy team, and change nothing yourself.

Style
- Be brief, friendly and exact. Do not apologise more than once, and promise nothing that the records do not support.
- Call one tool at a time, and wait for its result before you go on.
- If a tool reports an error, read it, correct your call, and try once more. If that fails too, escalate the ticket.
- Close a ticket only when the customer has confirmed that the matter is settled."""

NAMES = ["Alma", "Boris", "Chen", "Dana", "Emil", "Farah", "Goran", "Hana"]
ITEMS = ["oak table", "floor lamp", "wool rug", "book shelf", "desk chair", "linen sofa"]
CARRIERS = ["Swift", "North Post", "Blue Van", "City Cargo"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"]
QUESTIONS = ["Where is my parcel?", "When will my order arrive?", "Who is delivering my order, and when?"]
ANSWERS = [
    "Your {item} is with {carrier}, and should arrive on {day}.",
    "Hello {name}, {carrier} will bring your {item} on {day}.",
    "The parcel is on its way with {carrier}. Expect it on {day}.",
]


def _id(letter: str, rng: random.Random) -> str:
    return f"{letter}{rng.randrange(100, 1000)}"


@tool
def get_ticket(ticket: str) -> Record:
    """Reads a ticket: who wrote it, which order it is about, how it came in, its priority, and whether it is open."""
    rng = random.Random(ticket)
    return {"customer": _id("C", rng), "order": _id("R", rng), "channel": "email", "priority": "normal", "open": True}


@tool
def get_customer(customer: str) -> Record:
    """Reads a customer's record: their name, their plan, their language, and how many orders they have placed."""
    rng = random.Random(customer)
    return {"name": rng.choice(NAMES), "plan": "standard", "language": "English", "orders": rng.randrange(1, 30)}


@tool
def get_order(order: str) -> Record:
    """Reads an order: the item, its price in euros, the state of the payment, and the shipment that carries it."""
    rng = random.Random(order)
    return {"item": rng.choice(ITEMS), "euros": rng.randrange(20, 900), "payment": "paid", "shipment": _id("S", rng)}


@tool
def get_shipment(shipment: str) -> Record:
    """Reads a shipment: its carrier, where the parcel was last scanned, and the day on which it should arrive."""
    rng = random.Random(shipment)
    return {"carrier": rng.choice(CARRIERS), "last_scan": "regional depot", "day": rng.choice(DAYS)}


@tool
def search_articles(query: str, language: str, limit: int) -> str:
    """Searches the shop's help articles by keyword, and returns the titles and first lines of those that match best."""
    return "no match"


@tool
def list_orders(customer: str, since: str, limit: int) -> str:
    """Lists the orders that a customer has placed since a date, the newest first, each with its item and its state."""
    return "no match"


@tool
def get_invoice(order: str, language: str) -> str:
    """Reads the invoice of an order, with its line items, the tax on each of them, and the address that was billed."""
    return "no match"


@tool
def check_stock(item: str, warehouse: str) -> str:
    """Says how many pieces of an item a warehouse has, and when the next delivery from the maker is expected there."""
    return "no match"


@tool
def list_delivery_slots(order: str, earliest: str, latest: str) -> str:
    """Lists the free appointments for the delivery of large furniture between two dates, the earliest of them first."""
    return "no match"


@tool
def book_delivery_slot(order: str, slot: str, phone: str) -> str:
    """Books an appointment for a delivery. The driver calls the given number about half an hour before the arrival."""
    return "done"


@tool
def change_address(order: str, street: str, postcode: str, city: str) -> str:
    """Changes the address to which an order is delivered. It fails once the parcel has left the shop's warehouse."""
    return "done"


@tool
def cancel_order(order: str, reason: str) -> str:
    """Cancels an order that has not been shipped yet, and returns the payment by the means with which it was made."""
    return "done"


@tool
def refund_order(order: str, euros: float, reason: str) -> str:
    """Pays back a part or the whole of an order's price. The money reaches the customer within five working days."""
    return "done"


@tool
def issue_voucher(customer: str, euros: float, reason: str) -> str:
    """Gives a customer a voucher for a later purchase. It is valid for one year, and can't be exchanged for money."""
    return "done"


@tool
def create_return(order: str, reason: str, collect: bool) -> str:
    """Starts the return of an order, and sends the customer a label. Large furniture is collected from their home."""
    return "done"


@tool
def send_replacement(order: str, express: bool) -> str:
    """Sends the goods of an order once more, free of charge, to the same address. Express takes one working day."""
    return "done"


@tool
def open_claim(shipment: str, kind: str, details: str) -> str:
    """Opens a claim with the carrier for a parcel that is lost or damaged. The carrier answers within two weeks."""
    return "done"


@tool
def add_note(ticket: str, text: str) -> str:
    """Adds an internal note to a ticket, for the colleagues who work on it later. The customer never sees a note."""
    return "done"


@tool
def escalate_ticket(ticket: str, team: str, summary: str) -> str:
    """Hands a ticket over to another team, such as the supervisors or the privacy team, with a summary of the case."""
    return "done"


@tool
def close_ticket(ticket: str, resolution: str) -> str:
    """Closes a ticket for good, and sends the customer a short survey. A new message from them opens a new ticket."""
    return "done"


def solution(task: Task) -> list[Reply]:
    number = task.extra["ticket"]
    ticket = get_ticket(number)
    order = get_order(ticket["order"])
    calls = [
        Call("get_ticket", {"ticket": number}),
        Call("get_customer", {"customer": ticket["customer"]}),
        Call("get_order", {"order": ticket["order"]}),
        Call("get_shipment", {"shipment": order["shipment"]}),
    ]
    facts = get_customer(ticket["customer"]) | order | get_shipment(order["shipment"])
    return [*(Reply(calls=(call,)) for call in calls), Reply(random.Random(number).choice(ANSWERS).format(**facts))]


def progress(episode: Episode) -> float:
    """The share of the solution's calls that were made, less a little for a long answer."""
    made = [(call.name, call.arguments) for call in episode.calls]
    wanted = [(call.name, call.arguments) for reply in solution(episode.task) for call in reply.calls]
    return sum(call in made for call in wanted) / len(wanted) - len(episode.replies[-1].content) / 1000


class HelpDesk(Environment):
    rewards = (progress,)

    def load_tasks(self, split: str) -> list[Task]:
        rng = random.Random(split)
        tasks = []
        for number in rng.sample(range(100, 1000), NUM_TASKS):
            question = {"role": "user", "content": f"Ticket T{number}: {rng.choice(QUESTIONS)}"}
            messages = ({"role": "system", "content": SYSTEM_PROMPT}, question)
            tasks.append(Task(str(number), messages, extra={"ticket": f"T{number}"}))
        return tasks

    async def reset(self, task: Task) -> Observation:
        return Observation(task.messages, self.tools)

    async def step(self, reply: Reply) -> Step:
        return Step(await run_calls(reply.calls, self.tools), done=not reply.calls)

    def demonstrate(self, task: Task) -> Sequence[Reply]:
        return solution(task)
