"""Writes the tasks of the `multiply` environment. A held-out pair of factors is not trained on in either order."""

import argparse
import itertools
import json
import random
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--low", type=int, default=10, help="the least factor")
    parser.add_argument("--high", type=int, default=199, help="the greatest factor")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "multiply")
    options, rng = parser.parse_args(), random.Random(0)
    if not 2 <= options.high - options.low <= 3000:
        parser.error("--high must be 2 to 3000 above --low")
    pairs = list(itertools.combinations_with_replacement(range(options.low, options.high + 1), 2))
    pairs = rng.sample(pairs, min(len(pairs), 1200))
    options.out.mkdir(parents=True, exist_ok=True)
    for name, own in (("heldout", pairs[: len(pairs) // 6]), ("train", pairs[len(pairs) // 6 :])):
        rows = (
            {
                "id": f"{a}x{b}",
                "messages": [{"role": "user", "content": f"{a} * {b} ="}],
                "answers": [str(a * b)],
            }
            for a, b in (rng.sample(pair, 2) for pair in own)
        )
        (options.out / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


if __name__ == "__main__":
    main()
