"""Puzzles from one of reasoning-gym's generators, scored by its own scorer."""

import ast
import contextlib
import difflib
import functools
import json
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from agentrl import Environment, Episode, Observation, Reply, Step, Task, Tool, tool

try:
    from reasoning_gym.composite import DatasetSpec
    from reasoning_gym.factory import DATASETS, create_dataset
    from reasoning_gym.utils import SYSTEM_PROMPTS, extract_answer
except ModuleNotFoundError:
    raise ModuleNotFoundError('reasoning-gym is missing. In agentrl\'s folder: pip install ".[reasoning]"') from None

# Puzzle i is drawn from seed + i, so the splits' seeds lie far apart.
SEEDS = {"train": 0, "heldout": 1_000_000_000}

# The scorers of these generators pass the answer to `eval`, some by way of sympy.
EVALUATING = {
    "binary_matrix",
    "countdown",
    "intermediate_integration",
    "n_queens",
    "polynomial_multiplication",
    "puzzle24",
    "simple_integration",
    "spiral_matrix",
    "string_insertion",
}
MATH_FUNCTIONS = re.compile(r"Integral|sqrt|exp|log|ln|[aA]bs|(a|arc)?(sin|cos|tan|cot|sec|csc)h?")
PLAIN_NODES = (ast.Name, ast.Load, ast.List, ast.Tuple, ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop)
WORDS = re.compile(r"[\w\s]*")

Json = dict[str, Any]


def is_safe_to_evaluate(answer: str) -> bool:
    """Whether it holds only words, numbers, lists, arithmetic and mathematical functions."""
    if WORDS.fullmatch(answer):
        return True
    try:
        tree = ast.parse(answer, mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return all(_is_plain(node) for node in ast.walk(tree.body))


def _is_plain(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return isinstance(node.func, ast.Name) and bool(MATH_FUNCTIONS.fullmatch(node.func.id))
    if isinstance(node, ast.Constant):  # sympy evaluates strings too
        return isinstance(node.value, int | float) or bool(WORDS.fullmatch(str(node.value)))
    return isinstance(node, PLAIN_NODES)


def as_literal(entry: Json) -> str:
    """As Python source, since JSON would turn tuples into lists, which some scorers mind."""
    with np.printoptions(legacy="1.25"):  # True, and not np.True_
        return repr(entry)


def make_dataset(generator: str, config: Json, seed: int, size: int) -> Any:
    if generator == "composite":
        config = config | {"datasets": [DatasetSpec(**spec) for spec in config.get("datasets", ())]}
    try:
        return create_dataset(generator, seed=seed, size=size, **config)
    except (TypeError, AssertionError) as error:
        fields = [name for name in DATASETS[generator][1].__dataclass_fields__ if name not in ("seed", "size")]
        unknown = [name for name in config if name not in fields]
        reason = f"it has no {unknown[0]} (--env_args.config replaces a recipe's)" if unknown else error
        raise ValueError(f"the config does not fit {generator}: {reason}. It takes: {', '.join(fields)}") from None


@functools.cache
def _scorer(generator: str, config: str) -> Any:
    return make_dataset(generator, json.loads(config), seed=0, size=1)


@tool
def score_answer(generator: str, config: str, entry: str, answer: str) -> float:
    """Scores an answer. It is a tool so that it runs in a worker process, where 9**9**9 can be stopped."""
    puzzle = ast.literal_eval(entry)
    if puzzle["metadata"]["source_dataset"] in EVALUATING and not is_safe_to_evaluate(answer):
        raise ValueError("the scorer would run this answer as code")
    return float(_scorer(generator, config).score_answer(answer, puzzle))


def score(episode: Episode) -> float:
    """A reward term from 0 to 1. Many scorers give partial credit."""
    return episode.state["score"]


class Reasoning(Environment):
    """One reply to one puzzle. The tool `score_answer` is not offered to the model."""

    rewards = (score, "unfinished")

    def __init__(
        self,
        tools: Sequence[Tool] = (),
        *,
        generator: str = "chain_sum",
        config: Json | None = None,
        system_prompt: str = "default",
        train_tasks: int = 1000,
        heldout_tasks: int = 100,
    ) -> None:
        super().__init__(tools)
        if generator not in DATASETS:
            closest = ", ".join(difflib.get_close_matches(generator, DATASETS, cutoff=0))
            raise ValueError(f"reasoning-gym has no generator {generator}. The closest are: {closest}")
        if len(system_prompt.split()) == 1 and system_prompt not in SYSTEM_PROMPTS:
            raise ValueError(f"system_prompt is a sentence, or one of {', '.join(SYSTEM_PROMPTS)}: not {system_prompt}")
        if min(train_tasks, heldout_tasks) < 1:
            raise ValueError("train_tasks and heldout_tasks must be at least 1")
        self.generator = generator
        self.config = config or {}
        if self.config.keys() & {"seed", "size"}:
            raise ValueError("the splits set the config's seed and size. Use train_tasks and heldout_tasks.")
        self.system_prompt = SYSTEM_PROMPTS.get(system_prompt, system_prompt)
        self.sizes = {"train": train_tasks, "heldout": heldout_tasks}
        self.state: Json = {"score": 0.0}

    def load_tasks(self, split: str) -> Iterator[Json]:
        if split not in SEEDS:
            raise ValueError(f"the splits are train and heldout, not {split}")
        held_out = set()
        if split == "train":  # other seeds still give the same puzzle now and then
            held_out = {entry["question"] for entry in self._generate("heldout")}

        for number, entry in enumerate(self._generate(split)):
            if entry["question"] not in held_out:
                yield {
                    "id": f"{self.generator}-{split}-{number}",
                    "messages": [{"role": "user", "content": entry["question"]}],
                    "entry": as_literal(entry),
                }

    def _generate(self, split: str) -> list[Json]:
        with contextlib.redirect_stdout(sys.stderr):  # some generators print
            return list(make_dataset(self.generator, self.config, SEEDS[split], self.sizes[split]))

    async def reset(self, task: Task) -> Observation:
        if "entry" not in task.extra:
            raise ValueError("this environment generates its tasks. Choose them with --env_args.generator.")
        self.entry = task.extra["entry"]
        return Observation([{"role": "system", "content": self.system_prompt}, *task.messages], state=self.state)

    async def step(self, reply: Reply) -> Step:
        answer = extract_answer(reply.content) or reply.content.strip()
        arguments = {"generator": self.generator, "config": json.dumps(self.config), "entry": self.entry}
        scorer = next(tool for tool in self.tools if tool.name == "score_answer")
        try:
            self.state["score"] = await scorer.run(arguments | {"answer": answer})
        except RuntimeError:  # no worker started, which is not the model's fault
            raise
        except Exception as error:
            self.state["error"] = str(error)
        return Step(done=True)

    def succeeded(self, episode: Episode) -> bool:
        return self.state["score"] >= 1

    def demonstrate(self, task: Task) -> list[Reply]:
        answer = ast.literal_eval(task.extra["entry"])["answer"]
        if answer is None:  # the puzzle has many solutions
            return []
        return [Reply(f"<answer>{answer}</answer>")]
