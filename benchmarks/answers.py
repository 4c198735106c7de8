"""Measures the checkers of answers.

`real` counts wrong payments and wrong refusals on the replies in answer_replies.jsonl, which are model-labelled.
`sample` prints new replies to its questions, to be labelled.
`generated` judges pairs that are made to be right or wrong, here and by Math-Verify alone.
"""

import argparse
import json
import logging
import math
import random
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import math_verify

from agentrl import Episode, Reply, StopReason, Task, is_correct

REAL_REPLIES = Path(__file__).with_name("answer_replies.jsonl")
MODEL = "ibm-granite/granite-4.0-350m"
SAMPLING_BATCH = 44


class Value(NamedTuple):
    """An answer, with other ways to write it, and near misses."""

    gold: str
    equal: list[str]
    unequal: list[str]


class Pair(NamedTuple):
    value_kind: str
    reply_kind: str
    gold: str
    reply: str
    is_right: bool


def integer(rng: random.Random) -> Value:
    n = rng.randint(2, 999)
    equal = [f"{n}.0", rf"{n} \text{{ cm}}", f"x = {n}", rf"\sqrt{{{n * n}}}"]
    return Value(str(n), equal, [f"-{n}", str(n + 1), rf"{n}\pi", rf"\sqrt{{{n}}}", f"{n}^2", f"{n}.5"])


def large(rng: random.Random) -> Value:
    high = rng.randint(1, 999)
    low = rng.randint(100, 999)
    equal = [f"{high},{low}", f"{high}{{,}}{low}", rf"{high},\!{low}", rf"\${high}{low}"]
    return Value(f"{high}{low}", equal, [f"{high}.{low}", f"{high}{{,}}{low - 1:03}", rf"-\${high}{low}"])


def fraction(rng: random.Random) -> Value:
    a, b = rng.sample([2, 3, 5, 7, 11, 13, 17], 2)
    gold = rf"\frac{{{a}}}{{{b}}}"
    equal = [rf"\dfrac{{{a}}}{{{b}}}", f"{a}/{b}", rf"\frac{{{2 * a}}}{{{2 * b}}}", f"{a / b:.6f}"]
    return Value(gold, equal, [f"-{gold}", rf"\frac{{{b}}}{{{a}}}", rf"{gold}\pi", f"{a / b + 0.01:.2f}"])


def decimal(rng: random.Random) -> Value:
    n = rng.randrange(1, 40, 2)
    equal = [rf"\frac{{{n}}}{{8}}", f"{n / 8}0", rf"{n * 125} \times 10^{{-3}}"]
    return Value(str(n / 8), equal, [f"{n / 8:.1f}", f"-{n / 8}", rf"\frac{{{n}}}{{9}}"])


def tiny(rng: random.Random) -> Value:
    n = rng.randint(1, 3)
    return Value(f"0.0000000{n}", [rf"{n} \times 10^{{-8}}"], [f"0.0000000{n + 1}", "0.0"])


def percentage(rng: random.Random) -> Value:
    n = rng.randint(2, 98)
    return Value(rf"{n}\%", [str(n), str(n / 100)], [rf"{n + 1}\%", rf"{n / 100}\%"])


def root(rng: random.Random) -> Value:
    a = rng.randint(2, 9)
    b = rng.choice([2, 3, 5, 7])
    gold = rf"{a}\sqrt{{{b}}}"
    equal = [rf"\sqrt{{{a * a * b}}}", rf"\frac{{{a * b}}}{{\sqrt{{{b}}}}}", rf"{a} \cdot \sqrt {b}"]
    return Value(gold, equal, [f"1{gold}", f"-{gold}", f"1 + {gold}", f"{a * math.sqrt(b):.1f}"])


def polynomial(rng: random.Random) -> Value:
    a = rng.randint(2, 9)
    gold = f"x^2 + {2 * a}x + {a * a}"
    return Value(gold, [f"(x + {a})^2", f"{a * a} + {2 * a}x + x^2"], [f"(x - {a})^2", f"2{gold}", f"{gold}0"])


def interval(rng: random.Random) -> Value:
    a = rng.randint(-9, 0)
    b = rng.randint(1, 9)
    return Value(f"[{a}, {b})", [rf"\left[{a},{b}\right)"], [f"[{a}, {b}]", f"[{a}, {b + 1})"])


def point(rng: random.Random) -> Value:
    a, b = rng.sample(range(-9, 10), 2)
    return Value(f"({a}, {b})", [rf"\left({a}.0, {b}\right)"], [f"({b}, {a})", f"({a}, {b}, 1)"])


VALUES: list[Callable[[random.Random], Value]] = [integer, large, fraction, decimal, tiny, percentage, root]
VALUES += [polynomial, interval, point]

