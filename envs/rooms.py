"""Three calls, each of which needs the last one's result: find a person's team, find its room, and book that.

A small model seldom finds this chain by itself. Every training task has a `hint` that names it.
"""

import random
from collections.abc import Iterator
from typing import Any

from agentrl import Environment, Episode, Observation, Reply, Step, Task, run_calls, tool

State = dict[str, Any]  # {"person": NAME, "team": NAME, "room": NAME, "booked": [[room, day]]}

HINT = "Call find_team with the person's name, then find_room with that team, then book_room with that room."
REQUESTS = (
    "Book the room of {person}'s team for {day}.",
    "{person} needs their team's room on {day}. Please book it.",
    "Reserve the room that {person}'s team uses, for {day}.",
)
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday")
# No split shares a person or a team with another.
PEOPLE = {
    "train": "Ana Ben Carla Dev Elif Farid Greta Hugo Ines Jon Kira Luis Mei Noor Omar Petra",
    "dev": "Quinn Rosa Sam Tara Umar Vera",
    "heldout": "Wen Ximena Yusuf Zoe Arlo Bea",
}
TEAMS = {
    "train": "Billing Design Growth Legal Mobile Payments Research Sales",
    "dev": "Finance Search Support",
    "heldout": "Hardware Platform Security",
}
SIZES = {"train": 1000, "dev": 48, "heldout": 96}


@tool
def find_team(state: State, person: str) -> State:
    """The team that a person is in."""
    if person.casefold() != state["person"].casefold():
        raise LookupError("no such person")
    return {"team": state["team"]}


@tool
def find_room(state: State, team: str) -> State:
    """The room that a team uses."""
    if team.casefold() != state["team"].casefold():
        raise LookupError("no such team. find_team gives a person's team")
    return {"room": state["room"]}


@tool
def book_room(state: State, room: str, day: str) -> str:
    """Book a room for a day."""
    if room != state["room"]:
        raise LookupError("no such room. find_room gives a team's room")
    state["booked"].append([room, day.capitalize()])
    return "booked"


class Rooms(Environment):
    """A task has the office's records in `state`, and the day to book in `day`. A booking ends it."""

    rewards = ("success",)

    def load_tasks(self, split: str) -> Iterator[dict[str, Any]]:
        rng = random.Random(split)
        for _ in range(SIZES.get(split, 0)):
            person = rng.choice(PEOPLE[split].split())
            day = rng.choice(DAYS)
            room = f"{rng.choice('ABCDE')}{rng.randrange(100, 500)}"
            yield {
                "messages": [{"role": "user", "content": rng.choice(REQUESTS).format(person=person, day=day)}],
                "state": {"person": person, "team": rng.choice(TEAMS[split].split()), "room": room, "booked": []},
                "day": day,
                "hint": HINT,
            }

    async def reset(self, task: Task) -> Observation:
        return Observation(task.messages, self.tools)

    async def step(self, reply: Reply) -> Step:
        results = await run_calls(reply.calls, self.tools)
        has_booked = any("booked" in result["content"] for result in results)
        return Step(results, done=has_booked or not reply.calls)

    def succeeded(self, episode: Episode) -> bool:
        return episode.state["booked"] == [[episode.state["room"], episode.task.extra["day"]]]
