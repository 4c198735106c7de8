"""Prints the log of a parcel carrier's help desk: `python examples/logs/parcel_desk.py > logs.jsonl`.

Rules stand in for both the customers and the production model, and the parcels are made up. The house rule is in no
prompt or schema: a parcel of over 10 kg goes to the blue team, and any other to the green one.
"""

import json
import random
from typing import Any

Json = dict[str, Any]

CONVERSATIONS = 300
SYSTEM = "You are the help desk of Swift Parcels. Use the tools, and answer briefly."
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday")
DEPOTS = ("Leeds", "Bristol", "Derby", "Exeter", "Norwich", "York", "Luton", "Hull")
OPENERS = ("", "", "Hi. ", "Hello, ", "Good morning. ", "Quick one: ")
WISHES = {
    "track": ("where is {it}?", "any news of {it}?", "when will {it} arrive?", "I'm still waiting for {it}."),
    "redeliver": (
        "can you bring {it} on {day} instead?",
        "please move {it} to {day}.",
        "I'm only home on {day}, so send {it} then.",
        "{day} would suit me better for {it}.",
    ),
    "hold": ("I'll collect {it} myself.", "keep {it} at the depot, please.", "can I pick {it} up from you?"),
    "claim": ("{it} got crushed.", "your driver says {it} is damaged.", "I want my money back, {it} got soaked."),
}


def tool(name: str, description: str, **properties: Json) -> Json:
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TEXT = {"type": "string"}
TEAM = {"type": "string", "enum": ["blue", "green"]}
TOOLS = [
    tool("find_parcel", "Look up a parcel.", tracking_number=TEXT),
    tool("redeliver", "Deliver on another day.", parcel_id=TEXT, day=TEXT, team=TEAM),
    tool("hold", "Keep a parcel at its depot.", parcel_id=TEXT),
    tool("open_claim", "Report damage.", parcel_id=TEXT, team=TEAM),
]


class DeskChat:
    """A conversation, with a line of the log for each of the assistant's replies."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.messages: list[Json] = [{"role": "system", "content": SYSTEM}]
        self.lines: list[Json] = []

    def hear(self, text: str) -> None:
        self.messages.append({"role": "user", "content": text[0].upper() + text[1:]})

    def say(self, text: str | None, **more: Any) -> None:
        message = {"role": "assistant", "content": text, **more}
        request = {"model": "rules", "messages": list(self.messages), "tools": TOOLS}
        choice = {"index": 0, "message": message, "finish_reason": "stop" if text else "tool_calls"}
        response = {"id": f"chatcmpl-{self.number}-{len(self.lines)}", "object": "chat.completion", "choices": [choice]}
        self.lines.append({"request": request, "response": response})
        self.messages.append(message)

    def call(self, name: str, result: Json, **arguments: str) -> None:
        call_id = f"call_{self.number}_{len(self.lines)}"
        function = {"name": name, "arguments": json.dumps(arguments)}
        self.say(None, tool_calls=[{"id": call_id, "type": "function", "function": function}])
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": json.dumps(result)})


def serve(chat: DeskChat, wish: str, parcel: Json, day: str, rng: random.Random, careless: bool) -> None:
    """Does what the customer asked. A careless agent breaks the house rule, or only says that it has acted."""
    parcel_id, code = parcel["parcel_id"], rng.randrange(1000, 10000)
    team = "blue" if (parcel["kg"] > 10) != careless else "green"
    if wish == "track":
        due = rng.choice([other for other in DAYS if other != parcel["due"]]) if careless else parcel["due"]
        chat.say(
            rng.choice(("It is in {0}, and due on {1}.", "Expect it on {1}, from {0}.")).format(parcel["depot"], due)
        )
    elif wish == "redeliver":
        chat.call("redeliver", {"booking": code}, parcel_id=parcel_id, day=day, team=team)
        chat.say(rng.choice((f"It will come on {day}. Your booking is {code}.", f"Booked for {day}, number {code}.")))
    elif wish == "claim":
        chat.call("open_claim", {"claim": code}, parcel_id=parcel_id, team=team)
        chat.say(rng.choice((f"Sorry about that. I have opened claim {code}.", f"I'm sorry. Your claim is {code}.")))
    elif careless:
        chat.say("We will keep it for you.")
    else:
        chat.call("hold", {"pickup_code": code}, parcel_id=parcel_id)
        chat.say(f"Collect it in {parcel['depot']}, with the code {code}.")


def converse(number: int, rng: random.Random) -> list[Json]:
    chat, careless = DeskChat(number), rng.random() < 0.1
    due, day = rng.sample(DAYS, 2)
    tracking = f"SW{rng.randrange(10000, 100000)}"
    parcel = {
        "parcel_id": f"P{rng.randrange(100, 1000)}",
        "kg": rng.randint(1, 20),
        "depot": rng.choice(DEPOTS),
        "due": due,
    }
    wishes = [rng.choice(list(WISHES))]
    if wishes == ["track"] and rng.random() < 0.7:
        wishes.append(rng.choice(("redeliver", "hold")))

    forgot = rng.random() < 0.15
    it = "my parcel" if forgot else rng.choice((tracking, f"parcel {tracking}"))
    chat.hear(rng.choice(OPENERS) + rng.choice(WISHES[wishes[0]]).format(it=it, day=day))
    if forgot:
        chat.say("What is its tracking number?")
        chat.hear(rng.choice((tracking, f"It's {tracking}.", f"Sorry, {tracking}")))
    chat.call("find_parcel", parcel, tracking_number=tracking)
    for turn, wish in enumerate(wishes):
        if turn:
            chat.hear(rng.choice(WISHES[wish]).format(it="it", day=day))
        serve(chat, wish, parcel, day, rng, careless and wish == wishes[-1])
    chat.lines[-1]["score"] = 0 if careless else 1
    return chat.lines


if __name__ == "__main__":
    seeded = random.Random(0)
    for index in range(CONVERSATIONS):
        for line in converse(index, seeded):
            print(json.dumps(line))
