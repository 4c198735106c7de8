"""Shows stored episodes on the terminal."""

import itertools
import logging
import sys
from collections.abc import Iterable, Sequence

from rich.console import Console

from agentrl.episode import Episode
from agentrl.runs.episodes import StoredEpisode
from agentrl.runs.monitor.transcript import render_episode
from agentrl.runs.records import Decode

log = logging.getLogger(__name__)


def show_episodes(
    episodes: Iterable[StoredEpisode], decode: Decode, limit: int | None = None, pause: bool = False
) -> None:
    """Prints the first `limit` episodes, or all. With `pause`, it waits for Enter after each turn."""
    console = _console()
    remaining = iter(episodes)
    previous = None
    for stored in itertools.islice(remaining, limit):
        for block in render_episode(stored.id, stored.episode, decode, stored.advantages, after=previous):
            console.print(block)
            if pause and not _wants_more():
                return
        previous = stored.episode

    if next(remaining, None) is not None:
        log.info("These are the first %d. Narrow them down, or pass --limit 0 for all.", limit)


def show_resampled(original: StoredEpisode, samples: Sequence[Episode], turn: int, decode: Decode) -> None:
    """Prints an episode, and then the samples that continue it anew from `turn`."""
    show_episodes([original], decode)
    console = _console()
    for number, sample in enumerate(samples, 1):
        name = f"sample {number}, new from turn {turn}"
        blocks = render_episode(name, sample, decode, advantages=None, after=original.episode)
        console.print(*blocks, sep="\n")


def _console() -> Console:
    return Console(soft_wrap=True, highlight=False)


def _wants_more() -> bool:
    print("[Enter: go on, q: quit] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip() != "q"
