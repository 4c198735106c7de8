"""Writes the tasks of the `todo` environment. The wordings are model-written; held-out tasks have unseen chores."""

import json
import random
from pathlib import Path
from typing import Any

VERBS = ["clean", "fix", "paint", "sell", "move", "check", "order", "return"]
THINGS = ["bike", "desk", "lamp", "door", "sofa", "fence", "clock", "boat", "piano", "stove"]
WORDINGS = {
    "add_item": ["Add {} to my list.", "Remind me to {}.", "I also need to {}."],
    "finish_item": ["Mark {} as done.", "Tick off {}.", "I managed to {}."],
    "remove_item": ["Remove {} from my list.", "Delete {}.", "I no longer need to {}."],
}


def _row(name: str, chores: list[str], rng: random.Random) -> dict[str, Any]:
    chosen = rng.sample(chores, 5)
    start, new = dict.fromkeys(chosen[:3], False), chosen[3:]
    goal, old, requests, calls = dict(start), rng.sample(chosen[:3], 2), [], []
    for tool in rng.choices(list(WORDINGS), k=rng.randint(1, 2)):
        title = new.pop() if tool == "add_item" else old.pop()
        goal[title] = tool == "finish_item"
        if tool == "remove_item":
            del goal[title]
        requests.append(rng.choice(WORDINGS[tool]).format(title))
        calls.append({"name": tool, "arguments": {"title": title}})
    row = {"id": name, "messages": [{"role": "user", "content": requests[0]}], "calls": calls}
    return row | {"state": {"items": start}, "goal": goal} | ({"then": requests[1]} if requests[1:] else {})


def generate(seed: int) -> dict[str, list[dict[str, Any]]]:
    rng = random.Random(seed)
    chores = rng.sample([f"{verb} the {thing}" for verb in VERBS for thing in THINGS], len(VERBS) * len(THINGS))
    sets = {"train": (chores[20:], 300), "heldout": (chores[:20], 60)}
    return {name: [_row(f"{name}-{i}", own, rng) for i in range(count)] for name, (own, count) in sets.items()}


if __name__ == "__main__":
    (folder := Path(__file__).parent / "todo").mkdir(exist_ok=True)
    for name, rows in generate(0).items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
