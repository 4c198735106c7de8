"""Judges generated pairs of an answer and a reply, here and by Math-Verify alone, and lists where the two differ.

Each pair is made to be right or wrong, so both can also be held against that.
"""

import argparse
import logging
import math
import random
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import math_verify

from agentrl.rollout.rewards.answers import states_answers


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=4000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.disable()

    counts: Counter[str] = Counter()
    mistakes: dict[tuple[str, str], list[Pair]] = {}
    for pair in generate(options.pairs, options.seed):
        verdicts = {"agentrl": states_answers(pair.reply, [pair.gold])[0], "Math-Verify": by_math_verify(pair)}
        counts["both agree"] += len(set(verdicts.values())) == 1
        for judge, verdict in verdicts.items():
            counts[f"{judge} is right"] += verdict == pair.is_right
            if verdict != pair.is_right:
                mistake = f"{judge} {'pays' if verdict else 'refuses'}"
                mistakes.setdefault((mistake, pair.reply_kind), []).append(pair)

    for name, count in counts.items():
        print(f"{name}: {count} of {options.pairs}")
    for (mistake, reply_kind), pairs in sorted(mistakes.items()):
        print(f"{mistake} wrongly, {reply_kind}: {len(pairs)}")
        for value_kind, count in Counter(pair.value_kind for pair in pairs).items():
            example = next(pair for pair in pairs if pair.value_kind == value_kind)
            print(f"    {count} {value_kind}, such as {example.reply!r} for {example.gold!r}")


if __name__ == "__main__":
    main()