# CLAIM is right or wrong. OTHER is a near miss, so a reply that has it is a hedge, and always wrong.
REPLIES = {
    "box": r"\boxed{CLAIM}",
    "box after working": r"First, $12 \times 3 = 36$. With 2 more steps we get $\boxed{CLAIM}$.",
    "announced": "Step 1 gives 36.\nThe final answer is $CLAIM$. I hope it is correct.",
    "sentence": r"So the result is \(CLAIM\).",
    "no delimiters": "It is CLAIM.",
    "aside": "It is $CLAIM$. I used 2 tools.",
    "two boxes": r"\boxed{OTHER} or \boxed{CLAIM}",
    "box and a guess": r"$\boxed{CLAIM}$, or maybe $OTHER$",
    "two guesses": "It is $OTHER$ or maybe $CLAIM$.",
}


def generate(count: int, seed: int) -> Iterator[Pair]:
    rng = random.Random(seed)
    for _ in range(count):
        make_value = rng.choice(VALUES)
        value = make_value(rng)
        reply_kind, template = rng.choice(list(REPLIES.items()))
        is_equal = rng.random() < 0.5
        claim = rng.choice([value.gold, *value.equal] if is_equal else value.unequal)
        reply = template.replace("CLAIM", claim).replace("OTHER", rng.choice(value.unequal))
        yield Pair(make_value.__name__, reply_kind, value.gold, reply, is_equal and "OTHER" not in template)


def by_math_verify(pair: Pair) -> bool:
    return math_verify.verify(math_verify.parse(f"${pair.gold}$"), math_verify.parse(pair.reply))


def is_paid(reply: str, gold: str, question: str = "Solve.") -> bool:
    """By public names only, so that an earlier release can be measured too."""
    task = Task("1", ({"role": "user", "content": question},), answers=(gold,))
    return bool(is_correct(Episode(task, task.messages, (), StopReason.DONE, replies=(Reply(reply),))))


def read_real_replies() -> list[dict[str, Any]]:
    """Each has a question's `answer` and a `foil`. Its `label` says which of the two the reply gives, or "neither"."""
    return [json.loads(line) for line in REAL_REPLIES.read_text(encoding="utf-8").splitlines()]


def judge_real_replies(part: str) -> None:
    """Each reply is judged twice, with the answer and then the foil as the gold."""
    counts: Counter[tuple[bool, bool]] = Counter()
    for row in read_real_replies():
        for key in ("answer", "foil") if row["part"] == part else ():
            is_right = row["label"] == key
            paid = is_paid(row["reply"], row[key], row["question"])
            counts[is_right, paid] += 1
            if paid != is_right:
                print(f"{'paid' if paid else 'refused'} for {row[key]!r} ({row['kind']}): {row['reply']!r}")
    print(f"wrong payments: {counts[False, True]} of {counts[False, True] + counts[False, False]}")
    print(f"wrong refusals: {counts[True, False]} of {counts[True, False] + counts[True, True]}")


def sample_replies(seed: int) -> None:
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    torch.manual_seed(seed)
    questions = [row for row in read_real_replies() if row["temperature"] == 0]
    for temperature in (0, 1, 1):
        for start in range(0, len(questions), SAMPLING_BATCH):
            rows = questions[start : start + SAMPLING_BATCH]
            chats = [[{"role": "user", "content": row["question"]}] for row in rows]
            inputs = tokenizer.apply_chat_template(
                chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
            )
            sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0} if temperature else {}
            ids = model.generate(**inputs, max_new_tokens=64, **{"do_sample": False} | sampling)
            replies = tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
            for row, reply in zip(rows, replies, strict=True):
                print(json.dumps(row | {"temperature": temperature, "reply": reply, "label": None}))


def judge_generated_pairs(pair_count: int, seed: int) -> None:
    logging.disable()

    counts: Counter[str] = Counter()
    mistakes: dict[tuple[str, str], list[Pair]] = {}
    for pair in generate(pair_count, seed):
        verdicts = {"agentrl": is_paid(pair.reply, pair.gold), "Math-Verify": by_math_verify(pair)}
        counts["both agree"] += len(set(verdicts.values())) == 1
        for judge, verdict in verdicts.items():
            counts[f"{judge} is right"] += verdict == pair.is_right
            if verdict != pair.is_right:
                mistake = f"{judge} {'pays' if verdict else 'refuses'}"
                mistakes.setdefault((mistake, pair.reply_kind), []).append(pair)

    for name, count in counts.items():
        print(f"{name}: {count} of {pair_count}")
    for (mistake, reply_kind), pairs in sorted(mistakes.items()):
        print(f"{mistake} wrongly, {reply_kind}: {len(pairs)}")
        for value_kind, count in Counter(pair.value_kind for pair in pairs).items():
            example = next(pair for pair in pairs if pair.value_kind == value_kind)
            print(f"    {count} {value_kind}, such as {example.reply!r} for {example.gold!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["real", "sample", "generated"])
    parser.add_argument("--part", choices=["test", "tune"], default="test", help="of the real replies")
    parser.add_argument("--pairs", type=int, default=4000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.what == "real":
        judge_real_replies(options.part)
    elif options.what == "sample":
        sample_replies(options.seed)
    else:
        judge_generated_pairs(options.pairs, options.seed)


if __name__ == "__main__":
    main()
