"""Writes small repair and shell tasks in Harbor's layout, into FOLDER/train and FOLDER/heldout.

    python datasets/generate_workspace.py FOLDER

The two splits share no wording, file name, function name or word. A third of the held-out tasks are of kinds that
training never shows, and their names hold `new-`.
"""

import argparse
import hashlib
import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

SIZES = {"train": 256, "heldout": 72}
NAMES = {
    "train": "notes report orders users items events sales tasks books games photos prices cities songs tickets stock",
    "heldout": "guests routes plants recipes shifts parcels grades tools movies trips lessons birds",
}
WORDS = {
    "train": "apple river stone cloud tiger lemon piano candle forest silver rocket window garden pepper",
    "heldout": "walnut harbor violet falcon marble ginger copper meadow saddle turtle button canyon",
}
FUNCTIONS = {"train": "combine compute merge apply process measure", "heldout": "derive resolve blend evaluate"}
SETTINGS = {"train": "port workers retries timeout width depth", "heldout": "threads delay height quota interval"}
EXTENSIONS = {"train": "tmp bak log old", "heldout": "swp orig cache part"}
OPERATORS = {"+": "sum", "*": "product", "-": "difference"}

DOCKERFILE = "FROM python:3.12-slim\nWORKDIR /app\nCOPY files/ .\n"
# It holds only a digest of the right output, since the code that it runs could read it.
TEST = """#!/bin/bash
cd /app
digest=$({{ {probe}; }} 2>/dev/null | sed -E 's/^\\s+|\\s+$//g' | grep . | sha256sum)
rm -f /logs/verifier/reward.*
if [ "$digest" = "{digest}  -" ]; then echo 1; else echo 0; fi > /logs/verifier/reward.txt
"""


@dataclass(frozen=True)
class Problem:
    """It is solved if the command `probe` prints `expected`, but for blank lines and the spaces around a line."""

    wordings: tuple[str, str, str]  # the last is for held-out tasks
    files: dict[str, str]
    solution: str
    probe: str
    expected: str
    hint: str = ""  # where the solution alone would teach the model to guess what a file holds


class Draw(random.Random):
    """Draws from the words of one split."""

    split = "train"

    def some(self, words: dict[str, str], count: int) -> list[str]:
        return self.sample(words[self.split].split(), count)

    def text_files(self, count: int) -> list[str]:
        return [f"{name}.txt" for name in self.some(NAMES, count)]


def lines(items: list[str]) -> str:
    return "".join(f"{item}\n" for item in items)


def move(draw: Draw) -> Problem:
    (file, other), [folder] = draw.text_files(2), draw.some(WORDS, 1)
    text = lines(draw.some(WORDS, 3))
    return Problem(
        (
            f"Move {file} into a new folder named {folder}.",
            f"Make a folder {folder} and move {file} there.",
            f"{file} belongs in the directory {folder}, which does not exist yet. Put it there, and leave no copy.",
        ),
        {file: text, other: "kept\n"},
        f"mkdir {folder} && mv {file} {folder}/",
        f"grep -h . {folder}/{file} {other}; ls {file}",
        f"{text}kept\n",
    )


def count(draw: Draw) -> Problem:
    source, target = draw.text_files(2)
    rows = draw.choices(draw.some(WORDS, 8), k=draw.randint(11, 40))
    return Problem(
        (
            f"Write the number of lines in {source} to {target}. Write only the number.",
            f"Count the lines of {source}, and save just the number in {target}.",
            f"How many lines does {source} have? Put that number, and nothing else, into {target}.",
        ),
        {source: lines(rows)},
        f"wc -l < {source} > {target}",
        f"grep -h . {target} {source}",
        lines([str(len(rows)), *rows]),
    )


def search(draw: Draw) -> Problem:
    (source, target), words = draw.text_files(2), draw.some(WORDS, 3)
    rows = [f"{word} {draw.randint(1, 99)}" for word in draw.sample(words * 3, 9)]
    return Problem(
        (
            f"Copy the lines of {source} that contain {words[0]} to {target}.",
            f"Save every line with the word {words[0]} from {source} in {target}.",
            f"{target} should hold just those lines of {source} that mention {words[0]}. Create it.",
        ),
        {source: lines(rows)},
        f"grep {words[0]} {source} > {target}",
        f"grep -h . {target} {source}",
        lines([row for row in rows if words[0] in row] + rows),
    )


