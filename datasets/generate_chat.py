"""Writes the open prompts of the `chat` environment. No held-out prompt has a subject of the training ones."""

import json
import random
from pathlib import Path

SUBJECTS = """
a delayed flight, a cold cup of coffee, a rainy Monday, a crowded bus, a long meeting, a noisy hotel, a burnt dinner,
a flat tyre, a slow computer, a dentist's waiting room, a tax form, an empty fridge, a broken umbrella, a traffic jam,
a three-hour film, a cheap motel, a late delivery, a math exam, a night shift, an old sofa, a lost suitcase,
a power cut, a muddy campsite, a long queue, a small apartment, a used car, an airport sandwich, a winter morning,
a leaking roof, a cancelled concert, a heavy backpack, a parking ticket, a stale cake, an alarm clock, a dull lecture,
a hospital meal, a dead battery, a job interview, a messy kitchen, a missed train, a barking dog, a foggy harbour,
a moving day, an overdue library book, a frozen pizza, a phone bill, a squeaky bicycle, a sleepless night,
a waiting list, a windy beach, a wilted plant, an office printer, a sore throat, a grey suburb, a lost football match,
a cracked screen, a laundry day, an instant soup, a steep hill, a closed museum, a wet tent, a pile of dishes,
a sold-out show, a tight shoe
"""
REQUESTS = (
    "Describe {} in one short sentence.",
    "In one short sentence, what is {} like?",
    "Write one short sentence about {}.",
    "Give your opinion of {} in a single short sentence.",
)


def main() -> None:
    subjects = [" ".join(subject.split()) for subject in SUBJECTS.split(",")]
    random.Random(0).shuffle(subjects)
    for name, own in (("heldout", subjects[:16]), ("train", subjects[16:])):
        prompts = [request.format(subject) for request in REQUESTS for subject in own]
        rows = ({"id": f"{name}-{i}", "messages": [{"role": "user", "content": p}]} for i, p in enumerate(prompts))
        (path := Path(__file__).parent / "chat" / f"{name}.jsonl").parent.mkdir(exist_ok=True)
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


if __name__ == "__main__":
    main()
