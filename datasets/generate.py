"""Writes the task files of the `tools` environment: python datasets/generate.py [--seed N] [--out DIR]

A subject (a sum, a city, a currency pair, a phrase) belongs to the training set or to the held-out sets, never to
both. Answers come from the tools themselves. The wordings are in phrasings.yaml.
"""

import argparse
import itertools
import json
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml

from agentrl.system.files.modules import load_module
from agentrl.system.files.reading import builtin_folder

HERE = Path(__file__).parent
PHRASINGS = yaml.safe_load((HERE / "phrasings.yaml").read_text(encoding="utf-8"))
TOOLS = {path.stem: load_module(path) for path in builtin_folder("tools").glob("*.py")}

HELD_OUT_SHARE = 0.25  # of the subjects

# The most tasks of each kind of question.
TRAIN_TASKS = 100
# With fewer tasks that need no call, always calling pays so well that a policy stops trying anything else.
TRAIN_TASKS_WITHOUT_CALL = 200
HELD_OUT_TASKS = 30
REPHRASED_TASKS = 6
CHINESE_TASKS = 4
PARALLEL_TASKS = 20
CHAINED_TASKS = 10
EXTENDED_PARALLEL_TASKS = 160
EXTENDED_CHAINED_TASKS = 80

Row = dict[str, Any]


@dataclass(frozen=True)
class Solution:
    """The right calls for a question, and its answer."""

    calls: list[Row]
    answer: str


@dataclass(frozen=True)
class Case:
    """Something to ask, before it is put into words."""

    kind: str  # the row's "kind": math, units, weather and so on
    subject: str  # cases with the same subject are held out together
    topic: str  # the key of the phrasings that fit
    slots: dict[str, Any]  # the values that fill a phrasing
    solution: Solution


def solve(tool: str, result_key: str, **arguments: Any) -> Solution:
    """Calls the tool. One field of its result is the answer."""
    function = getattr(TOOLS[tool], tool)
    result = function(**arguments)
    return Solution([{"name": tool, "arguments": arguments}], str(result[result_key]))


def math_cases(rng: random.Random) -> Iterator[Case]:
    for _ in range(200):
        a = rng.randint(101, 999)
        b = rng.randint(12, 99)
        for sign, left, right in [("*", a, b), ("+", a * 7, b * 13), ("-", a * 9, b * 7), ("/", a * b, b)]:
            expression = f"{left} {sign} {right}"
            solution = solve("calculate_math", "result", expression=expression)
            yield Case("math", expression, sign, {"a": left, "b": right}, solution)


def unit_cases(rng: random.Random) -> Iterator[Case]:
    values = rng.sample(range(2, 400), 60)
    for value, unit_pair in itertools.product(values, PHRASINGS["units"]):
        for (source, source_zh), (target, target_zh) in itertools.permutations(unit_pair):
            slots = {"value": value, "a": source, "b": target, "a_zh": source_zh, "b_zh": target_zh}
            solution = solve("unit_converter", "result", value=value, from_unit=source.lower(), to_unit=target.lower())
            yield Case("units", f"{value} {source}", "units", slots, solution)


def weather_cases(rng: random.Random) -> Iterator[Case]:
    for name, city in TOOLS["get_current_weather"].CITIES.items():
        slots = {"city": name, "city_zh": city.chinese_name}
        solution = solve("get_current_weather", "temperature", location=name)
        degrees = solution.answer.removesuffix("°C")
        yield Case("weather", name, "weather", slots, Solution(solution.calls, degrees))


def time_cases(rng: random.Random) -> Iterator[Case]:
    for zone in PHRASINGS["zones"]:
        slots = {"zone": zone, "city": zone.partition("/")[2].replace("_", " ")}
        solution = solve("get_current_time", "datetime", timezone=zone)
        clock_time = f"{datetime.fromisoformat(solution.answer):%H:%M}"
        yield Case("time", zone, "time", slots, Solution(solution.calls, clock_time))


def exchange_rate_cases(rng: random.Random) -> Iterator[Case]:
    names = TOOLS["get_exchange_rate"].NAMES
    for source, target in itertools.permutations(names, 2):
        slots = {
            "a": source,
            "b": target,
            "a_name": names[source][0],
            "b_name": names[target][0],
            "a_zh": names[source][-1],
            "b_zh": names[target][-1],
        }
        solution = solve("get_exchange_rate", "rate", from_currency=source, to_currency=target)
        yield Case("rate", source + target, "rate", slots, solution)