def clean(draw: Draw) -> Problem:
    (unwanted, wanted), (folder, *names) = draw.some(EXTENSIONS, 2), draw.some(NAMES, 5)
    kept = sorted([f"{names[0]}.{wanted}", f"{folder}/{names[1]}.txt"])
    return Problem(
        (
            f"Delete all .{unwanted} files, also in subfolders.",
            f"Remove every file that ends in .{unwanted}, here and in the folders below.",
            f"This directory tree is littered with .{unwanted} files. Get rid of them, and keep the rest.",
        ),
        dict.fromkeys([*kept, f"{names[2]}.{unwanted}", f"{folder}/{names[3]}.{unwanted}"], "data\n"),
        f"find . -name '*.{unwanted}' -delete",
        "find * -type f -size +0 | LC_ALL=C sort",
        lines(kept),
    )


def order(draw: Draw) -> Problem:
    (source, target), words = draw.text_files(2), draw.some(WORDS, 5)
    rows = draw.sample(words + words[:3], 8)
    return Problem(
        (
            f"Write the lines of {source} to {target}, sorted and without duplicates.",
            f"Sort {source}, drop repeated lines, and save the result as {target}.",
            f"I need each distinct line of {source} once, in alphabetical order, in a file {target}.",
        ),
        {source: lines(rows)},
        f"sort -u {source} > {target}",
        f"grep -h . {target} {source}",
        lines(sorted(words) + rows),
    )


def _repair(
    wordings: tuple[str, str, str], file: str, text: str, old: str, new: str, check: tuple[str, str]
) -> Problem:
    """`text` is the broken file, in which `old` occurs once."""
    solution = f"cat > {file} <<'END'\n{text.replace(old, new)}END"
    hint = f"First call read_file on {file}. Then call edit_file with old {json.dumps(old)} and new {json.dumps(new)}."
    return Problem(wordings, {file: text}, solution, *check, hint)


def _calls(draw: Draw, module: str, function: str, right: Callable[[int, int], object]) -> tuple[str, str]:
    """A probe that calls the function on numbers which the model has not seen, and what it must print."""
    pairs = [(draw.randint(11, 999), draw.randint(11, 999)) for _ in range(5)]
    pairs.append(pairs[0][::-1])
    program = (
        f"import runpy; f = runpy.run_path('{module}')['{function}']; print(*(f(*x) for x in {pairs}), sep=chr(10))"
    )
    return f'timeout 20 python3 -I -c "{program}"', lines([str(right(*pair)) for pair in pairs])


def _apply(sign: str) -> Callable[[int, int], int]:
    return lambda a, b: {"+": a + b, "*": a * b, "-": a - b}[sign]


def setting(draw: Draw) -> Problem:
    file, keys = f"{draw.some(NAMES, 1)[0]}.conf", draw.some(SETTINGS, 3)
    *values, value = draw.sample(range(10, 100), 4)
    rows = [f"{key}={number}" for key, number in zip(keys, values, strict=True)]
    text = lines(draw.sample(rows, 3))
    old, new = rows[0], f"{keys[0]}={value}"
    wordings = (
        f"In {file}, set {keys[0]} to {value}. Keep the other settings.",
        f"The value of {keys[0]} in {file} is wrong. Change it to {value}.",
        f"{file} must have {value} for {keys[0]}, with everything else as it is. Correct the file.",
    )
    return _repair(wordings, file, text, old, new, (f"tr -d ' ' < {file}", text.replace(old, new)))


def operator(draw: Draw) -> Problem:
    file, [function], (a, b) = f"{draw.some(NAMES, 1)[0]}.py", draw.some(FUNCTIONS, 1), draw.some(WORDS, 2)
    right, wrong = draw.sample(sorted(OPERATORS), 2)
    wordings = (
        f"{function} in {file} should return the {OPERATORS[right]} of its arguments. Fix it.",
        f"Fix the bug in {file}: {function} must give the {OPERATORS[right]} of its two numbers.",
        f"Callers expect a {OPERATORS[right]} from {function}, but get something else. Repair {file}.",
    )
    text = f"def {function}({a}, {b}):\n    return {a} {wrong} {b}\n"
    check = _calls(draw, file, function, _apply(right))
    return _repair(wordings, file, text, f"{a} {wrong} {b}", f"{a} {right} {b}", check)


