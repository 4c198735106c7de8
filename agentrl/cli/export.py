"""agentrl export"""

import argparse
import contextlib
import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path

from agentrl.errors import InputError
from agentrl.report.replay.export_data import (
    is_evaluation,
    require_training_episodes,
    training_groups,
    write_dpo,
    write_sft,
)
from agentrl.report.replay.export_gguf import CONVERTER, find_converter, write_gguf
from agentrl.report.replay.export_model import find_best_step, find_weights, is_adapter, write_model
from agentrl.report.replay.export_ollama import modelfile
from agentrl.runs.folder import require_unused
from agentrl.runs.lineage import place_in_run, stored_settings
from agentrl.runs.records import read_info

log = logging.getLogger(__name__)

BEST = "best"


def _step(text: str) -> int | str:
    if text != BEST and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"takes a step's number or {BEST}, not {text!r}")
    return text if text == BEST else int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="agentrl export",
        description="Turn a run into a model to serve, or its training episodes into data. Nothing is overwritten.",
        allow_abbrev=False,
    )
    parser.add_argument("run", type=Path, help="a run folder, a saved adapter, or the folder of an agentrl eval --out")
    parser.add_argument("--model", type=Path, metavar="DIR", help="write a plain model, with its model card")
    parser.add_argument("--gguf", type=Path, metavar="FILE", help="write it for llama.cpp, and a Modelfile for Ollama")
    parser.add_argument("--converter", type=Path, metavar="PATH", help=f"llama.cpp's {CONVERTER}, or its folder")
    parser.add_argument("--sft", type=Path, metavar="FILE", help="write the best episode of each group")
    parser.add_argument("--dpo", type=Path, metavar="FILE", help="write the best and the worst of each group")
    parser.add_argument(
        "--step", type=_step, metavar="N|best", help="that step's checkpoint or episodes. Default: the result, and all."
    )
    parser.add_argument(
        "--precision",
        choices=("fp32", "bf16", "fp16"),
        help="of the model. Default: the published model's, or fp32 if that would round the training away.",
    )
    parser.add_argument("--trust_remote_code", action="store_true", help="allow the base model's own code to run")
    parser.add_argument("--min-reward", type=float, metavar="X", help="of a best episode")
    parser.add_argument("--min-gap", type=float, default=0.0, metavar="X", help="between the rewards of a pair")
    return parser


def _modelfile_of(gguf: Path) -> Path:
    return gguf.parent / f"{gguf.name.removesuffix('.gguf')}.Modelfile"


def _write_models(weights: Path, options: argparse.Namespace, converter: Path | None) -> None:
    with contextlib.ExitStack() as stack:
        folder = options.model
        if not folder:  # beside the file, since the system's temporary folder may have no room for a model
            options.gguf.parent.mkdir(parents=True, exist_ok=True)
            scratch = tempfile.TemporaryDirectory(prefix=".agentrl-", dir=options.gguf.parent)
            folder = Path(stack.enter_context(scratch), "model")
        exported = write_model(weights, folder.resolve(), options.precision, options.trust_remote_code)
        if options.model:
            log.info("Wrote the model of %s to %s, in %s.", weights, folder, exported.precision)
        if not converter:
            return

        trained = place_in_run(weights)
        context = stored_settings(trained.run).get("rollout", {}).get("max_tokens") if trained else None
        text = modelfile(options.gguf.name, exported.chat, exported.tools, context)
        write_gguf(folder.resolve(), options.gguf.resolve(), exported.precision, converter)
        _modelfile_of(options.gguf).write_text(text, encoding="utf-8", newline="\n")
        log.info("Wrote %s in %s, and %s for Ollama.", options.gguf, exported.precision, _modelfile_of(options.gguf))


def run(flags: Sequence[str]) -> None:
    """Writes the model and the data files that the flags ask for."""
    parser = _parser()
    options = parser.parse_args(flags)
    data_files = [path for path in (options.sft, options.dpo) if path]
    gguf_files = [options.gguf, _modelfile_of(options.gguf)] if options.gguf else []
    targets = [path.resolve() for path in (options.model, *gguf_files, *data_files) if path]
    if not targets or len(set(targets)) < len(targets):
        parser.error(
            "say what to write, each to a place of its own: --model DIR, --gguf FILE, --sft FILE or --dpo FILE"
        )
    has_model = options.model or options.gguf

    # The input and the targets are all checked before the first file is written.
    if is_evaluation(options.run):
        if has_model or options.step is not None:
            parser.error("an evaluation has no model and no steps. It gives --sft and --dpo.")
        log.warning("Don't evaluate on these tasks a model that has learned from this export.")
    elif data_files or not is_adapter(options.run):
        read_info(options.run)  # refuses what is not a run folder
    if options.step == BEST:
        options.step = find_best_step(options.run)
    for path in (*gguf_files, *data_files):
        if path.exists():
            raise InputError(f"{path} already exists. Choose another file.")
    if options.model:
        require_unused(options.model, setting="model")
    if has_model:
        weights = find_weights(options.run, options.step)
    converter = find_converter(options.converter) if options.gguf else None
    if data_files:
        require_training_episodes(options.run, options.step)

    if has_model:
        _write_models(weights, options, converter)
    if options.sft:
        groups = training_groups(options.run, options.step)
        count = write_sft(groups, options.sft, options.min_reward)
        log.info("Conversations written to %s: %d.", options.sft, count)
    if options.dpo:
        groups = training_groups(options.run, options.step)
        count = write_dpo(groups, options.dpo, options.min_reward, options.min_gap)
        log.info("Pairs written to %s: %d.", options.dpo, count)
