"""Where a saved model comes from: its run, its step, and the published model that it began as."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import yaml

from agentrl.chat.loading import adapter_base
from agentrl.episode import Episode, Json
from agentrl.errors import InputError
from agentrl.runs.episodes import read_episodes
from agentrl.runs.records import episode_file, read_info
from agentrl.system.files.reading import read_text

CARD_FILE = "README.md"
CARD_KEY = "agentrl"  # in the front matter of an export's card, with its run's id and its step


class Trained(NamedTuple):
    """A run's weights after one step."""

    run: Path
    step: int | None  # None within the warm start, or if it is not known

    def held_out_episodes(self) -> list[Episode]:
        """Those that the run played with these weights."""
        file = None if self.step is None else episode_file(self.run, "eval", self.step)
        return list(read_episodes(file)) if file and file.is_file() else []


def place_in_run(folder: Path) -> Trained | None:
    """For a run's model/, its best/, or one of its checkpoints."""
    folder = folder.resolve()
    is_checkpoint = folder.parent.name == "checkpoints"
    run = folder.parent.parent if is_checkpoint else folder.parent
    if not (run / "run.json").is_file() or not (is_checkpoint or folder.name in ("model", "best")):
        return None
    if is_checkpoint:
        return Trained(run, int(folder.name) if folder.name.isdecimal() else None)
    return Trained(run, read_info(run).get("finished" if folder.name == "model" else "best"))


def find_training(folder: Path, run: Path | None = None) -> Trained | None:
    """For a folder of a run, or an export. An export's run is `run`, or else looked for beside it and in ./runs."""
    trained = place_in_run(folder)
    if trained and (run is None or run.resolve() == trained.run):
        return trained

    noted = read_front_matter(folder / CARD_FILE).get(CARD_KEY)
    noted = noted if isinstance(noted, dict) else {}
    if run:
        if not noted or read_info(run).get("id") != noted.get("run"):
            raise InputError(f"{folder} is neither a model of the run {run} nor an export of it")
        return Trained(run, noted.get("step"))

    beside = folder.resolve().parent
    for info_file in [*beside.glob("run.json"), *beside.glob("*/run.json"), *Path("runs").glob("**/run.json")]:
        with contextlib.suppress(InputError, OSError):  # someone else's file of that name
            if noted.get("run") and read_info(info_file.parent).get("id") == noted["run"]:
                return Trained(info_file.parent, noted.get("step"))
    return None


def ancestors(folder: Path) -> list[str]:
    """The models that it was trained from, through any earlier runs. The last is where training began."""
    names: list[str] = []
    name = _parent(str(folder))
    while name and name not in names:
        names.append(name)
        name = _parent(name)
    return names


def _parent(name: str) -> str | None:
    trained = place_in_run(Path(name)) if Path(name).is_dir() else None
    return adapter_base(name) or (stored_settings(trained.run).get("model") if trained else None)


def stored_settings(run: Path) -> Json:
    """The run's config.yaml, as it was written."""
    try:
        settings = yaml.safe_load(read_text(run / "config.yaml"))
    except yaml.YAMLError:
        settings = None
    if not isinstance(settings, dict):
        raise InputError(f"{run / 'config.yaml'} is damaged")
    return settings


def read_front_matter(card: Path | None) -> Json:
    """The YAML with which a model card begins. It is empty if there is no card, or none that can be read."""
    from huggingface_hub.repocard import REGEX_YAML_BLOCK

    try:
        block = REGEX_YAML_BLOCK.match(read_text(card)) if card else None
        fields = yaml.safe_load(block[2]) if block else None
    except (InputError, yaml.YAMLError):
        return {}
    return fields if isinstance(fields, dict) else {}