def translation_cases(rng: random.Random) -> Iterator[Case]:
    """Each phrase, from English into each other language and back."""
    languages = TOOLS["translate_text"].LANGUAGES
    english = 0  # its column
    for phrases, foreign in itertools.product(TOOLS["translate_text"].PHRASES, range(1, len(languages))):
        for source, target in [(english, foreign), (foreign, english)]:
            text = phrases[source]
            language = languages[target][0]
            slots = {"text": text, "language": language.title(), "language_zh": languages[target][-1]}
            solution = solve("translate_text", "translated_text", text=text, target_language=language)
            yield Case("translate", phrases[english], "translate", slots, solution)


def no_call_cases(rng: random.Random) -> Iterator[Case]:
    for country, capital in PHRASINGS["capitals"].items():
        yield Case("no_call", country, "capital", {"country": country}, Solution([], capital))
    for word, opposite in PHRASINGS["opposites"].items():
        yield Case("no_call", word, "opposite", {"word": word}, Solution([], opposite))
    for thing, colour in zip(PHRASINGS["things"], itertools.cycle(PHRASINGS["colours"])):
        yield Case("no_call", thing, "recall", {"thing": thing, "colour": colour}, Solution([], colour))


CASE_SOURCES = (
    math_cases,
    unit_cases,
    weather_cases,
    time_cases,
    exchange_rate_cases,
    translation_cases,
    no_call_cases,
)


def split_cases(cases: list[Case], rng: random.Random) -> tuple[list[Case], list[Case]]:
    """The cases to train on and those to hold out. No subject is on both sides."""
    subjects = sorted({case.subject for case in cases})
    held_out_subjects = set(rng.sample(subjects, round(HELD_OUT_SHARE * len(subjects))))
    train = [case for case in cases if case.subject not in held_out_subjects]
    held_out = [case for case in cases if case.subject in held_out_subjects]
    return train, held_out


def make_row(kind: str, question: str, calls: list[Row], answers: list[str]) -> Row:
    return {"messages": [{"role": "user", "content": question}], "calls": calls, "answers": answers, "kind": kind}


def phrase_cases(cases: list[Case], style: str, count: int, rng: random.Random) -> list[Row]:
    """Up to `count` different questions about the cases, in a style of phrasings.yaml: plain, rephrased or chinese."""
    rows = []
    for case in cases:
        kind = case.kind if style == "plain" else style
        for phrasing in PHRASINGS[style].get(case.topic, []):
            question = phrasing.format(**case.slots)
            rows.append(make_row(kind, question, case.solution.calls, [case.solution.answer]))
    return rng.sample(rows, min(count, len(rows)))


def parallel_row(cases_by_kind: dict[str, list[Case]], phrasing: str, rng: random.Random) -> Row:
    """Two questions for different tools in one message."""
    kinds = [kind for kind in cases_by_kind if kind != "no_call"]
    first_kind, second_kind = rng.sample(kinds, 2)
    [first] = phrase_cases(cases_by_kind[first_kind], "plain", 1, rng)
    [second] = phrase_cases(cases_by_kind[second_kind], "plain", 1, rng)

    question = phrasing.format(a=first["messages"][0]["content"], b=second["messages"][0]["content"])
    return make_row("parallel", question, first["calls"] + second["calls"], first["answers"] + second["answers"])


def chained_weather_row(case: Case, phrasing: str) -> Row:
    """A question whose second call converts the temperature that the first one gives."""
    first = case.solution
    second = solve("unit_converter", "result", value=int(first.answer), from_unit="celsius", to_unit="fahrenheit")
    return make_row("chained", phrasing.format(**case.slots), first.calls + second.calls, [second.answer])


def chained_rate_row(case: Case, phrasing: str, rng: random.Random) -> Row:
    """A question whose second call multiplies by the rate that the first one gives."""
    amount = rng.randint(12, 950)
    first = case.solution
    second = solve("calculate_math", "result", expression=f"{amount} * {first.answer}")
    question = phrasing.format(amount=amount, **case.slots)
    return make_row("chained", question, first.calls + second.calls, [second.answer])


