"""agentrl replay"""

import argparse
import asyncio
import itertools
import logging
import math
from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import Path

from agentrl.config.config import SERVER_ENGINES, Config
from agentrl.config.parsing import parse_config
from agentrl.episode import StopReason
from agentrl.errors import RunError
from agentrl.report.replay.selection import Selection, episode_to_resample, select_batches
from agentrl.report.replay.terminal import show_episodes, show_resampled
from agentrl.runs.episodes import StoredEpisode
from agentrl.runs.monitor.safe_text import printable
from agentrl.runs.records import read_decoder, read_info, read_start_time

log = logging.getLogger(__name__)

DEFAULT_LIMIT = 16
DEFAULT_TURN = 1
DEFAULT_SAMPLES = 4


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="agentrl replay",
        description="Show a run's episodes. No model is loaded, unless --model is given.",
        epilog="With --check and --model, settings of agentrl train, such as --tools, win over the run's.",
        allow_abbrev=False,
    )
    parser.add_argument("run", type=Path, help="a run folder")

    filters = parser.add_argument_group("which episodes")
    filters.add_argument("--step", type=int)
    filters.add_argument("--phase", choices=("train", "eval"))
    filters.add_argument("--episode", metavar="ID", help="of an episode (train-3-0-1), a group (train-3-0) or a task")
    filters.add_argument("--tool", metavar="NAME", help="those that called it")
    filters.add_argument("--stop", choices=[reason.value for reason in StopReason])
    filters.add_argument("--min-reward", type=float, default=-math.inf, metavar="X")
    filters.add_argument("--max-reward", type=float, default=math.inf, metavar="X")
    filters.add_argument(
        "--limit", type=int, metavar="N", help=f"to show; 0 is all. Without a step or an id, {DEFAULT_LIMIT}."
    )

    actions = parser.add_argument_group("what to do")
    actions.add_argument("--turns", action="store_true", help="wait for Enter after each turn; q ends")
    actions.add_argument("--check", action="store_true", help="play the replies through today's tools and rewards")
    actions.add_argument("--html", type=Path, metavar="FILE", help="write a report that works offline")
    actions.add_argument("--model", help="sample an episode again with this checkpoint or model")
    actions.add_argument(
        "--turn", type=int, metavar="N", help=f"with --model: the first turn to sample again (default {DEFAULT_TURN})"
    )
    actions.add_argument(
        "--samples", type=int, metavar="K", help=f"with --model: how often (default {DEFAULT_SAMPLES})"
    )
    return parser


def _usage_error(options: argparse.Namespace, train_flags: Sequence[str]) -> str | None:
    if train_flags and not (options.check or options.model):
        return f"unrecognized arguments: {' '.join(train_flags)}"
    if options.model and (options.check or options.html):
        return "--model goes with neither --check nor --html"
    if not options.model and (options.turn is not None or options.samples is not None):
        return "--turn and --samples need --model. To step through the turns, use --turns."

    bad_limit = options.limit is not None and options.limit < 0
    bad_samples = options.samples is not None and options.samples < 1
    if bad_limit or bad_samples:
        return "--limit can't be negative, and --samples must be at least 1"
    return None


def run(flags: Sequence[str]) -> None:
    """Shows, checks or samples again the episodes that the flags select, or writes the report on them."""
    parser = _parser()
    options, train_flags = parser.parse_known_args(flags)
    usage_error = _usage_error(options, train_flags)
    if usage_error:
        parser.error(usage_error)

    read_info(options.run)  # refuses what is not a run folder
    selection = Selection(
        step=options.step,
        phase=options.phase,
        episode=options.episode,
        tool=options.tool,
        stop=options.stop,
        min_reward=options.min_reward,
        max_reward=options.max_reward,
    )
    # A run without episodes still has curves to report.
    is_full_report = options.html is not None and selection == Selection()
    batches = select_batches(options.run, selection, allow_empty=is_full_report)

    if options.html:
        _write_report(options.run, selection, options.html)

    stored_config = options.run / "config.yaml"
    if options.check:
        config = parse_config(train_flags, parser.prog, base=stored_config)
        same_rewards = config.reward == parse_config([], parser.prog, base=stored_config).reward
        _check(config, batches, read_start_time(options.run), same_rewards)
    elif options.model:
        model_flags = [f"--model={options.model}", "--engine=local"]
        model_flags += [f"--{engine}.url=null" for engine in SERVER_ENGINES]
        config = parse_config([*model_flags, *train_flags], parser.prog, base=stored_config)
        _resample(config, options, episode_to_resample(batches))
    elif not options.html:
        episodes = itertools.chain.from_iterable(batches)
        show_episodes(episodes, read_decoder(options.run), _limit(options), pause=options.turns)


def _limit(options: argparse.Namespace) -> int | None:
    """How many episodes to show, or None for all."""
    if options.limit is not None:
        return options.limit or None
    if options.step is not None or options.episode:
        return None
    return DEFAULT_LIMIT


def _write_report(run: Path, selection: Selection, target: Path) -> None:
    from agentrl.report.pages import require_html_target, run_page, write_page
    from agentrl.report.run_data import file_data

    require_html_target(target)
    data = file_data(run, selection)
    write_page(run_page(data), target)
    log.info("Wrote %s, on %d episodes.", target, data["total"])


def _check(config: Config, batches: Iterable[Sequence[StoredEpisode]], started: datetime, same_rewards: bool) -> None:
    from agentrl.report.replay.check import check_episodes

    counts = asyncio.run(check_episodes(config, batches, lambda text: print(printable(text)), started, same_rewards))
    if counts.differing:
        raise RunError(f"{counts.differing} of {counts.total} episodes differ")
    if counts.rejudged:
        print(
            f"The run is intact, but the rule for what is right has changed since it was made: {counts.rejudged} of "
            f"{counts.total} episodes are now judged otherwise."
        )
    else:
        print(f"All {counts.total} episodes give the recorded observations and rewards.")


def _resample(config: Config, options: argparse.Namespace, stored: StoredEpisode) -> None:
    from agentrl.report.replay.resample import resample

    turn = DEFAULT_TURN if options.turn is None else options.turn
    count = options.samples or DEFAULT_SAMPLES
    samples = asyncio.run(resample(config, stored.episode, turn, count, read_start_time(options.run)))
    show_resampled(stored, samples, turn, read_decoder(options.run))
