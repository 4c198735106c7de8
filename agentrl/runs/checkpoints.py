"""Checkpoints: a model folder, with the trainer's state beside the weights. Nothing in one is a pickle."""

import contextlib
import hashlib
import json
import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from agentrl.data.sampler import ContentKey, SamplerState, content_key
from agentrl.episode import Json, Task
from agentrl.errors import InputError
from agentrl.system.files.atomic import atomic, remove, write_lines
from agentrl.system.files.reading import file_digest

if TYPE_CHECKING:
    from agentrl.model.policy import Policy

log = logging.getLogger(__name__)

VERSION = 4
_FOLDER_NAME = re.compile(r"(?P<step>\d{6,})(?:-warm-(?P<warm_step>\d{6,}))?")


@dataclass(frozen=True, order=True)
class Position:
    """How far a run is. The schedule and every random stream follow from this and the seed."""

    step: int = 0  # after the warm start
    warm_step: int = 0

    @property
    def name(self) -> str:
        """Of its checkpoint's folder."""
        if self.step:
            return f"{self.step:06d}"
        return f"000000-warm-{self.warm_step:06d}"

    def __str__(self) -> str:
        if self.step:
            return f"step {self.step}"
        return f"step {self.warm_step} of the warm start"


class Checkpoints:
    """The checkpoints in `folder`, of a run whose warm start has `warm_steps` steps."""

    def __init__(self, folder: Path, warm_steps: int) -> None:
        self._folder = folder
        self._warm_steps = warm_steps

    def by_position(self) -> dict[Position, Path]:
        """All that are there, the oldest first."""
        paths = {}
        for path in self._folder.glob("[0-9]*"):
            name = _FOLDER_NAME.fullmatch(path.name)
            if name:
                paths[Position(int(name["step"]), int(name["warm_step"] or self._warm_steps))] = path
        return dict(sorted(paths.items()))

    @contextlib.contextmanager
    def writing(
        self, position: Position, sampler_state: SamplerState, policy: "Policy", tokenizer: Any
    ) -> Iterator[Path]:
        """Writes a checkpoint, and yields the folder for the trainer's state. It appears only once it is whole."""
        with atomic(self._folder / position.name) as partial:
            policy.save(partial)
            tokenizer.save_pretrained(partial)
            trainer_folder = partial / "trainer"  # apart, since servers load every safetensors file beside the weights
            trainer_folder.mkdir()
            yield trainer_folder

            files = [file for file in partial.rglob("*") if file.is_file()]
            state: Json = {
                "version": VERSION,
                "step": position.step,
                "warm_step": position.warm_step,
                "drawn": sampler_state.drawn,
                "retired": sorted(sampler_state.retired),
                "files": {str(file.relative_to(partial)): file_digest(file) for file in files},
            }
            if sampler_state.carried:
                state["carried"] = sampler_state.carried
            state["own"] = _state_digest(state)
            write_lines(trainer_folder / "state.json", [state])

    def prune(self, keep: int, best_step: int | None) -> None:
        """Keeps the last `keep`, or all at 0, and the one that was evaluated at `best_step`."""
        if keep == 0:
            return
        best = None if best_step is None else Position(best_step, self._warm_steps)
        for position, path in list(self.by_position().items())[:-keep]:
            if position != best:
                remove(path.rename(path.with_name(f".{path.name}.partial")))  # renamed, so that none is ever half there

    def latest(self, every: int) -> tuple[Position, Path | None]:
        """The last whole checkpoint, or the start of the run. `every` is the run's interval between checkpoints."""
        paths = self.by_position()
        for position, path in reversed(paths.items()):
            damage = _find_damage(path)
            if damage is None:
                return position, path
            log.warning("The checkpoint %s is damaged: %s. Looking for an earlier one.", path, damage)
        if paths and min(paths).step > every:  # earlier ones were pruned, so starting over would drop a long record
            raise InputError(f"every checkpoint is damaged. To start the run over, delete {self._folder}.")
        return Position(), None

    def set_aside_after(self, position: Position) -> None:
        """Later checkpoints are damaged ones. They are kept, under a name that is not taken for a checkpoint's."""
        for other, path in self.by_position().items():
            if other > position:
                aside = self._folder.with_name("damaged") / path.name
                remove(aside)
                aside.parent.mkdir(exist_ok=True)
                path.rename(aside)


def read_sampler_state(checkpoint: Path, batch: int, tasks: Iterable[Task]) -> SamplerState:
    """Before version 4, a checkpoint names tasks by their ids, which are looked up among `tasks`."""
    state = _read_state_json(checkpoint)
    drawn = state.get("drawn", state["step"] * batch)  # in version 1, every step took one batch

    def read_keys(name: str) -> list[ContentKey]:
        keys = [(env, key) for env, key in state.get(name, ())]
        return keys if by_id is None else [content_key(by_id[key]) for key in keys if key in by_id]

    by_id = {(task.env, task.id): task for task in tasks} if state["version"] < 4 else None
    return SamplerState(drawn, frozenset(read_keys("retired")), tuple(read_keys("carried")))


def _read_state_json(checkpoint: Path) -> Json:
    return json.loads((checkpoint / "trainer" / "state.json").read_bytes())


def _state_digest(state: Json) -> str:
    values = [state["step"], state["drawn"], state["retired"], *state.get("carried", ())]
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def _find_damage(checkpoint: Path) -> str | None:
    """What is wrong with a checkpoint, if anything."""
    try:
        state = _read_state_json(checkpoint)
        if state["version"] > VERSION:
            raise InputError(f"{checkpoint} was written by a later release of agentrl. Upgrade to resume it.")
        if state["version"] > 1:  # version 1 has no digests
            if state["own"] != _state_digest(state):
                return "state.json is not as it was written"
            for name, digest in state["files"].items():
                if file_digest(checkpoint / name) != digest:
                    return f"{name} is not as it was written"
        for file in [checkpoint / "trainer" / "state.safetensors", *checkpoint.glob("*.safetensors")]:
            with safe_open(file, "numpy"):
                pass
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError, SafetensorError) as error:
        return f"{type(error).__name__}: {error}"
    return None
