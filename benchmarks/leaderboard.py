"""A Granite 4 model on BFCL v4's single-turn Python categories, under the leaderboard's own prompt.

Each reply is judged twice: by the leaderboard's parser and checker, and by `agentrl eval`. The last line is JSON.
docs/reference/results.md has the method. Run it again to go on: a category that is done is not sampled again.
"""

import argparse
import asyncio
import collections
import importlib
import json
import sys
import types
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

import bfcl_eval

import agentrl
from agentrl.cli.process import prepare_process
from agentrl.config.config import Config
from agentrl.config.parsing import parse_config
from agentrl.engines.engine import SamplingParams
from agentrl.episode import Json
from agentrl.system.files.atomic import write_lines
from agentrl.training.setup.sampling import open_inference

DATA = Path(bfcl_eval.__file__).with_name("data")
# granite-4.0-350m's row in the leaderboard of 2025-12-16.
PUBLISHED = {"simple_python": 83.0, "multiple": 84.5, "parallel": 70.0, "parallel_multiple": 55.5, "irrelevance": 76.7}
LANGUAGE_NOTE = " Note that the provided function is in Python 3 syntax."  # the leaderboard adds it to each description
MAX_NEW_TOKENS = 1024  # the leaderboard allows 4,096. The table counts the replies that this cuts off.


class Leaderboard:
    """The prompt, the parser and the checker of the package bfcl-eval."""

    def __init__(self) -> None:
        models: dict[str, Any] = collections.defaultdict(lambda: types.SimpleNamespace(underscore_to_dot=False))
        stand_ins = {  # for modules that import every vendor's client
            "bfcl_eval.constants.model_config": types.SimpleNamespace(MODEL_CONFIG_MAPPING=models),
            "bfcl_eval.model_handler.local_inference.base_oss_handler": types.SimpleNamespace(OSSHandler=object),
            "bfcl_eval.model_handler.utils": types.SimpleNamespace(convert_to_function_call=None),
            "overrides": types.SimpleNamespace(override=lambda method: method),
        }
        with mock.patch.dict(sys.modules, stand_ins):
            handler = importlib.import_module("bfcl_eval.model_handler.local_inference.granite_4").Granite4FCHandler
            self._checker = importlib.import_module("bfcl_eval.eval_checker.ast_eval.ast_checker")
        self._handler = object.__new__(handler)

    def prompt(self, row: Json) -> str:
        functions = [
            function | {"description": function["description"] + LANGUAGE_NOTE} for function in row["function"]
        ]
        return self._handler._format_prompt(row["question"][0], functions)

    def passes(self, category: str, row: Json, gold: Json | None, text: str) -> bool:
        """Without `gold`, no call is right. A reply that the parser refuses counts as one without a call."""
        try:
            calls = self._handler.decode_ast(text, None, False)
        except (AttributeError, KeyError, TypeError, ValueError):
            calls = []
        if gold is None:
            return not calls
        python = self._checker.Language.PYTHON
        try:
            return self._checker.ast_checker(row["function"], calls, gold["ground_truth"], python, category, "")[
                "valid"
            ]
        except (AttributeError, TypeError):  # on some wrong types
            return False


def read_lines(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


async def sample(config: Config, prompts: Sequence[str]) -> list[Json]:
    """A greedy reply to each."""
    async with open_inference(config, ()) as inference:
        tokenizer = inference.runner.chat.tokenizer
        params = SamplingParams(0.0, MAX_NEW_TOKENS, frozenset([tokenizer.eos_token_id]))
        all_ids = [tuple(tokenizer.encode(prompt, add_special_tokens=False)) for prompt in prompts]
        turns = await asyncio.gather(*(inference.engine.generate(ids, params) for ids in all_ids))
    return [
        {"text": tokenizer.decode(turn.output_ids, skip_special_tokens=True), "cut_off": turn.finish == "length"}
        for turn in turns
    ]


def score(category: str, config: Config, out: Path, limit: int | None) -> dict[str, float]:
    """The accuracies in percent, by both judges."""
    leaderboard = Leaderboard()
    rows = read_lines(DATA / f"BFCL_v4_{category}.json")[:limit]
    answers = DATA / "possible_answer" / f"BFCL_v4_{category}.json"
    golds: list[Any] = read_lines(answers)[:limit] if answers.exists() else [None] * len(rows)

    saved = out / f"{category}-replies.jsonl"
    if not saved.exists():
        write_lines(saved, asyncio.run(sample(config, [leaderboard.prompt(row) for row in rows])))
    replies = read_lines(saved)
    texts = [reply["text"] for reply in replies]

    predictions = [{"id": row["id"], "text": text} for row, text in zip(rows, texts, strict=True)]
    files = {"data": out / f"BFCL_v4_{category}.json", "predictions": out / f"{category}-predictions.jsonl"}
    write_lines(files["data"], rows)
    write_lines(files["predictions"], predictions)
    if answers.exists():
        files["answers"] = out / f"{category}-answers.jsonl"
        write_lines(files["answers"], golds)
    verdicts = [leaderboard.passes(category, *case) for case in zip(rows, golds, texts, strict=True)]
    return {
        "official": round(100 * fmean(verdicts), 1),
        "agentrl": round(100 * agentrl.evaluate(**files)["accuracy"], 1),
        "cut_off": sum(reply["cut_off"] for reply in replies),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=Config.model)
    parser.add_argument("--category", action="append", choices=PUBLISHED, help="run only this one; by default, all")
    parser.add_argument("--limit", type=int, help="take only so many rows of each")
    parser.add_argument("--out", type=Path, default=Path("runs/bfcl"))
    args = parser.parse_args()

    out = args.out / "-".join(Path(args.model).parts[-3:]).strip("/-") / f"rows-{args.limit or 'all'}"
    out.mkdir(parents=True, exist_ok=True)
    config = parse_config(["--model", args.model])
    scores = {}
    print(f"{'':18}{'published':>10}{'official':>10}{'agentrl':>10}{'cut off':>10}")
    for category in args.category or PUBLISHED:
        scores[category] = score(category, config, out, args.limit)
        figures = [PUBLISHED[category], *scores[category].values()]
        print(f"{category:18}" + "".join(f"{figure:>10}" for figure in figures), flush=True)
    print(json.dumps({"categories": scores, "mean": round(fmean(own["official"] for own in scores.values()), 1)}))


if __name__ == "__main__":
    prepare_process()
    main()
