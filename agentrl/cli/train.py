"""agentrl train"""

from collections.abc import Sequence
from pathlib import Path

from agentrl.cli.process import prepare_broadcast
from agentrl.config.config import Config
from agentrl.config.parsing import is_given, parse_config
from agentrl.episode import Episode
from agentrl.errors import InputError
from agentrl.model.distributed.ray.rank import reporting_errors
from agentrl.runs.episodes import read_episodes
from agentrl.runs.monitor.safe_text import printable
from agentrl.runs.monitor.summary import summary
from agentrl.runs.records import episode_files
from agentrl.training.dry_run import dry_run
from agentrl.training.on_ray import train_on_ray
from agentrl.training.run import run_training


def run(flags: Sequence[str]) -> None:
    with reporting_errors():
        _train(_read_config(flags))


def _train(config: Config) -> None:
    if config.api.url:
        raise InputError("api.url is for agentrl eval. A model behind an API can't be trained.")
    if config.servers and config.servers.weights == "broadcast":
        prepare_broadcast()
    if config.dry_run:
        print(printable(dry_run(config)))
        return
    if config.parallel.launcher == "ray":
        train_on_ray(config)
        return
    folder = run_training(config).folder
    if folder:
        print(summary(folder.history, _sample_episode(folder.path), folder.path))


def _read_config(flags: Sequence[str]) -> Config:
    """A resumed run's stored settings stand in for the defaults."""
    config = parse_config(flags)
    if config.resume:
        if not config.out:
            raise InputError("--resume needs the run's folder as --out")
        stored = Path(config.out, "config.yaml").expanduser()
        if stored.is_file():
            return parse_config(flags, base=stored)
    if config.tools and config.env == Config.env and not config.mix and not is_given("data", flags):
        raise InputError(
            "--tools needs tasks that use them. Pass --data FILE. To offer them beside the built-in tools, on the "
            "demo's tasks, pass --data train."
        )
    return config


def _sample_episode(run: Path) -> Episode | None:
    """One of the last episodes, with a tool call if any has one."""
    files = episode_files(run)
    if not files:
        return None
    _, _, path = files[-1]
    return max(read_episodes(path), key=lambda episode: bool(episode.calls), default=None)