def typo(draw: Draw) -> Problem:
    file, [function], (a, b, name) = f"{draw.some(NAMES, 1)[0]}.py", draw.some(FUNCTIONS, 1), draw.some(WORDS, 3)
    sign, place = draw.choice(sorted(OPERATORS)), draw.randrange(1, len(name) - 1)
    wordings = (
        f"{function} in {file} raises a NameError. Fix it.",
        f"There is a misspelled variable in {file}. Fix it.",
        f"Calling {function} crashes, because a name is not defined. Repair {file}.",
    )
    old = f"return {name[:place]}{name[place + 1 :]}"
    text = f"def {function}({a}, {b}):\n    {name} = {a} {sign} {b}\n    {old}\n"
    return _repair(wordings, file, text, old, f"return {name}", _calls(draw, file, function, _apply(sign)))


# Only held-out tasks are of these kinds.


def join(draw: Draw) -> Problem:
    (first, second, target), words = draw.text_files(3), draw.some(WORDS, 6)
    return Problem(
        ("", "", f"Create {target} with the contents of {first}, followed by those of {second}."),
        {first: lines(words[:3]), second: lines(words[3:])},
        f"cat {first} {second} > {target}",
        f"grep -h . {target} {first} {second}",
        lines(words * 2),
    )


def head(draw: Draw) -> Problem:
    (source, target), words, number = draw.text_files(2), draw.some(WORDS, 10), draw.randint(2, 6)
    return Problem(
        ("", "", f"{target} should get the first {number} lines of {source}, and no more. Create it."),
        {source: lines(words)},
        f"head -n {number} {source} > {target}",
        f"grep -h . {target} {source}",
        lines(words[:number] + words),
    )


def comparison(draw: Draw) -> Problem:
    file, [function], (a, b) = f"{draw.some(NAMES, 1)[0]}.py", draw.some(FUNCTIONS, 1), draw.some(WORDS, 2)
    (right, adjective), (wrong, _) = draw.sample([(max, "larger"), (min, "smaller")], 2)
    wordings = ("", "", f"{function} is meant to pick the {adjective} of two numbers, but does not. Repair {file}.")
    text = f"def {function}({a}, {b}):\n    return {wrong.__name__}({a}, {b})\n"
    return _repair(
        wordings, file, text, f"{wrong.__name__}(", f"{right.__name__}(", _calls(draw, file, function, right)
    )


def colon(draw: Draw) -> Problem:
    file, [function], (a, b) = f"{draw.some(NAMES, 1)[0]}.py", draw.some(FUNCTIONS, 1), draw.some(WORDS, 2)
    sign, start = draw.choice(sorted(OPERATORS)), f"def {function}({a}, {b})"
    wordings = ("", "", f"Python reports a syntax error when it loads {file}. Repair the file.")
    text = f"{start}\n    return {a} {sign} {b}\n"
    return _repair(wordings, file, text, start, f"{start}:", _calls(draw, file, function, _apply(sign)))


TRAINED = (move, setting, count, operator, search, typo, clean, order)
NEW = (join, comparison, head, colon)


def write_task(folder: Path, problem: Problem, instruction: str) -> None:
    digest = hashlib.sha256(problem.expected.encode()).hexdigest()
    hint = f"[metadata]\nhint = {json.dumps(problem.hint)}\n\n" if problem.hint else ""
    files = {
        "instruction.md": f"{instruction}\n",
        "task.toml": f'schema_version = "1.4"\n\n{hint}[environment]\nnetwork_mode = "no-network"\n',
        "environment/Dockerfile": DOCKERFILE,
        "tests/test.sh": TEST.format(probe=problem.probe, digest=digest),
        "solution/solve.sh": f"#!/bin/bash\n{problem.solution}\n",
        **{f"environment/files/{name}": text for name, text in problem.files.items()},
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, newline="\n")
        if name.endswith(".sh"):
            (folder / name).chmod(0o755)


def write_split(folder: Path, split: str, size: int) -> None:
    draw = Draw(split)
    draw.split = split
    kinds = TRAINED if split == "train" else TRAINED + NEW
    for number in range(size):
        kind = kinds[number % len(kinds)]
        problem = kind(draw)
        instruction = draw.choice(problem.wordings[:2]) if split == "train" else problem.wordings[2]
        write_task(folder / f"{number:04}-{'new-' * (kind in NEW)}{kind.__name__}", problem, instruction)


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes small repair and shell tasks in Harbor's layout.")
    parser.add_argument("folder", type=Path)
    for split, size in SIZES.items():
        parser.add_argument(f"--{split}", type=int, default=size, metavar="N", help=f"tasks (default {size})")
    args = parser.parse_args()
    if any((args.folder / split).exists() for split in SIZES):
        parser.error(f"{args.folder} already holds tasks")
    for split in SIZES:
        write_split(args.folder / split, split, getattr(args, split))


if __name__ == "__main__":
    main()