def hard_multi_step_rows(cases_by_kind: dict[str, list[Case]], rng: random.Random) -> Iterator[Row]:
    phrasings = PHRASINGS["multi_step"]
    for _ in range(PARALLEL_TASKS):
        yield parallel_row(cases_by_kind, phrasings["parallel"], rng)
    for case in rng.sample(cases_by_kind["weather"], CHAINED_TASKS):
        yield chained_weather_row(case, phrasings["weather"])
    for case in rng.sample(cases_by_kind["rate"], CHAINED_TASKS):
        yield chained_rate_row(case, phrasings["rate"], rng)


def around_plain_questions(wrappers: list[str], topic: str) -> list[str]:
    """Each wrapper with each of the topic's plain phrasings as its {question}."""
    return [wrapper.replace("{question}", question) for wrapper in wrappers for question in PHRASINGS["plain"][topic]]


def extended_multi_step_rows(cases_by_kind: dict[str, list[Case]], rng: random.Random) -> Iterator[Row]:
    """`sequential` makes a demonstration wait for each call's result before it makes the next."""
    phrasings = PHRASINGS["extended"]
    for _ in range(EXTENDED_PARALLEL_TASKS):
        yield parallel_row(cases_by_kind, rng.choice(phrasings["parallel"]), rng)

    in_fahrenheit = around_plain_questions(phrasings["weather"], "weather")
    weather_questions = list(itertools.product(cases_by_kind["weather"], in_fahrenheit))
    for case, phrasing in rng.sample(weather_questions, EXTENDED_CHAINED_TASKS):
        yield chained_weather_row(case, phrasing) | {"sequential": True}

    rate_styles = [phrasings["rate"], around_plain_questions(phrasings["rate_follow_up"], "rate")]
    for case in rng.choices(cases_by_kind["rate"], k=EXTENDED_CHAINED_TASKS):
        yield chained_rate_row(case, rng.choice(rng.choice(rate_styles)), rng) | {"sequential": True}


def without_calls_of(rows: Iterable[Row], others: list[Row]) -> list[Row]:
    """Two cities may have one temperature, so a second call can be that of a held-out task."""
    taken = [call for row in others for call in row["calls"]]
    return [row for row in rows if not any(call in taken for call in row["calls"])]


def shuffle_and_number(split: str, rows: list[Row], rng: random.Random) -> list[Row]:
    rng.shuffle(rows)
    return [{"id": f"{split}-{number}", **row} for number, row in enumerate(rows)]


def generate(seed: int) -> dict[str, list[Row]]:
    """The rows of each file, by its name."""
    rng = random.Random(seed)
    train = []
    held_out = []
    hard = []
    train_by_kind = {}
    held_out_by_kind = {}

    for make_cases in CASE_SOURCES:
        distinct_cases = {repr(case): case for case in make_cases(rng)}  # a random case may come twice
        train_cases, held_out_cases = split_cases(list(distinct_cases.values()), rng)
        kind = train_cases[0].kind
        train_by_kind[kind] = train_cases
        held_out_by_kind[kind] = held_out_cases

        train_count = TRAIN_TASKS_WITHOUT_CALL if kind == "no_call" else TRAIN_TASKS
        train += phrase_cases(train_cases, "plain", train_count, rng)
        held_out += phrase_cases(held_out_cases, "plain", HELD_OUT_TASKS, rng)
        hard += phrase_cases(held_out_cases, "rephrased", REPHRASED_TASKS, rng)
        hard += phrase_cases(held_out_cases, "chinese", CHINESE_TASKS, rng)

    for question, reply in PHRASINGS["chat"].items():
        train.append({**make_row("chat", question, [], []), "reply": reply})
    hard += hard_multi_step_rows(held_out_by_kind, rng)

    splits = {"train": train, "heldout": held_out, "hard": hard}
    files = {split: shuffle_and_number(split, rows, rng) for split, rows in splits.items()}

    multi_step = without_calls_of(extended_multi_step_rows(train_by_kind, rng), held_out + hard)
    return files | {"extended": shuffle_and_number("extended", train + multi_step, rng)}


def main() -> None:
    parser = argparse.ArgumentParser(description="Write the task files of the tools environment.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=HERE / "tools")
    args = parser.parse_args()

    args.out.mkdir(parents=True, exist_ok=True)
    for split, rows in generate(args.seed).items():
        lines = [json.dumps(row, ensure_ascii=False) + "\n" for row in rows]
        (args.out / f"{split}.jsonl").write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main()
