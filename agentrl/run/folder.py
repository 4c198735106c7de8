"""The run folder: the one record of a run."""

import contextlib
import dataclasses
import math
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from agentrl import strict_json
from agentrl.config import Config
from agentrl.episode import Episode, Json
from agentrl.errors import InputError
from agentrl.learn.advantages import Advantages
from agentrl.run import episodes

if TYPE_CHECKING:
    from agentrl.learn.policy import Policy
    from agentrl.learn.trainer import Trainer

VERSION = 1


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Write a file or folder at the path given, which takes the name `path` only once it is whole and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        for written in [*partial.rglob("*"), partial]:
            _flush(written)
        partial.rename(path)
        _flush(path.parent)
    finally:
        shutil.rmtree(partial) if partial.is_dir() else partial.unlink(missing_ok=True)


def write_lines(path: Path, lines: Iterable[Json]) -> None:
    with atomic(path) as partial, partial.open("w", encoding="utf-8", errors="replace") as file:
        file.writelines(strict_json.dumps(line) + "\n" for line in lines)


def require_unused(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"out: {path} already exists and is not an empty folder. Choose another --out.")


def _default_path() -> Path:
    stem = f"runs/{time.strftime('%Y%m%d-%H%M%S')}"
    return next(path for n in range(1000) if not (path := Path(f"{stem}-{n}" if n else stem)).exists())


class RunFolder:
    def __init__(self, config: Config) -> None:
        self.path = Path(config.out).expanduser() if config.out else _default_path()
        self.history: list[Json] = []
        self._was_there = self.path.exists()
        require_unused(self.path)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path / "metrics.jsonl").touch(exist_ok=False)  # of two runs that start together, one gets it
        except OSError as error:
            raise InputError(f"out: cannot start a run in {self.path}: {error.strerror}") from None
        versions = {name: metadata.version(name) for name in ("agentrl", "torch", "transformers", "peft")}
        write_lines(self.path / "run.json", [{"version": VERSION, "packages": versions}])
        with atomic(self.path / "config.yaml") as partial:
            values = dataclasses.asdict(dataclasses.replace(config, out=None))  # so that the file starts a new run
            partial.write_text(yaml.safe_dump(values, sort_keys=False, allow_unicode=True), encoding="utf-8")

    def close(self) -> None:
        """A run that failed before it recorded anything leaves its folder free for the next try."""
        if not self.history and not (self.path / "model").exists():
            for name in ("metrics.jsonl", "run.json", "config.yaml", "sglang.log"):
                (self.path / name).unlink(missing_ok=True)
            if not self._was_there and not any(self.path.iterdir()):
                self.path.rmdir()

    def log(self, phase: str, step: int, metrics: Json) -> Json:
        """JSON has no NaN: such a value is written as null."""
        finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in metrics.items()}
        self.history.append(line := {"phase": phase, "step": step, **finite})
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(strict_json.dumps(line) + "\n")
        return line

    def save_episodes(
        self, phase: str, step: int, groups: Sequence[Sequence[Episode]], advantages: Advantages | None = None
    ) -> None:
        path = self.path / "episodes" / f"{phase}-{step:06d}.jsonl"
        write_lines(path, episodes.encode(groups, advantages, f"{phase}-{step}"))

    def save_checkpoint(self, step: int, trainer: "Trainer", tokenizer: Any) -> Path:
        """A model folder, with the trainer's state beside the weights."""
        from safetensors.torch import save_file

        if (path := self.path / "checkpoints" / f"{step:06d}").exists():
            return path
        with atomic(path) as partial:
            trainer.policy.save(partial)
            tokenizer.save_pretrained(partial)
            (partial / "trainer").mkdir()  # apart, since servers load every safetensors file beside the weights
            save_file(trainer.state(), partial / "trainer" / "state.safetensors")
            write_lines(partial / "trainer" / "state.json", [{"version": VERSION, "step": step}])
        return path

    def save_model(self, policy: "Policy", tokenizer: Any) -> None:
        with atomic(self.path / "model") as partial:
            policy.save(partial)
            tokenizer.save_pretrained(partial)
