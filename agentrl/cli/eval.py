"""agentrl eval: measures the accuracy of a model or of saved predictions."""

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from agentrl.chat.syntaxes import SYNTAXES
from agentrl.config.parsing import parse_config
from agentrl.runs.monitor.safe_text import printable
from agentrl.system.files import strict_json
from agentrl.training.evaluation.evaluate import EvalOptions, evaluate
from agentrl.training.evaluation.tables import format_report


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="agentrl eval",
        description="Measure call and answer accuracy, of a model or of saved predictions.",
        epilog="The settings of agentrl train work too, such as --tools, --engine, --eval.limit and --config.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--data", help="a task file, or one of the environment's splits; with --env or --config, by default eval.data"
    )
    parser.add_argument("--answers", metavar="FILE", help="BFCL's possible_answer file for the data")
    subject = parser.add_mutually_exclusive_group(required=True)
    subject.add_argument("--model", help="a hub name, a folder such as RUN/model, or a model's name at --api.url")
    subject.add_argument("--predictions", type=Path, metavar="FILE", help='lines with "id", and "calls" or "text"')
    parser.add_argument("--env", help="the environment; with --predictions, they are played through it for a reward")
    parser.add_argument("--against", metavar="MODEL|FILE", help="a model, predictions or results.jsonl to compare with")
    parser.add_argument("--samples", type=int, default=1, metavar="K", help="for pass@K; one sample is greedy")
    parser.add_argument("--syntax", choices=SYNTAXES, default="hermes", help="of the calls in predicted text")
    parser.add_argument("--out", type=Path, help="a new folder for the results, the report and the episodes")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def run(flags: Sequence[str]) -> None:
    """Evaluates, and prints the report as tables or as JSON."""
    parser = _parser()
    args, setting_flags = parser.parse_known_args(flags)
    if args.samples < 1:
        parser.error("--samples must be at least 1")

    # These three are settings of a run too. They come last, so that they override a --config file.
    for name in ("data", "env", "model"):
        value = getattr(args, name)
        if value is not None:
            setting_flags.append(f"--{name}={value}")
    setting_flags.append("--mix=[]")  # one environment is evaluated, even with the config of a mixed run
    config = parse_config(setting_flags, parser.prog)
    if args.data is None:
        if not args.env and not config.agent.is_set and not any(flag.startswith("--config") for flag in setting_flags):
            parser.error("the following arguments are required: --data")
        config = dataclasses.replace(config, data=config.eval.data)

    options = EvalOptions(
        predictions=args.predictions,
        syntax=SYNTAXES[args.syntax],
        score_predictions=bool(args.env),
        answers=args.answers,
        against=args.against,
        samples=args.samples,
        out=args.out,
    )
    report = evaluate(config, options)
    text = strict_json.dumps(report) if args.json else format_report(report)
    print(printable(text))
