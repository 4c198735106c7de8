"""agentrl eval: measures the accuracy of a model or of saved predictions."""

import argparse
from collections.abc import Sequence

from agentrl.chat.syntaxes import SYNTAXES
from agentrl.config.parsing import parse_evaluation
from agentrl.runs.monitor.safe_text import printable
from agentrl.system.files import strict_json
from agentrl.training.evaluation.evaluate import EvalOptions, run_evaluation
from agentrl.training.evaluation.tables import format_report

SETTINGS = ("data", "env", "model")  # of a run too, and listed here for the help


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
    subject.add_argument("--predictions", metavar="FILE", help='lines with "id", and "calls" or "text"')
    parser.add_argument("--env", help="the environment; with --predictions, they are played through it for a reward")
    parser.add_argument("--against", metavar="MODEL|FILE", help="a model, predictions or results.jsonl to compare with")
    parser.add_argument("--samples", type=int, default=1, metavar="K", help="for pass@K; one sample is greedy")
    parser.add_argument("--syntax", choices=SYNTAXES, default="hermes", help="of the calls in predicted text")
    parser.add_argument("--out", help="a new folder for the results, the report and the episodes")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def run(flags: Sequence[str]) -> None:
    """Evaluates, and prints the report as tables or as JSON."""
    args, setting_flags = _parser().parse_known_args(flags)
    options = {name: value for name, value in vars(args).items() if name not in ("json", *SETTINGS)}
    keywords = {name: getattr(args, name) for name in SETTINGS if getattr(args, name) is not None}
    report = run_evaluation(
        parse_evaluation(setting_flags, keywords), EvalOptions(**options, score_predictions=bool(args.env))
    )
    text = strict_json.dumps(report) if args.json else format_report(report)
    print(printable(text))
