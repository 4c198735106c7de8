"""Reads a run folder, also while the run is going on."""

import json
import re
from collections.abc import Callable, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import filelock

from agentrl.episode import Json
from agentrl.errors import InputError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

VERSION = 2  # of run.json
RESULTS_FILE = "results.jsonl"  # in the folder of an `agentrl eval`

Decode = Callable[[Sequence[int]], str]  # token ids to text, special tokens included


class EpisodeFile(NamedTuple):
    """The file that holds the episodes of one training step or one evaluation."""

    phase: str
    step: int
    path: Path


def episode_file(run: Path, phase: str, step: int) -> Path:
    """Where the episodes of that phase and step are stored."""
    return run / "episodes" / f"{phase}-{step:06d}.jsonl"


def episode_files(run: Path) -> list[EpisodeFile]:
    """The run's episode files in the order of the run, where a step's evaluation follows its training."""
    files = []
    for path in run.glob("episodes/*.jsonl"):
        match = re.fullmatch(r"(?P<phase>\w+)-(?P<step>\d+)", path.stem)
        if match:
            files.append(EpisodeFile(match["phase"], int(match["step"]), path))
    return sorted(files, key=lambda file: (file.step, file.phase == "eval"))


def read_info(run: Path) -> Json:
    """The content of run.json. Raises InputError if `run` is not a run folder that this release can open."""
    path = run / "run.json"
    if not path.is_file():
        inner = min(run.glob("*/run.json"), default=None)
        hint = f". Name one of its runs, such as {inner.parent}, or see all with agentrl compare" if inner else ""
        if (run / RESULTS_FILE).is_file():
            hint = f". It holds an evaluation, whose replies and mistakes are in {RESULTS_FILE}"
        raise InputError(f"{run} is not a run folder: it has no run.json{hint}")

    try:
        info = json.loads(path.read_bytes())
        is_too_new = info["version"] > VERSION
    except (json.JSONDecodeError, UnicodeDecodeError, LookupError, TypeError):
        raise InputError(f"{path} is damaged") from None
    if is_too_new:
        raise InputError(f"{run} was written by a later release of agentrl. Upgrade to open it.")

    if info["version"] == 1:  # it stores neither of these
        steps = [line["step"] for line in read_metrics(run) if line["phase"] == "train"]
        info["started"] = datetime.fromtimestamp(path.stat().st_mtime).isoformat(timespec="seconds")
        info["finished"] = max(steps, default=0) if (run / "model").is_dir() else None
    return info


def read_status(run: Path) -> Literal["starting", "running", "unfinished", "stopped early", "finished"]:
    """Raises InputError if `run` is not a run folder, and is not about to become one."""
    is_held = _is_locked(run / ".lock")
    if is_held and not (run / "run.json").exists():
        return "starting"
    info = read_info(run)
    if info.get("finished") is not None:
        return "stopped early" if info.get("stopped_early") else "finished"
    return "running" if is_held else "unfinished"


def _is_locked(path: Path) -> bool:
    """Finding out takes the lock for a moment."""
    try:
        if path.exists():  # or it would be made
            filelock.FileLock(path).acquire(blocking=False).lock.release()
    except OSError as error:
        return isinstance(error, filelock.Timeout)
    return False


def read_start_time(run: Path) -> datetime:
    """When the run was first started."""
    return datetime.fromisoformat(read_info(run)["started"])


def read_metrics(run: Path) -> list[Json]:
    """The lines of metrics.jsonl. Each has a `phase` and a `step`."""
    path = run / "metrics.jsonl"
    if not path.exists():
        return []

    # What follows the last line end is still being written, or was torn by a crash.
    *complete, _unfinished = path.read_bytes().split(b"\n")

    lines = []
    for number, text in enumerate(complete, 1):
        try:
            line = json.loads(text)
            lines.append({"phase": line["phase"], "step": line["step"], **line})
        except (ValueError, LookupError, TypeError):
            raise InputError(f"{path}:{number}: this line is damaged. Delete it to go on.") from None
    return lines


def read_decoder(run: Path) -> Decode:
    """Decodes with the run's tokenizer. If the run holds none that loads, ids are shown as numbers."""
    tokenizer = _find_tokenizer(run)
    if tokenizer is None:
        return lambda ids: "".join(f"<{token}>" for token in ids)
    return lambda ids: tokenizer.decode(list(ids), skip_special_tokens=False)


def _find_tokenizer(run: Path) -> "Tokenizer | None":
    from tokenizers import Tokenizer  # it loads at once, unlike transformers

    checkpoints = sorted(run.glob("checkpoints/[0-9]*"))
    for folder in [run / "tokenizer", run / "model", *checkpoints]:
        file = folder / "tokenizer.json"
        if not file.is_file():
            continue
        try:
            return Tokenizer.from_file(str(file))
        except Exception:  # the library raises nothing more specific
            continue
    return None
